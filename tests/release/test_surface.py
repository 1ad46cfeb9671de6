"""Every name, argument and config key of the released docs is still there. Additions are free."""

import json
from inspect import Parameter

import pytest

from yolo_data import load_config, open_index

from . import GOLDEN, surface
from .cases import map_style_dataset
from .stored import STORED

NAMES = json.loads((STORED / "documented_names.json").read_text())
CONFIGS = json.loads((GOLDEN / "configs.json").read_text())
# Defaults that have changed on purpose, and change no sample. CHANGELOG.md lists each.
DEFAULTS = {**CONFIGS["defaults"], "dataset.train.cache_data": "auto"}
# CHANGELOG.md says to pass `sigmas` by name.
NAMES["yolo_data.detect.Evaluator"]["methods"]["coco_scores"] = "kind=None, *, sigmas=None"
NAMES["yolo_data.Index"]["arguments"] = None  # The docs say that its arrays are private.
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def assert_takes_released_calls(function, arguments):
    released, today = (
        surface.parsed(arguments).parameters,
        surface.signature_of(function).parameters,
    )
    old, new = ([p.name for p in ps.values() if p.kind in POSITIONAL] for ps in (released, today))
    assert new[: len(old)] == old, function
    for name, was in released.items():
        if was.kind in VARIADIC:
            assert was.kind in [each.kind for each in today.values()], (function, name)
            continue
        assert name in today, function
        assert today[name].kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD), (function, name)
        assert was.default is was.empty or today[name].default == was.default, (function, name)
    required = [p.name for p in today.values() if p.default is p.empty and p.kind not in VARIADIC]
    assert set(required) <= set(released), function


@pytest.mark.parametrize("path", NAMES)
def test_a_released_name_takes_the_same_calls(path):
    thing, released = surface.imported(path), NAMES[path]
    if released["arguments"] is not None:
        assert_takes_released_calls(thing, released["arguments"])
    for method, arguments in released.get("methods", {}).items():
        assert_takes_released_calls(getattr(thing, method), arguments)
    assert [name for name in released.get("attributes", []) if not hasattr(thing, name)] == []
    if released.get("bases"):
        assert set(released["bases"]) <= set(surface.foreign_bases(thing))
    if released.get("fields"):  # Callers unpack a named tuple, so it cannot grow.
        assert list(thing._fields) == released["fields"]


def test_an_index_keeps_its_public_members(datasets):
    # The release exports no class for it, so the list of names has none.
    index = open_index(datasets["small"])
    assert (len(index), index.names) == (10, ("cat", "dog", "bird"))
    assert_takes_released_calls(index.boxes, "i")
    assert_takes_released_calls(index.path, "i")


def test_a_dataset_keeps_graphcores_attributes(datasets):
    dataset = map_style_dataset(datasets["small"], "test")
    assert (dataset.mode, dataset.maximum_synthetic_data, dataset.img_data) == ("test", 10000, None)
    assert dataset.dataset == dataset.cfg.dataset.test


def assert_holds(cfg, released):
    today = surface.flat_config(cfg)
    assert {key: today.get(key, "is missing") for key in released} == released


def test_the_released_keys_keep_their_defaults(tmp_path):
    (tmp_path / "empty.yaml").write_text("{}")
    assert_holds(load_config(tmp_path / "empty.yaml"), DEFAULTS)


def test_the_released_keys_can_be_set():
    overrides = [word for pair in CONFIGS["defaults"].items() for word in pair]
    assert_holds(load_config(None, overrides), CONFIGS["defaults"])


@pytest.mark.parametrize("recipe", CONFIGS["recipes"])
def test_a_shipped_recipe_keeps_its_values(recipe):
    assert_holds(load_config(recipe), {**DEFAULTS, **CONFIGS["recipes"][recipe]})


def test_the_default_recipe_is_the_same():
    assert_holds(load_config(), {**DEFAULTS, **CONFIGS["recipes"]["training-640.yaml"]})
