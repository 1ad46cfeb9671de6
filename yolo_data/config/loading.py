"""From a file to the yacs node that users hold, and from that node to Settings."""

from __future__ import annotations

import difflib
import os
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence, Union

from yacs.config import CfgNode

from yolo_data.config.keys import AUTO
from yolo_data.config.node import ConfigNode, automatic_keys, leaves, set_key, unset_keys
from yolo_data.config.settings import KEYS, Settings, refuse_idle_keys, unfrozen
from yolo_data.errors import DataError
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import StrPath
from yolo_data.storage.textfiles import YAML_NULLS
from yolo_data.support.defaults import DEFAULT_CONFIG
from yolo_data.support.wording import quoted

# Users pass a node, a dict or a path. Within the package, Settings are passed on.
Config = Union[CfgNode, Mapping[str, Any], StrPath, Settings]
_LOADER_SECTIONS = ("system", "model", "dataset")


def load_config(path: StrPath | None = None, overrides: Sequence[Any] | None = None) -> CfgNode:
    """Merge a YAML file, then `[key, value, key, value, ...]`, over Graphcore's defaults.

    Without a path, the file is `training-640.yaml`. A file's key `base` names another file to
    start from. Raises DataError for an unknown key, a value of the wrong type or out of range, or
    an augmentation that would have no effect.
    """
    values = _values_in(find_config_file(DEFAULT_CONFIG if path is None else path))
    settings = Settings().changed({**values, **_values_of_overrides(overrides or ())})
    refuse_idle_keys(settings)
    return _filled(ConfigNode(), settings, KEYS)


def keys_set_by_user(path: StrPath, overrides: Sequence[Any]) -> set[str]:
    """Return the keys that `load_config` takes from `overrides`, or from the user's files."""
    in_files = _values_in(find_config_file(path), skips_shipped=True)
    return {*in_files, *_values_of_overrides(overrides)}


def expanded_config(cfg: Config | None) -> Any:
    """Load the short forms of `cfg`: None, a file, a shipped recipe, or a dict."""
    if cfg is None or isinstance(cfg, (str, os.PathLike)):
        return load_config(cfg)
    if isinstance(cfg, CfgNode) or not isinstance(cfg, Mapping):
        return cfg
    base = cfg.get("base")
    if isinstance(base, str) and (base.endswith((".yaml", ".yml")) or _shipped(Path(base))):
        raise DataError(f"base is a key of config files. Here, pass load_config({base!r}, [...]).")
    return load_config(None, [word for pair in _our_keys_in(cfg).items() for word in pair])


def loader_settings(cfg: Config | None) -> Settings:
    """Check the sections that a loader reads. The others, and missing keys, take the defaults.

    The node may have been edited since it was loaded, or be Graphcore's own, without our keys.
    """
    if isinstance(cfg, Settings):
        return cfg
    node = expanded_config(cfg)
    if not isinstance(node, Mapping):
        raise _not_a_config(cfg)
    given = dict(leaves({name: node[name] for name in _LOADER_SECTIONS if name in node}))
    given.pop("model.half", None)  # Graphcore's programs add it by assignment.
    if _is_graphcores(node):  # Its users add keys of their own.
        given = {name: value for name, value in given.items() if name in KEYS}
    values = _checked(given)
    if values.get("dataset.train.close_mosaic") and "epochs" in node.get("training", {}):
        values.update(_checked({"training.epochs": node["training"]["epochs"]}))
    settings = _settings_from(values, node)
    refuse_idle_keys(settings)
    return settings


def settings_of(cfg: Config) -> Settings:
    """Return the settings of every section, without a check. Unknown keys are ignored."""
    if isinstance(cfg, Settings):
        return cfg
    if cfg is None:
        raise _not_a_config(cfg)
    node, values = expanded_config(cfg), {}
    for name in KEYS:
        with suppress(AttributeError):
            values[name] = attrgetter(name)(node)
    if not values:
        raise _not_a_config(cfg)
    return _settings_from(values, node)


def config_of(settings: Settings) -> CfgNode:
    """Return the frozen node of the keys that a loader reads."""
    read = [name for name in KEYS if name.partition(".")[0] in _LOADER_SECTIONS]
    if settings.closing_epoch is not None:
        read.append("training.epochs")
    node = _filled(ConfigNode(), settings, read)
    node.freeze()
    return node


def with_found_values(cfg: Any, settings: Settings) -> Any:
    """Return an expanded config as it is, or a copy with the values that the dataset decided."""
    if not settings.found:
        return cfg
    if not isinstance(cfg, CfgNode):
        return settings
    return _filled(cfg.clone(), settings, settings.found)


def find_config_file(path: StrPath) -> Path:
    """Return `path`, or else the file of that name which ships with the package."""
    file = Path(path).expanduser()
    found = file if file.exists() and not file.is_dir() else _shipped(file)
    if found is None:
        raise DataError(f"The config file {path} does not exist.")
    return found


