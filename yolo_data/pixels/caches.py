"""Turning `cache_data` into the caches that serve it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.devices.backends import Backend
from yolo_data.errors import DataError, warn
from yolo_data.pixels.budget import GB, Budget, disk_budget, memory_budget
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.disk_cache import DiskCache, cache_file
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.ram_cache import choose_auto_cache, open_ram_cache, sharing_scope
from yolo_data.storage.cache_folder import cache_folder

_CUT = (
    "The budget is cut to the memory that the host, its cgroup limits and other caches leave "
    "free, so a higher dataset.cache_budget_gb has no effect."
)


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
        if not decoder.index.has_versions:
            raise DataError(
                "The disk cache cannot tell whether the image of a record has changed, if its "
                "size is given and it has not been read. Leave out 'size', or use the ram cache."
            )
        file = cache_file(cache_folder(split.cache_path), decoder)
        try:
            return Caches(no_cache, _disk_cache(file, decoder, asked_bytes))
        except OSError as error:
            warn(f"Cannot use the pixel cache {file} ({error.strerror}), so there is none.")
    elif kind == "device" and backend.device.type != "cpu":
        budget = Budget(asked_bytes or memory_budget(backend.device))
        count = budget.fitting(image_bytes)
        _warn_if_partial(kind, image_bytes, count, budget)
        return Caches(MemoryCache(image_bytes, count, backend))
    elif kind:
        cache, budget = open_ram_cache(decoder, asked_bytes, scope)
        _warn_if_partial(kind, image_bytes, cache.count, budget)
        return _with_ram_cache(cache, no_cache, backend)
    return Caches(no_cache)


def _disk_cache(file: Path, decoder: HostDecoder, asked_bytes: float) -> DiskCache:
    cache, image_bytes = DiskCache(file, decoder), decoder.stored_bytes
    if not cache.is_read_only:
        budget = Budget(asked_bytes or disk_budget(file))
        cache.count = budget.fitting(image_bytes)
        _warn_if_partial("disk", image_bytes, cache.count, budget)
    elif (held := cache.count_held()) < len(image_bytes):
        cache.count = held
        warn(
            f"The pixel cache {file} cannot be written, and holds {held} of {len(image_bytes)} "
            "images as their files are now. The rest are decoded every epoch. Run yolo-data cache "
            "build where it can be written."
        )
    return cache


def _with_ram_cache(cache: MemoryCache, no_cache: MemoryCache, backend: Backend) -> Caches:
    return Caches(cache) if backend.device.type == "cpu" else Caches(no_cache, cache)


def _warn_if_partial(kind: str, image_bytes: np.ndarray, count: int, budget: Budget) -> None:
    if count < len(image_bytes):
        cause = _CUT if budget.is_cut else "dataset.cache_budget_gb sets the budget."
        warn(
            f"The {kind} cache holds {count} of {len(image_bytes)} images: all would take "
            f"{image_bytes.sum() / GB:.3g} GB, and its budget is {budget.byte_count / GB:.3g} "
            f"GB. The rest are decoded every epoch. {cause}"
        )
