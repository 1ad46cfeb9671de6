"""Building a yacs config: the defaults, then a file, then overrides."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from yacs.config import CfgNode

from yolo_data.config.schema import DEFAULTS
from yolo_data.config.values import checked_value
from yolo_data.errors import DataError
from yolo_data.support.textfiles import YAML_NULLS, StrPath, read_yaml

DEFAULT_CONFIG = "configs/training-640.yaml"
_LOADER_SECTIONS = ("system", "model", "dataset")


def load_config(path: StrPath | None = None, overrides: Sequence[Any] | None = None) -> CfgNode:
    """Merge a YAML file, then `[key, value, key, value, ...]`, over Graphcore's defaults.

    Without a path, the file is `training-640.yaml`. Raises DataError for an unknown key, or for
    a value of the wrong type or out of range.
    """
    file = find_config_file(DEFAULT_CONFIG if path is None else path)
    content = read_yaml(file)
    cfg = CfgNode(DEFAULTS)
    try:
        _merge(cfg, content)
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    overrides = overrides or ()
    if not isinstance(overrides, (list, tuple)) or len(overrides) % 2:
        raise DataError(f"Overrides are a list of KEY VALUE pairs, not {overrides!r}.")
    for key, value in zip(overrides[::2], overrides[1::2]):
        _merge(cfg, {key: value})
    return cfg


def loader_config(cfg: CfgNode | None) -> CfgNode:
    """Return a checked copy of the sections that the loader reads, with every key present.

    The node may have been edited since it was loaded, or be Graphcore's own, without our keys.
    """
    if cfg is None:
        return load_config()
    if not isinstance(cfg, Mapping):
        raise DataError(f"cfg must be a config from load_config(), not {cfg!r}.")
    complete = CfgNode(DEFAULTS)
    keys = dict(_leaves({section: cfg[section] for section in _LOADER_SECTIONS if section in cfg}))
    keys.pop("model.half", None)  # Graphcore's programs add it by assignment.
    _merge(complete, keys)
    if complete.dataset.train.close_mosaic and "epochs" in cfg.get("training", {}):
        _merge(complete, {"training.epochs": cfg["training"]["epochs"]})
    return complete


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


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


_DEFAULT_BY_KEY = dict(_leaves(DEFAULTS))


def is_config_key(word: str) -> bool:
    return word in _DEFAULT_BY_KEY


def _merge(cfg: CfgNode, tree: Mapping[str, Any]) -> None:
    for key, value in _leaves(tree):
        if key in _DEFAULT_BY_KEY:
            *sections, name = key.split(".")
            node = cfg
            for section in sections:
                node = node[section]
            node[name] = checked_value(key, value, _DEFAULT_BY_KEY[key])
        elif not any(known.startswith(f"{key}.") for known in _DEFAULT_BY_KEY):
            raise DataError(f"Unknown config key {key!r}. Did you mean {_nearest_key(key)!r}?")
        elif value not in YAML_NULLS:  # A section whose keys are all commented out is harmless.
            raise DataError(f"{key} is a section of keys, and cannot be set to {value!r}.")


def _nearest_key(key: str) -> str:
    def likeness(known: str) -> float:
        # The last part weighs most, which finds a key that is spelt well but in the wrong section.
        names = difflib.SequenceMatcher(None, key.split(".")[-1], known.split(".")[-1])
        return 2 * names.ratio() + difflib.SequenceMatcher(None, key, known).ratio()

    return max(_DEFAULT_BY_KEY, key=likeness)
