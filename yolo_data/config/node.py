"""The yacs node that users hold, which remembers the keys that nobody has set."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

from yacs.config import CfgNode

from yolo_data.config.keys import AUTO
from yolo_data.config.settings import AUTO_KEYS, KEYS
from yolo_data.redaction import redacted

# These take a word, and also a value of another type.
_KEYS_WITH_WORDS = (*AUTO_KEYS, "dataset.value_range")
_KEYS_WITH_WORDS += ("dataset.train.cache_data", "dataset.test.cache_data")


class _EqualToCfgNode(type):
    """yacs merges two sections only if their classes are equal, and users' own are CfgNodes."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is CfgNode

    def __hash__(cls) -> int:
        return hash(CfgNode)


class ConfigNode(CfgNode, metaclass=_EqualToCfgNode):
    """A section of a config. A key counts as set once it is assigned, even to the same value."""

    _prefix = ""  # Such as "dataset.train."
    _unset: frozenset[str] = frozenset()  # Dotted keys.

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:  # Copying and unpickling fill an empty node, and keep its marks.
            self.__dict__["_unset"] = self._unset - {f"{self._prefix}{name}"}
        super().__setitem__(name, value)

    def update(self, *mappings: Any, **values: Any) -> None:
        for name, value in dict(*mappings, **values).items():
            self[name] = value

    def __repr__(self) -> str:
        return redacted(super().__repr__())

    def __str__(self) -> str:
        return redacted(super().__str__())

    def merge_from_other_cfg(self, cfg_other: CfgNode) -> None:
        self._set_keys_with_words(leaves(cfg_other))
        super().merge_from_other_cfg(cfg_other)

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        self._set_keys_with_words(zip(cfg_list[::2], cfg_list[1::2]))
        super().merge_from_list(cfg_list)

    def dump(self, **options: Any) -> str:
        """Write `auto` for a key that the dataset may change, so that the text means the same."""
        copy = self.clone()
        copy._set_keys_with_words((name, AUTO) for name in automatic_keys(self))
        return str(CfgNode.dump(copy, **options))

    def _set_keys_with_words(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """yacs merges a value only over one of the same type, so these keys are set first."""
        for name, value in pairs:
            if f"{self._prefix}{name}" in _KEYS_WITH_WORDS:
                *sections, last = name.split(".")
                node = self
                for section in sections:
                    node = node[section]
                node[last] = self._decode_cfg_value(value)


def node_of(values: Mapping[str, Any], given: Collection[str]) -> CfgNode:
    """Nest the values of dotted keys. The keys that are not among `given` count as unset."""
    root = ConfigNode()
    for name, value in values.items():
        *sections, last = name.split(".")
        node = root
        for section in sections:
            if section not in node:
                node[section] = ConfigNode()
                node[section].__dict__["_prefix"] = f"{node._prefix}{section}."
            node = node[section]
        node[last] = value
        if name not in given:
            node.__dict__["_unset"] = node._unset | {name}
    return root


def with_values(root: CfgNode, values: Mapping[str, Any], given: Collection[str]) -> CfgNode:
    """Return a copy with other values for some dotted keys. Those not among `given` stay unset."""
    copy = root.clone()
    for name, value in values.items():
        *sections, last = name.split(".")
        node = copy
        for section in sections:
            node = node.setdefault(section, CfgNode())
        node[last] = value
        if name not in given and isinstance(node, ConfigNode):
            node.__dict__["_unset"] = node._unset | {name}
    return copy


def unset_keys(tree: Any, prefix: str = "") -> set[str]:
    """Return the keys that nobody has set. In a section that is not ours, all count as set."""
    if not isinstance(tree, Mapping):
        return set()
    unset = set(tree._unset) if isinstance(tree, ConfigNode) and tree._prefix == prefix else set()
    for name, section in tree.items():
        if isinstance(section, Mapping):
            unset |= unset_keys(section, f"{prefix}{name}.")
    return unset


def automatic_keys(tree: Mapping[str, Any]) -> list[str]:
    """Return the unset keys for which `auto` means the same. It would raise Graphcore's 90."""
    unset = unset_keys(tree) & AUTO_KEYS
    return [name for name, value in leaves(tree) if name in unset and value >= KEYS[name].auto]


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of every key in a tree of sections."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and f"{prefix}{name}" not in KEYS:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
