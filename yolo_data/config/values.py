"""Giving a config value, from YAML, the command line or Python, the type that its key needs."""

from __future__ import annotations

import math
import os
from typing import Any, Callable

from yolo_data.config.schema import RANGES
from yolo_data.errors import DataError
from yolo_data.support.textfiles import YAML_NULLS

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def checked_value(key: str, value: Any, default: Any) -> Any:
    """Return `value` as the type of `default`, or raise a DataError that names `key`."""
    convert, wording = _CONVERTERS_BY_NAME.get(key.split(".")[-1]) or _CONVERTERS[type(default)]
    try:
        converted = convert(value)
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{key} must be {wording}, not {value!r}.") from None
    if key in RANGES and not RANGES[key].holds(converted):
        raise DataError(f"{key} must be {RANGES[key].wording}, not {converted!r}.")
    return converted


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
    return [
        int(number) if number.is_integer() else number for number in map(_number, _items(value))
    ]


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in _items(value)]


def _cache_kind(value: Any) -> bool | str:
    word = str(value).lower()
    return _SWITCH_WORDS.get(word, word)


def _proportions(value: Any) -> float | list[float] | None:
    if str(value) in (*YAML_NULLS, "None"):
        return None
    try:
        return _number(value)
    except ValueError:
        return [_number(item) for item in _items(value)]


_CONVERTERS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (_switch, "true or false"),
    int: (_whole_number, "a whole number"),
    float: (_number, "a number"),
    str: (_text, "text"),
    list: (_numbers, "a list of numbers"),
}
# Keys whose default does not show all that they take.
_CONVERTERS_BY_NAME: dict[str, tuple[Callable[[Any], Any], str]] = {
    "cache_data": (_cache_kind, "text"),
    "available_memory_proportion": (_proportions, "a number or a list of numbers"),
    "pipeline_splits": (_texts, "a list of layer names"),
    "recomputation_ckpts": (_texts, "a list of layer names"),
}
