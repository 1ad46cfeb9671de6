"""Cheap stand-ins for large data: digests, and evenly spaced samples."""

from __future__ import annotations

import hashlib
import math
from typing import Iterable, Sequence, TypeVar

import numpy as np

Item = TypeVar("Item")


def fingerprint_of(*arrays: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(array.ravel().data)
    return hashed.hexdigest()[:16]


def fingerprint_of_items(items: Iterable[object]) -> str:
    """Digest things whose `repr` is the same in every run, such as texts and whole numbers."""
    hashed = hashlib.sha256()
    for item in items:
        hashed.update(f"{item!a}\n".encode())
    return hashed.hexdigest()[:16]


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def evenly_spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Return at most `most` items, starting with the first."""
    step = max(math.ceil(len(items) / most), 1)
    return items[::step]
