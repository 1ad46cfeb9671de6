"""A short digest of arrays, as a loader's state holds it."""

from __future__ import annotations

import hashlib

import numpy as np


def fingerprint_of(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()[:16]
