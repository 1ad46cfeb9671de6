"""How a config key is declared: its type, its range, and its part in a saved state."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Real
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from yolo_data.errors import DataError
from yolo_data.layout.levels import EACH_IMAGE, WHOLE_TYPE
from yolo_data.storage.textfiles import YAML_NULLS
from yolo_data.support.arguments import Range
from yolo_data.support.wording import quoted

UNUSED = "These keys have no effect. They are accepted so that Graphcore's files load."
AUTO = "auto"  # As a value, it leaves the key to the dataset.
_BOOL_BY_WORD = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def key(
    default: Any,
    meaning: str,
    allowed: Range | None = None,
    saved: Saved | None = None,
    value_type: ValueType | None = None,
    auto: float | None = None,
    is_strong: bool = False,
    is_checked_late: bool = False,
) -> Any:
    """Declare a key. Its type is that of its default, and a list's default is a tuple."""
    value_type = value_type or TYPE_BY_DEFAULT[type(default)]
    declared = Key(default, meaning, allowed, saved, value_type, auto, is_strong, is_checked_late)
    return field(default=default, metadata={"key": declared})


def keys_of(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield the dotted name and the declaration of every key in a section, and in those below."""
    for member in fields(section):
        if is_dataclass(member.default):
            yield from keys_of(member.default, f"{prefix}{member.name}.")
        elif "key" in member.metadata:
            yield f"{prefix}{member.name}", member.metadata["key"]


@dataclass(frozen=True)
class Key:
    """The declaration of one config key."""

    default: Any
    meaning: str  # Full sentences, which may hold Markdown. The docs' table shows them.
    allowed: Range | None
    saved: Saved | None
    value_type: ValueType
    auto: float | None  # What `auto` stands for until the dataset decides, if the key takes it.
    is_strong: bool  # It is a strong augmentation, which `close_mosaic` turns off.
    is_checked_late: bool  # Any value of its type passes while it has no effect on the samples.

    def checked(self, name: str, value: Any) -> Any:
        """Return `value` as this key's type, or raise a DataError that names the key."""
        if self.auto is not None and str(value).lower() == AUTO:
            return AUTO
        try:
            converted = self.value_type.convert(value)
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{name} must be {self.value_type.wording}, not {quoted(value)}."
            ) from None
        if self.allowed and not self.is_checked_late:
            self.allowed.check(name, converted)
        return converted


class KeyUse(NamedTuple):
    """A key's value in one loader, with all else that decides whether the key has an effect."""

    value: Any
    default: Any
    settings: Any  # The whole Settings.
    is_training: bool
    augments: bool

    @property
    def is_changed(self) -> bool:
        return bool(self.value != self.default)


class Saved(NamedTuple):
    """A key's entry in a loader's state, which is loaded only if all such entries are equal."""

    wording: str  # When the entry is there, for the docs.
    value: Callable[[KeyUse], Any]  # The entry's value. None leaves it out.
    name: str = ""  # The entry's name. The default is the last part of the key.
    if_absent: str = ""  # The value that resumes a state without the entry, if not the default.


def saved_if(wording: str, condition: Callable[[KeyUse], Any]) -> Saved:
    return Saved(wording, lambda use: use.value if condition(use) else None)


# A new key that changes the samples needs a rule that leaves out its default, as these two do.
# Otherwise the states that users have saved would stop loading.
IF_CHANGED = saved_if("if changed", lambda use: use.is_changed)
IF_AUGMENTING_AND_CHANGED = saved_if(
    "with `data_aug`, if changed", lambda use: use.augments and use.is_changed
)
IF_AUGMENTING = saved_if("with `data_aug`", lambda use: use.augments)
AS_MAX_BBOX = Saved("always", lambda use: use.value, "max_bbox")
AS_CLOSING_EPOCH = Saved(
    "with `data_aug` and `close_mosaic`",
    lambda use: use.settings.closing_epoch if use.augments else None,
    "training.epochs - close_mosaic",
)


class ValueType(NamedTuple):
    """How a value from YAML, the command line or Python gets the type that its key needs."""

    convert: Callable[[Any], Any]  # Raises KeyError, TypeError or ValueError.
    wording: str  # Completes "must be ...".


def _bool(value: Any) -> bool:
    return _BOOL_BY_WORD[str(value).lower()]


def _number(value: Any) -> float:
    number = float(str(value))  # Through text, so that True is not taken for 1.
    if not math.isfinite(number):
        raise ValueError
    return number


def _whole_number(value: Any) -> int:
    number = _number(value)
    if not number.is_integer():
        raise ValueError
    return int(number)


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike, type(None))):
        raise TypeError
    return "" if value is None or value in YAML_NULLS else str(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):  # "[8, 16, 32]" on a command line, or a yacs tuple in a file.
        parts = (part.strip(" '\"") for part in value.strip("[]()").split(","))
        return [part for part in parts if part]
    if isinstance(value, dict):
        raise TypeError
    return list(value)


def _numbers(value: Any) -> list[float]:
    items = [value] if isinstance(value, Real) else _items(value)
    return [int(number) if number.is_integer() else number for number in map(_number, items)]


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in _items(value)]


def _bool_or_word(value: Any) -> bool | str:
    word = str(value).lower()
    return _BOOL_BY_WORD.get(word, word)


def _proportions(value: Any) -> float | list[float] | None:
    if str(value) in (*YAML_NULLS, "None"):
        return None
    try:
        return _number(value)
    except ValueError:
        return [_number(item) for item in _items(value)]


def _value_range(value: Any) -> str | list[float]:
    word = str(value).lower()
    if word in (EACH_IMAGE, WHOLE_TYPE):
        return word
    return [] if word == AUTO else _numbers(value)


def _class_choice(value: Any) -> list[str | tuple[str, ...]]:
    """Return names, or pairs of an old name and a new one. yacs would take a dict for a section."""
    if value is None or value in YAML_NULLS:
        return []
    if isinstance(value, str) and value.startswith("{"):  # On a command line.
        pairs = [item.split(":") for item in _items(value.strip("{}"))]
        value = {old.strip(" '\""): new.strip(" '\"") for old, new in pairs}
    items = list(value.items()) if isinstance(value, Mapping) else _items(value)
    if all(isinstance(item, (list, tuple)) for item in items):
        return [(_text(old), _text(new)) for old, new in items]
    return [_text(item) for item in items]


TYPE_BY_DEFAULT = {
    bool: ValueType(_bool, "true or false"),
    int: ValueType(_whole_number, "a whole number"),
    float: ValueType(_number, "a number"),
    str: ValueType(_text, "text"),
    tuple: ValueType(_numbers, "a list of numbers"),
}
# For keys whose default does not show all that they take.
BOOL_OR_WORD = ValueType(_bool_or_word, "text")
PROPORTIONS = ValueType(_proportions, "a number or a list of numbers")
CLASS_CHOICE = ValueType(_class_choice, "a list of names, or a mapping from old names to new ones")
VALUE_RANGE = ValueType(_value_range, "a list of two numbers, image or type")
LAYER_NAMES = ValueType(_texts, "a list of layer names")
