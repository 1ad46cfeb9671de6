"""Putting counts and users' text into messages."""

from __future__ import annotations


def printable(text: str) -> str:
    """Escape what would break a line or steer a terminal, since names come from users' files."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count} {noun}{ending * (count != 1)}"
