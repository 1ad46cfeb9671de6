"""Giving a config value, from YAML, the command line or Python, the type that its key needs."""

from __future__ import annotations

import math
import os
from numbers import Real
from typing import Any, Callable, Mapping, NamedTuple

from yolo_data.layout.levels import EACH_IMAGE, WHOLE_TYPE
from yolo_data.storage.textfiles import YAML_NULLS

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ValueType(NamedTuple):
    convert: Callable[[Any], Any]  # Raises KeyError, TypeError or ValueError.
    wording: str  # Completes "must be ...".


def _switch(value: Any) -> bool:
    return _SWITCH_WORDS[str(value).lower()]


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


def _switch_or_word(value: Any) -> bool | str:
    word = str(value).lower()
    return _SWITCH_WORDS.get(word, word)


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
    return [] if word == "auto" else _numbers(value)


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
    bool: ValueType(_switch, "true or false"),
    int: ValueType(_whole_number, "a whole number"),
    float: ValueType(_number, "a number"),
    str: ValueType(_text, "text"),
    tuple: ValueType(_numbers, "a list of numbers"),
}
# For keys whose default does not show all that they take.
SWITCH_OR_WORD = ValueType(_switch_or_word, "text")
PROPORTIONS = ValueType(_proportions, "a number or a list of numbers")
CLASS_CHOICE = ValueType(_class_choice, "a list of names, or a mapping from old names to new ones")
VALUE_RANGE = ValueType(_value_range, "a list of two numbers, image or type")
LAYER_NAMES = ValueType(_texts, "a list of layer names")
