"""A short digest of arrays, as a loader's state holds it."""

from __future__ import annotations

import hashlib
from typing import Iterable

import numpy as np


def fingerprint_of(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()[:16]


def fingerprint_of_items(items: Iterable[object]) -> str:
    """Digest things whose `repr` is the same in every run, such as texts and whole numbers."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(f"{item!a}\n".encode())
    return digest.hexdigest()[:16]
