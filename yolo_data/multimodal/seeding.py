"""Random numbers that depend on a sample's position, and not on the worker that makes it."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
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
        if self._seed is not None:
            self._share_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's masks, for this process and for the workers that it has started."""
        epoch = whole_number("epoch", epoch, 0)
        if self._seed is None:  # The masks are random, so the epoch is not needed.
            return
        if self._epoch_owner == os.getpid():
            self._epoch.share_memory_().fill_(epoch)  # A deep copy is not shared yet.
        else:  # Another rank, or a BatchLoader's worker, must not change its parent's epoch.
            self._share_epoch(epoch)

    def _share_epoch(self, epoch: int) -> None:
        """Keep the epoch in shared memory, where persistent workers see it change."""
        self._epoch = torch.tensor(epoch, device="cpu").share_memory_()
        self._epoch_owner = os.getpid()

    def _rng_for(self, index: int) -> np.random.Generator:
        key = None if self._seed is None else [self._seed, int(self._epoch), index]
        return np.random.default_rng(key)
