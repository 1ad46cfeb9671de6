"""Digests, for a loader's state and for the names of caches."""

from __future__ import annotations

import hashlib
from typing import Iterable

import numpy as np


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
