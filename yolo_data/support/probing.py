"""Looking at a few items in place of all."""

from __future__ import annotations

from typing import Sequence, TypeVar

Item = TypeVar("Item")


def evenly_spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Return at most so many items, from the first one on."""
    return items[:: -(-len(items) // most) or 1]
