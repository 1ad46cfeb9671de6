"""Decoded images that stay in memory, on the host or a GPU, for the life of a loader."""

from __future__ import annotations

import numpy as np
import torch

from yolo_data.devices.allocation import allocating
from yolo_data.devices.lanes import Lane

READ_PAST_END = 64  # Renderers may load this many bytes after an image.
_REMEDY = "Lower dataset.cache_budget_gb, or turn cache_data off."


class MemoryCache:
    """Room for the first `count` images, end to end, which the first epoch fills.

    A renderer in the same lane reads it in place. For one in another lane, it is a Store.
    """

    def __init__(self, image_bytes: np.ndarray, count: int, lane: Lane) -> None:
        self.count = count
        self.offsets = np.concatenate([[0], np.cumsum(image_bytes[:count])])
        byte_count = int(self.offsets[-1]) + READ_PAST_END
        with allocating("the pixel cache", byte_count, lane.device, _REMEDY):
            self.memory = lane.allocate(byte_count)
        self.is_filled = np.zeros(count, bool)

    def load(self, image_id: int, out: np.ndarray) -> bool:
        is_hit = image_id < self.count and bool(self.is_filled[image_id])
        if is_hit:
            out[:] = self._place_of(image_id)
        return is_hit

    def save(self, image_id: int, image: np.ndarray) -> None:
        if image_id < self.count:
            self._place_of(image_id)[:] = image
            self.is_filled[image_id] = True

    def close(self) -> None:
        self.count, self.memory = 0, torch.empty(0, dtype=torch.uint8, device="cpu")

    def _place_of(self, image_id: int) -> np.ndarray:
        return self.memory.numpy()[self.offsets[image_id] : self.offsets[image_id + 1]]