def _shipped(file: Path) -> Path | None:
    """Return the recipe that ships with the package under this name, if there is one."""
    if str(file.parent) not in (".", "configs"):
        return None
    package = Path(__file__).parent.parent
    for root in (package, package.parent):  # A wheel, then a checkout.
        for name in (file.name, f"{file.name}.yaml"):
            if (root / "configs" / name).is_file():
                return root / "configs" / name
    return None


def _is_shipped(file: Path) -> bool:
    """Say whether a file is a shipped recipe, or a copy of one such as Graphcore's app has."""
    shipped = _shipped(Path(file.name))
    return shipped is not None and Storage().read_yaml(shipped) == Storage().read_yaml(file)


def _values_of_overrides(overrides: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(overrides, (list, tuple)) or len(overrides) % 2:
        raise DataError(f"Overrides are a list of KEY VALUE pairs, not {quoted(overrides)}.")
    values = {}
    for name, value in zip(overrides[::2], overrides[1::2]):
        values.update(_checked({name: value}))
    return values


def _values_in(
    file: Path, derived: tuple[Path, ...] = (), skips_shipped: bool = False
) -> dict[str, Any]:
    """Return the keys that a file sets, itself or by its `base`. `derived` files build on it."""
    if skips_shipped and _is_shipped(file):
        return {}
    content = Storage().read_yaml(file)
    base = content.pop("base", "")
    try:
        values = _checked(content)
        if base in YAML_NULLS:
            return values
        derived = (*derived, file.resolve())
        base_file = _base_file(base, file.parent, derived)
        return {**_values_in(base_file, derived, skips_shipped), **values}
    except DataError as error:
        raise DataError(f"{file}: {error}") from None


def _base_file(base: Any, folder: Path, derived: tuple[Path, ...]) -> Path:
    """Look in `folder`, then among the shipped recipes. A file is never its own base."""
    if isinstance(base, str):
        for file in (folder / os.path.expanduser(base), _shipped(Path(base))):
            if file and os.path.isfile(file) and file.resolve() not in derived:
                return file
    raise DataError(
        "base must name a shipped recipe, or a file that is not itself based on this one, "
        f"not {quoted(base)}."
    )


def _is_graphcores(node: Any) -> bool:
    """Say whether a node was made by Graphcore's app, which lacks our section `multimodal`."""
    return isinstance(node, CfgNode) and "ipuopts" in node and "multimodal" not in node


def _not_a_config(cfg: Any) -> DataError:
    return DataError(
        "cfg must be a config from load_config(), a file's path, a recipe's name or a dict of "
        f"keys, not {quoted(cfg)}."
    )


def _our_keys_in(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a dict. One with sections may be a program's whole config, with foreign keys."""
    values: dict[str, Any] = {}
    for name, value in tree.items():
        values.update(leaves({name: value}))
        values.update(dict.fromkeys(automatic_keys({name: value}), AUTO))  # As in `{**cfg, ...}`.
    if not any(isinstance(tree.get(name), Mapping) for name in _LOADER_SECTIONS):
        return values
    absent = [name for name in _LOADER_SECTIONS if name not in tree]
    ours = {}
    for name, value in values.items():
        section = name.partition(".")[0]
        is_dotted = section not in tree
        is_mistyped = section != name and difflib.get_close_matches(section, absent, cutoff=0.8)
        if name in KEYS or section in _LOADER_SECTIONS or is_dotted or is_mistyped:
            ours[name] = value
    ours.pop("model.half", None)
    return ours


def _settings_from(values: Mapping[str, Any], node: Any) -> Settings:
    settings = Settings().changed(values)
    return replace(settings, given=settings.given - unset_keys(node))


def _filled(node: CfgNode, settings: Settings, names: Iterable[str]) -> CfgNode:
    """Write some keys of `settings` into a node, and return the node."""
    # A value range or a channel count that the dataset has decided counts as set, since a model
    # needs what it was trained on. The number of label rows stays free for another dataset.
    given = settings.given - (settings.found & {"dataset.max_bbox_per_scale"})
    for name in names:
        set_key(node, name, unfrozen(settings.value_of(name)), is_given=name in given)
    return node


def _checked(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tree's values by their dotted keys, each with the type that its key needs."""
    values = {}
    for name, value in leaves(tree):
        if name in KEYS:
            values[name] = KEYS[name].checked(name, value)
        elif not any(known.startswith(f"{name}.") for known in KEYS):
            raise DataError(
                f"Unknown config key {quoted(name)}. Did you mean {_nearest_key(name)!r}?"
            )
        elif value not in YAML_NULLS:  # A section whose keys are all commented out is harmless.
            raise DataError(f"{name} is a section of keys, and cannot be set to {quoted(value)}.")
    return values


def _nearest_key(name: str) -> str:
    def likeness(known: str) -> float:
        # The last part weighs most, which finds a key that is spelt well but in the wrong section.
        names = difflib.SequenceMatcher(None, name.split(".")[-1], known.split(".")[-1])
        return 2 * names.ratio() + difflib.SequenceMatcher(None, name, known).ratio()

    return max(KEYS, key=likeness)
