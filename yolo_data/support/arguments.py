"""Checking the arguments and config values that users pass."""

from __future__ import annotations

import operator
from numbers import Real
from typing import Any, Callable, NamedTuple

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted


class Range(NamedTuple):
    """The values that an argument or a config key allows."""

    holds: Callable[[Any], bool]
    wording: str  # Completes "must be ...".

    def check(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise self.error(name, value)

    def error(self, name: str, value: Any) -> DataError:
        return DataError(f"{name} must be {self.wording}, not {quoted(value)}.")


def between(low: float, high: float) -> Range:
    return Range(lambda value: low <= value <= high, f"from {low} to {high}")


def below(limit: float) -> Range:
    return Range(lambda value: 0 <= value < limit, f"at least 0 and below {limit}")


def at_least(low: float) -> Range:
    return Range(lambda value: value >= low, f"at least {low}")


def one_of(*choices: Any) -> Range:
    return Range(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


FRACTION = between(0, 1)
POSITIVE_FRACTION = Range(lambda value: 0 < value <= 1, "above 0 and at most 1")


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= lowest:
            return operator.index(value)
    except TypeError:
        pass
    raise DataError(f"{name} must be a whole number of at least {lowest}, not {quoted(value)}.")


def checked_number(name: str, value: Any, allowed: Range) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise allowed.error(name, value)
    allowed.check(name, value)
    return float(value)


def positive_number(name: str, value: Any) -> float:
    return checked_number(name, value, Range(lambda number: number > 0, "a number above 0"))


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
