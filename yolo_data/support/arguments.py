"""Checking the arguments that users pass."""

from __future__ import annotations

import operator
from numbers import Real
from typing import Any

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= lowest:
            return operator.index(value)
    except TypeError:
        pass
    raise DataError(f"{name} must be a whole number of at least {lowest}, not {quoted(value)}.")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def positive_number(name: str, value: Any) -> float:
    if not is_number(value) or not float(value) > 0:
        raise DataError(f"{name} must be a number above 0, not {quoted(value)}.")
    return float(value)


def check_function(name: str, value: Any, expected: str = "a function") -> None:
    if not callable(value):
        raise DataError(f"{name} must be {expected}, not {quoted(value)}.")


def checked_mode(mode: Any, *others: str) -> str:
    """Return `train`, `test` or one of `others`. Val mode makes the batches of test mode."""
    choices = ("train", "test", "val", *others)
    if not isinstance(mode, str) or mode not in choices:
        *leading, last = map(repr, choices)
        raise DataError(f"mode must be {', '.join(leading)} or {last}, not {quoted(mode)}.")
    return "test" if mode == "val" else mode
