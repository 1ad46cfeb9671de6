from dataclasses import FrozenInstanceError
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
from yacs.config import CfgNode

from tests.helpers import ROOT, recipe_of, write
from yolo_data import DataError, load_config
from yolo_data.config import KEYS, loader_settings, settings_of
from yolo_data.config.settings import unfrozen


def test_the_default_is_the_640_recipe_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = load_config()
    assert isinstance(cfg, CfgNode) and cfg == load_config(ROOT / "configs/training-640.yaml")
    assert (cfg.model.image_size, cfg.dataset.train.hsv_s_gain) == (640, 0.7)


def test_a_file_is_merged_over_graphcores_defaults_and_not_over_the_recipe(tmp_path):
    cfg = load_config(write(tmp_path / "a.yaml", "\ufeffdataset:\r\n  name: 2017\r\n  train:\r\n"))
    assert (cfg.dataset.name, cfg.model.image_size, cfg.dataset.mosaic) == ("2017", 896, False)


@pytest.mark.parametrize("name", ["inference-yolov4p5", "training-yolov4p5", "training-640"])
def test_a_dumped_config_loads_again(tmp_path, name):
    cfg = load_config(f"configs/{name}.yaml")
    assert load_config(write(tmp_path / "dump.yaml", cfg.dump())) == cfg


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("dataset.train.degrees", 10, 10.0),
        ("dataset.train.perspective", "1e-3", 0.001),
        ("model.image_size", "416", 416),
        ("dataset.mosaic", "false", False),
        ("model.strides", "[8, 16]", [8, 16]),
        ("ipuopts.available_memory_proportion", [0.2, 0.3], [0.2, 0.3]),
    ],
)
def test_an_override_takes_the_type_of_its_key(key, given, expected):
    value = load_config(None, [key, given])
    for name in key.split("."):
        value = value[name]
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.imagesize", 1], "Did you mean 'model.image_size'"),
        (["dataset.degrees", 1], "Did you mean 'dataset.train.degrees'"),
        (["model.image_size", 0], "model.image_size must be at least 1, not 0"),
        (["model.image_size", 1.5], "must be a whole number"),
        (["dataset.train.fliplr", 1.5], "fliplr must be from 0 to 1"),
        (["dataset.train.scale", "nan"], "must be a number"),
        (["model.input_channels", 17], "from 1 to 16"),
        (["dataset.mosaic", "maybe"], "true or false"),
        (["dataset", 3], "is a section"),
        (["model.image_size"], "KEY VALUE pairs"),
    ],
)
def test_a_bad_key_or_value_is_named(overrides, message):
    with pytest.raises(DataError, match=message):
        load_config(None, overrides)


def test_an_error_in_a_file_names_the_file(tmp_path):
    with pytest.raises(DataError, match=r"a\.yaml: Unknown config key 'modle.mode'"):
        load_config(write(tmp_path / "a.yaml", "modle:\n  mode: test"))
    with pytest.raises(DataError, match=r"b\.yaml does not exist"):
        load_config(tmp_path / "b.yaml")


def test_the_loader_checks_a_config_that_was_edited_and_completes_a_foreign_one():
    cfg = load_config()
    cfg.dataset.train.scale = 3.0
    with pytest.raises(DataError, match="scale"):
        loader_settings(cfg)
    foreign = CfgNode({"model": {"image_size": 32, "half": True}, "my_trainer": {"rate": 1}})
    assert loader_settings(foreign).dataset.train.min_box_side == 2


def test_settings_are_frozen_and_hold_every_value_of_the_node():
    cfg = load_config("training-yolov4p5.yaml", ["ipuopts.available_memory_proportion", [0.2, 0.3]])
    settings = settings_of(cfg)
    assert hash(settings) == hash(settings_of(cfg.clone()))
    for name in KEYS:
        assert unfrozen(attrgetter(name)(settings)) == attrgetter(name)(cfg)
    with pytest.raises(FrozenInstanceError):
        settings.model.image_size = 1


def test_keys_of_a_program_are_left_alone_outside_the_loaders_sections():
    cfg = load_config()
    cfg.training.my_schedule, cfg.inference.iou_threshold = "cosine", 7.0
    assert loader_settings(cfg).model.image_size == 640
    assert settings_of(cfg).inference.iou_threshold == 7


def test_cutouts_rule_is_checked_only_when_cutout_is_on():
    overrides = ["dataset.train.cutout_obscured_pct", 60]
    assert "cutout_obscured_pct" not in recipe_of(load_config(None, overrides)).saved
    with pytest.raises(DataError, match=r"cutout_obscured_pct must be from 0 to 1, not 60\.0"):
        recipe_of(load_config(None, [*overrides, "dataset.train.cutout", 0.5]))


def test_a_model_takes_any_object_that_has_the_keys_as_attributes():
    assert settings_of(SimpleNamespace(model=SimpleNamespace(n_classes=3))).model.n_classes == 3
    with pytest.raises(DataError, match="cfg must be a config"):
        settings_of(SimpleNamespace(n_classes=3))


def test_cfg_may_be_dotted_keys_a_recipe_or_a_file(tmp_path):
    default = loader_settings(None)
    assert loader_settings({"model.image_size": 64}) == default.changed({"model.image_size": 64})
    assert loader_settings("training-640") == loader_settings({}) == default
    file = write(tmp_path / "mine.yaml", "model: {image_size: 64}")
    for cfg in (file, str(file), CfgNode({"model": {"image_size": 64}})):
        settings = loader_settings(cfg)
        assert settings.model.image_size == 64 and not settings.dataset.train.data_aug


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"imgsz": 64}, "Unknown config key 'imgsz'"),
        ({"model": {"image_size": 64}, "datset": {"mosaic": False}}, "Did you mean 'dataset.mos"),
        ("no-such-recipe", "does not exist"),
        ([np.zeros((40, 40))] * 50, "cfg must be"),
        ({"dataset.fraction": [np.zeros((40, 40))] * 50}, "must be a number"),
    ],
)
def test_any_other_cfg_is_refused_briefly(cfg, message):
    with pytest.raises(DataError, match=message) as caught:
        loader_settings(cfg)
    assert len(str(caught.value)) < 400


def test_a_file_starts_from_its_base(tmp_path):
    write(tmp_path / "team.yaml", "base: training-640\nmodel: {image_size: 320}")
    mine = write(tmp_path / "mine.yaml", "base: team.yaml\ndataset: {mosaic: false}")
    assert load_config(mine) == load_config(
        None, ["model.image_size", 320, "dataset.mosaic", False]
    )
    write(tmp_path / "team.yaml", "base: mine.yaml")
    with pytest.raises(DataError, match="not itself based on this one"):
        load_config(mine)
