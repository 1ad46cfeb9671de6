"""Turning `cache_data` into the caches that serve it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.devices.lanes import HostLane, Lane
from yolo_data.errors import warn
from yolo_data.pixels.budget import disk_budget, memory_budget
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.disk_cache import DiskCache, cache_file
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.storage.cache_folder import cache_folder

_GB = 1e9


class Store(Protocol):
    """A cache that renderers cannot read in place, so that its images are copied into slots."""

    count: int  # It takes the images with a lower id.

    def load(self, image_id: int, out: np.ndarray) -> bool:
        """Fill flat `out` and return True, if the image is held."""

    def save(self, image_id: int, image: np.ndarray) -> None:
        """Keep, if there is room, an image that `load` has just missed."""


@dataclass(frozen=True)
class Caches:
    resident: MemoryCache  # In the renderer's own memory. It may have room for no image.
    store: Store | None = None

    def free_memory(self) -> None:
        for cache in (self.resident, self.store):
            if isinstance(cache, MemoryCache):
                cache.close()


def open_caches(
    dataset: DatasetSettings, is_training: bool, decoder: HostDecoder, lane: Lane
) -> Caches:
    split = dataset.split(is_training)
    kind = "ram" if split.cache_data is True else split.cache_data
    sizes, budget = decoder.stored_bytes, dataset.cache_budget_gb * _GB
    nothing = MemoryCache(sizes, 0, lane)
    if kind == "disk":
        file = cache_file(cache_folder(split.cache_path), decoder)
        try:
            count = _fitting(kind, sizes, budget or disk_budget(file))
            return Caches(nothing, DiskCache(file, decoder, count))
        except OSError as error:
            warn(f"Cannot use the pixel cache {file} ({error.strerror}), so there is none.")
    elif kind:
        is_resident = kind == "device" or lane.device.type == "cpu"
        home = lane if is_resident else HostLane()
        cache = MemoryCache(
            sizes, _fitting(kind, sizes, budget or memory_budget(home.device)), home
        )
        return Caches(cache) if is_resident else Caches(nothing, cache)
    return Caches(nothing)


def _fitting(kind: str, image_bytes: np.ndarray, budget: float) -> int:
    count = int(np.searchsorted(np.cumsum(image_bytes), budget, side="right"))
    if count < len(image_bytes):
        warn(
            f"The {kind} cache holds {count} of {len(image_bytes)} images: all would take "
            f"{image_bytes.sum() / _GB:.3g} GB, and its budget is {budget / _GB:.3g} GB. The rest "
            "are decoded every epoch. dataset.cache_budget_gb sets the budget."
        )
    return count
