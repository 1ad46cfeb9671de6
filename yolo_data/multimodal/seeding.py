"""Random draws that depend on a sample's place, and not on the worker that makes it."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted


def generator(rng: np.random.Generator | None) -> np.random.Generator:
    if rng is None:
        return np.random.default_rng()
    if not isinstance(rng, np.random.Generator):
        raise DataError(f"rng must be None or numpy.random.default_rng(seed), not {quoted(rng)}.")
    return rng


class SeededDataset(Dataset[Any]):
    """A generator that is copied into workers repeats itself, so only a seed is kept from it."""

    def __init__(self, rng: np.random.Generator | None) -> None:
        self._seed = None if rng is None else int(generator(rng).integers(2**63))
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's masks. A DataLoader's persistent workers do not see the change."""
        self._epoch = whole_number("epoch", epoch, 0)

    def _rng_for(self, index: int) -> np.random.Generator:
        key = None if self._seed is None else [self._seed, self._epoch, index]
        return np.random.default_rng(key)
