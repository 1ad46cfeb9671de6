"""Decoded images that stay in memory, on the host or a GPU, for the life of a loader."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from yolo_data.devices.backends import Backend
from yolo_data.devices.memory import allocating

READ_PAST_END = 128  # Renderers may load this many bytes after an image.
_REMEDY = "Lower dataset.cache_budget_gb, or turn cache_data off."


@dataclass(frozen=True, eq=False)
class SharedArrays:
    """Memory that other loaders also fill. It stays mapped while any view of it is in use."""

    is_filled: np.ndarray  # (count,) bool. A flag is set after its pixels, and is never cleared.
    pixels: np.ndarray  # (bytes,) uint8, with READ_PAST_END to spare


class MemoryCache:
    """Memory for the first `count` images, end to end, which the first epoch fills.

    A renderer on the same device reads the images in place. For any other, this is a CopyingCache.
    """

    def __init__(
        self,
        image_bytes: np.ndarray,
        count: int,
        backend: Backend,
        shared: SharedArrays | None = None,
    ) -> None:
        self.count, self.is_shared = count, shared is not None
        self.offsets = np.concatenate([[0], np.cumsum(image_bytes[:count])])
        if shared:
            self.memory, self.is_filled = torch.from_numpy(shared.pixels), shared.is_filled
            return
        byte_count = int(self.offsets[-1]) + READ_PAST_END
        with allocating("the pixel cache", byte_count, backend.device, _REMEDY):
            self.memory = backend.allocate(byte_count)
        self.is_filled = np.zeros(count, bool)

    def holds(self, image_id: int) -> bool:
        return bool(self.is_filled[image_id : image_id + 1].any())

    def load(self, image_id: int, out: np.ndarray) -> bool:
        if not self.holds(image_id):
            return False
        out[:] = self.view_of(image_id)
        return True

    def save(self, image_id: int, image: np.ndarray) -> None:
        if image_id < self.count and not self.is_filled[image_id]:
            self.view_of(image_id)[:] = image
            self.is_filled[image_id] = True

    def close(self) -> None:
        """Only let go of the memory, since a thread that is still at work may hold a view."""
        self.count, self.is_filled = 0, np.zeros(0, bool)
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def view_of(self, image_id: int) -> np.ndarray:
        """Return the flat bytes of an image, in a cache on the host."""
        return self.memory.numpy()[self.offsets[image_id] : self.offsets[image_id + 1]]
