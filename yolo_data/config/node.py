"""The yacs node that users hold, which remembers the keys that nobody has set."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, Sequence

from yacs.config import CfgNode

from yolo_data.config.keys import AUTO, BOOL_OR_WORD, VALUE_RANGE
from yolo_data.config.settings import AUTO_KEYS, KEYS
from yolo_data.redaction import redacted

# The keys that take a word, such as `auto`, as well as a value of another type.
_KEYS_WITH_WORDS = AUTO_KEYS | {
    name for name, key in KEYS.items() if key.value_type in (BOOL_OR_WORD, VALUE_RANGE)
}


class _EqualToCfgNode(type):
    """Makes a class equal to CfgNode, since yacs merges only sections of equal classes."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is CfgNode

    def __hash__(cls) -> int:
        return hash(CfgNode)


class ConfigNode(CfgNode, metaclass=_EqualToCfgNode):
    """A section of a config. A key counts as set once it is assigned, even to the same value."""

    _prefix = ""  # Such as "dataset.train."
    _unset: frozenset[str] = frozenset()  # Dotted keys.

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:  # Copying and unpickling fill an empty node, and keep `_unset`.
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
                set_key(self, name, self._decode_cfg_value(value), is_given=True)


def set_key(root: CfgNode, name: str, value: Any, is_given: bool) -> None:
    """Set a dotted key, making its sections if need be. Without `is_given`, it counts as unset."""
    *sections, last = name.split(".")
    node = root
    for section in sections:
        if section not in node and isinstance(node, ConfigNode):
            node[section] = ConfigNode()
            node[section].__dict__["_prefix"] = f"{node._prefix}{section}."
        elif section not in node:
            node[section] = CfgNode()
        node = node[section]
    node[last] = value
    if not is_given and isinstance(node, ConfigNode):
        node.__dict__["_unset"] = node._unset | {name}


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
    """Return the unset keys that may be written as `auto` without a change of meaning.

    That leaves out Graphcore's default of 90 label rows, which `auto` would raise.
    """
    unset = unset_keys(tree) & AUTO_KEYS
    return [name for name, value in leaves(tree) if name in unset and value >= KEYS[name].auto]


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of every key in a tree of sections."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and f"{prefix}{name}" not in KEYS:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
