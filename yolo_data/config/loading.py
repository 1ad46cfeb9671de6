"""From a file to the yacs node that users hold, and from that node to Settings."""

from __future__ import annotations

import difflib
import os
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence, Union

from yacs.config import CfgNode

from yolo_data.config.settings import KEYS, Settings, unfrozen
from yolo_data.errors import DataError
from yolo_data.storage.textfiles import YAML_NULLS, StrPath, read_yaml
from yolo_data.support.defaults import DEFAULT_CONFIG
from yolo_data.support.wording import quoted

# Users pass one of the first three, and the package passes on the last.
Config = Union[CfgNode, Mapping[str, Any], StrPath, Settings]
_LOADER_SECTIONS = ("system", "model", "dataset")
_CACHE_KEYS = ("dataset.train.cache_data", "dataset.test.cache_data")


class _RootNode(CfgNode):
    """yacs merges a value only over one of the same type, and `cache_data` is a switch or a word.

    So that key is set first. The same rule holds for sections, which therefore stay plain CfgNodes,
    like any that a user adds.
    """

    _decode_cfg_value = CfgNode._decode_cfg_value  # It makes the sections that are merged in.

    def merge_from_other_cfg(self, cfg_other: CfgNode) -> None:
        self._set_cache_keys(_leaves(cfg_other))
        super().merge_from_other_cfg(cfg_other)

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        self._set_cache_keys(zip(cfg_list[::2], cfg_list[1::2]))
        super().merge_from_list(cfg_list)

    def _set_cache_keys(self, pairs: Iterable[tuple[str, Any]]) -> None:
        for name, value in pairs:
            if name in _CACHE_KEYS:
                _, split, key = name.split(".")
                self.dataset[split][key] = self._decode_cfg_value(value)


_RootNode.__name__ = CfgNode.__name__  # Messages and its repr use the name that users know.


def load_config(path: StrPath | None = None, overrides: Sequence[Any] | None = None) -> CfgNode:
    """Merge a YAML file, then `[key, value, key, value, ...]`, over Graphcore's defaults.

    Without a path, the file is `training-640.yaml`. A file's key `base` names another file to
    start from. Raises DataError for an unknown key, or a value of the wrong type or out of range.
    """
    values = {name: unfrozen(key.default) for name, key in KEYS.items()}
    values.update(_values_in(find_config_file(DEFAULT_CONFIG if path is None else path)))
    overrides = overrides or ()
    if not isinstance(overrides, (list, tuple)) or len(overrides) % 2:
        raise DataError(f"Overrides are a list of KEY VALUE pairs, not {quoted(overrides)}.")
    for name, value in zip(overrides[::2], overrides[1::2]):
        values.update(_checked({name: value}))
    return _node(values)


def expanded_config(cfg: Config | None) -> Any:
    """Load the short forms of `cfg`: None, a file, a shipped recipe, or a dict of dotted keys."""
    if cfg is None or isinstance(cfg, (str, os.PathLike)):
        return load_config(cfg)
    if not isinstance(cfg, Mapping):
        return cfg
    if isinstance(base := cfg.get("base"), str) and _shipped(Path(base)):
        raise DataError(f"base is a key of config files. Here, pass load_config({base!r}, [...]).")
    sections = [name for name in _LOADER_SECTIONS if isinstance(cfg.get(name), Mapping)]
    if not sections:
        return load_config(None, [word for pair in cfg.items() for word in pair])
    for name in [name for name in cfg if "." in str(name)][:1]:
        raise DataError(
            f"cfg has both the section {sections[0]!r} and the dotted key {quoted(name)}. Use "
            "dotted keys alone, which change the default recipe, or sections alone, which change "
            "Graphcore's defaults."
        )
    return cfg


def loader_settings(cfg: Config | None) -> Settings:
    """Check the sections that a loader reads. The others, and missing keys, take the defaults.

    The node may have been edited since it was loaded, or be Graphcore's own, without our keys.
    """
    if isinstance(cfg, Settings):
        return cfg
    node = expanded_config(cfg)
    if not isinstance(node, Mapping):
        raise _not_a_config(cfg)
    given = dict(_leaves({name: node[name] for name in _LOADER_SECTIONS if name in node}))
    given.pop("model.half", None)  # Graphcore's programs add it by assignment.
    if _is_graphcores(node):  # Its users add keys of their own.
        given = {name: value for name, value in given.items() if name in KEYS}
    values = _checked(given)
    if values.get("dataset.train.close_mosaic") and "epochs" in node.get("training", {}):
        values.update(_checked({"training.epochs": node["training"]["epochs"]}))
    return Settings().changed(values)


def settings_of(cfg: Config) -> Settings:
    """Take every key that we know as it stands, without a check. Other keys are the user's own."""
    if isinstance(cfg, Settings):
        return cfg
    node, values = None if cfg is None else expanded_config(cfg), {}
    for name in KEYS:
        with suppress(AttributeError):
            values[name] = attrgetter(name)(node)
    if not values:
        raise _not_a_config(cfg)
    return Settings().changed(values)


def config_of(settings: Settings) -> CfgNode:
    """Return the frozen node of the keys that a loader reads."""
    read = [name for name in KEYS if name.partition(".")[0] in _LOADER_SECTIONS]
    read += ["training.epochs"] * bool(settings.closing_epoch is not None)
    node = _node({name: unfrozen(attrgetter(name)(settings)) for name in read})
    node.freeze()
    return node


def find_config_file(path: StrPath) -> Path:
    """Return `path`, or else the file of that name which ships with the package."""
    file = Path(path).expanduser()
    found = file if file.exists() and not file.is_dir() else _shipped(file)
    if found is None:
        raise DataError(f"The config file {path} does not exist.")
    return found


def _shipped(file: Path) -> Path | None:
    package = Path(__file__).parent.parent
    roots = (package, package.parent)  # A wheel, then a checkout.
    files = (
        root / "configs" / f"{file.name}{suffix}" for root in roots for suffix in ("", ".yaml")
    )
    return next(filter(Path.is_file, files), None) if str(file.parent) in (".", "configs") else None


def _values_in(file: Path, derived: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the keys that a file sets, itself or through its `base`."""
    content = read_yaml(file)
    base = content.pop("base", "")
    try:
        values = _checked(content)
        if base in YAML_NULLS:
            return values
        derived = (*derived, file.resolve())
        return {**_values_in(_base_file(base, file.parent, derived), derived), **values}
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
    return isinstance(node, CfgNode) and "ipuopts" in node and "multimodal" not in node


def _not_a_config(cfg: Any) -> DataError:
    return DataError(
        "cfg must be a config from load_config(), a file's path, a recipe's name or a dict of "
        f"dotted keys, not {quoted(cfg)}."
    )


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and f"{prefix}{name}" not in KEYS:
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
            raise DataError(
                f"Unknown config key {quoted(name)}. Did you mean {_nearest_key(name)!r}?"
            )
        elif value not in YAML_NULLS:  # A section whose keys are all commented out is harmless.
            raise DataError(f"{name} is a section of keys, and cannot be set to {quoted(value)}.")
    return values


def _node(values: Mapping[str, Any]) -> CfgNode:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, last = name.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = value
    root = _RootNode()
    root.update(CfgNode(tree))
    return root


def _nearest_key(name: str) -> str:
    def likeness(known: str) -> float:
        # The last part weighs most, which finds a key that is spelt well but in the wrong section.
        names = difflib.SequenceMatcher(None, name.split(".")[-1], known.split(".")[-1])
        return 2 * names.ratio() + difflib.SequenceMatcher(None, name, known).ratio()

    return max(KEYS, key=likeness)
