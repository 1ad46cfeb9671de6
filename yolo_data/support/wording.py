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
    """Join the first items of a list, and count the rest."""
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)


def printable(text: str) -> str:
    """Drop credentials, and escape what would break a line or steer a terminal."""
    text = redacted(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count} {noun}{ending if count != 1 else ''}"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the rest as it is."""
    return text[:1].upper() + text[1:]
