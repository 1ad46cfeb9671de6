"""Putting counts and users' text into messages."""

from __future__ import annotations

import reprlib
from pathlib import PurePath
from typing import Any, Sequence

from yolo_data.redaction import redacted

_QUOTE_LENGTH = 200


class _BriefRepr(reprlib.Repr):
    """Redacts before it shortens, since a URL that has been cut can no longer be recognised."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redacted(text), level)

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, (str, PurePath)) and redacted(str(value)) != str(value):
            return self.repr_str(str(value), level)
        return super().repr_instance(value, level)


_BRIEF = _BriefRepr()
_BRIEF.maxstring = _BRIEF.maxother = _QUOTE_LENGTH


def quoted(value: Any) -> str:
    """Return a value's `repr` on one short line, however large the value is."""
    text = " ".join(line.strip() for line in _BRIEF.repr(value).splitlines())
    return text if len(text) <= _QUOTE_LENGTH else f"{text[:_QUOTE_LENGTH]}..."


def listed(items: Sequence[str], most: int = 5) -> str:
    """Join the first items of a list, and count the others."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def printable(text: str) -> str:
    """Drop credentials, and escape what would break a line or steer a terminal."""
    text = redacted(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"{count} {noun}"
    ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count} {noun}{ending}"


def capitalised(text: str) -> str:
    """Capitalise the first letter. `str.capitalize` would also lower all the others."""
    return text[:1].upper() + text[1:]
