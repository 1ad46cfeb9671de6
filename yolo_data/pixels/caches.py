"""Turning `cache_data` into the caches that serve it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.devices.backends import Backend
from yolo_data.pixels.budget import GB, Budget, memory_budget
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.disk_cache import open_disk_cache
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.ram_cache import choose_auto_cache, open_ram_cache, sharing_scope


class CopyingCache(Protocol):
    """A cache that renderers cannot read in place, so that its images are copied into slots."""

    count: int  # It takes the images with a lower id.

    def holds(self, image_id: int) -> bool:
        """Say, without reading it, whether `load` is likely to give an image."""

    def load(self, image_id: int, out: np.ndarray) -> bool:
        """Fill flat `out` and return True, if the image is held."""

    def save(self, image_id: int, image: np.ndarray) -> None:
        """Keep, if it fits, an image that `load` has just missed."""

    def close(self) -> None:
        """Let go of its memory or its file."""


@dataclass(frozen=True)
class Caches:
    """The pixel caches of one loader."""

    resident: MemoryCache  # In the renderer's memory. Its count may be 0.
    store: CopyingCache | None = None  # On disk, or on the host for a renderer on a GPU.
    choice: str = ""  # A sentence that says what `auto` chose.

    def added_to(self, summary: str) -> str:
        """Add what `auto` chose to the first line of a loader's summary."""
        if not self.choice:
            return summary
        first_line, newline, notes = summary.partition("\n")
        return f"{first_line} {self.choice}{newline}{notes}"

    def free_memory(self) -> None:
        for cache in (self.resident, self.store):
            if cache:
                cache.close()


def open_caches(
    dataset: DatasetSettings,
    is_training: bool,
    decoder: HostDecoder,
    backend: Backend,
    world_size: int = 1,
    decodes_on_gpu: bool = False,
    scope: str | None = None,
) -> Caches:
    """Open what `cache_data` asks for. A pickled copy passes its original's `sharing_scope`."""
    if scope is None:
        scope = sharing_scope(decoder.index, world_size)
    split = dataset.split(is_training)
    kind = "ram" if split.cache_data is True else split.cache_data
    image_bytes = decoder.stored_bytes
    asked_bytes = dataset.cache_budget_gb * GB
    no_cache = MemoryCache(image_bytes, 0, backend)
    if kind == "auto":
        cache, choice = choose_auto_cache(decoder, asked_bytes, world_size, decodes_on_gpu, scope)
        caches = _with_ram_cache(cache, no_cache, backend) if cache else Caches(no_cache)
        return replace(caches, choice=choice)
    if kind == "disk":
        return Caches(no_cache, open_disk_cache(dataset, is_training, decoder))
    if kind == "device" and backend.device.type != "cpu":
        budget = Budget(asked_bytes or memory_budget(backend.device))
        count = budget.fitting(image_bytes)
        budget.warn_if_partial(kind, image_bytes, count)
        return Caches(MemoryCache(image_bytes, count, backend))
    if kind:
        cache, budget = open_ram_cache(decoder, asked_bytes, scope)
        budget.warn_if_partial(kind, image_bytes, cache.count)
        return _with_ram_cache(cache, no_cache, backend)
    return Caches(no_cache)


def _with_ram_cache(cache: MemoryCache, no_cache: MemoryCache, backend: Backend) -> Caches:
    return Caches(cache) if backend.device.type == "cpu" else Caches(no_cache, cache)
