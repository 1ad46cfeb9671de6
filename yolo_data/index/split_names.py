"""The names that splits go by."""

from __future__ import annotations

import re

SPLITS = ("train", "val", "test")
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation)|(?P<test>test|testing))(?:\d{4})?"
)


def split_of(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name such as `Valid` or `train2017`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None
