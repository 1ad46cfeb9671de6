"""From a file to the yacs node that users hold, and from that node to Settings."""

from __future__ import annotations

import difflib
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence, Union

from yacs.config import CfgNode

from yolo_data.config.settings import KEYS, Settings, unfrozen
from yolo_data.errors import DataError
from yolo_data.support.textfiles import YAML_NULLS, StrPath, read_yaml

Config = Union[CfgNode, Settings]  # Users pass the first, and the package passes on the second.
DEFAULT_CONFIG = "configs/training-640.yaml"
_LOADER_SECTIONS = ("system", "model", "dataset")


def load_config(path: StrPath | None = None, overrides: Sequence[Any] | None = None) -> CfgNode:
    """Merge a YAML file, then `[key, value, key, value, ...]`, over Graphcore's defaults.

    Without a path, the file is `training-640.yaml`. Raises DataError for an unknown key, or for
    a value of the wrong type or out of range.
    """
    file = find_config_file(DEFAULT_CONFIG if path is None else path)
    content = read_yaml(file)
    values = {name: unfrozen(key.default) for name, key in KEYS.items()}
    try:
        values.update(_checked(content))
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    overrides = overrides or ()
    if not isinstance(overrides, (list, tuple)) or len(overrides) % 2:
        raise DataError(f"Overrides are a list of KEY VALUE pairs, not {overrides!r}.")
    for name, value in zip(overrides[::2], overrides[1::2]):
        values.update(_checked({name: value}))
    return _node(values)


def loader_settings(cfg: Config | None) -> Settings:
    """Check the sections that a loader reads. The others, and missing keys, take the defaults.

    The node may have been edited since it was loaded, or be Graphcore's own, without our keys.
    """
    if cfg is None or isinstance(cfg, Settings):
        return settings_of(cfg or load_config())
    if not isinstance(cfg, Mapping):
        raise _not_a_config(cfg)
    given = dict(_leaves({section: cfg[section] for section in _LOADER_SECTIONS if section in cfg}))
    given.pop("model.half", None)  # Graphcore's programs add it by assignment.
    values = _checked(given)
    if values.get("dataset.train.close_mosaic") and "epochs" in cfg.get("training", {}):
        values.update(_checked({"training.epochs": cfg["training"]["epochs"]}))
    return Settings().changed(values)


def settings_of(cfg: Config) -> Settings:
    """Take every key that we know as it stands, without a check. Other keys are the user's own."""
    if isinstance(cfg, Settings):
        return cfg
    values = {}
    for name in KEYS:
        with suppress(AttributeError):
            values[name] = attrgetter(name)(cfg)
    if not values:
        raise _not_a_config(cfg)
    return Settings().changed(values)


def find_config_file(path: StrPath) -> Path:
    """Return `path`, or else the file of that name which ships with the package."""
    file = Path(path).expanduser()
    if file.exists():
        return file
    if file.parent in (Path(), Path("configs")):
        package = Path(__file__).parent.parent
        for root in (package, package.parent):  # A wheel, then a checkout.
            if (root / "configs" / file.name).is_file():
                return root / "configs" / file.name
    raise DataError(f"The config file {path} does not exist.")


def _not_a_config(cfg: Any) -> DataError:
    return DataError(f"cfg must be a config from load_config(), not {cfg!r}.")


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _checked(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tree's values by their dotted keys, each with the type that its key needs."""
    values = {}
    for name, value in _leaves(tree):
        if name in KEYS:
            values[name] = KEYS[name].checked(name, value)
        elif not any(known.startswith(f"{name}.") for known in KEYS):
            raise DataError(f"Unknown config key {name!r}. Did you mean {_nearest_key(name)!r}?")
        elif value not in YAML_NULLS:  # A section whose keys are all commented out is harmless.
            raise DataError(f"{name} is a section of keys, and cannot be set to {value!r}.")
    return values


def _node(values: Mapping[str, Any]) -> CfgNode:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = value
    return CfgNode(tree)


def _nearest_key(name: str) -> str:
    def likeness(known: str) -> float:
        # The last part weighs most, which finds a key that is spelt well but in the wrong section.
        names = difflib.SequenceMatcher(None, name.split(".")[-1], known.split(".")[-1])
        return 2 * names.ratio() + difflib.SequenceMatcher(None, name, known).ratio()

    return max(KEYS, key=likeness)
