"""Turning `cache_data` into the caches that serve it."""

from __future__ import annotations

from dataclasses import dataclass

from yolo_data.config import DatasetSettings
from yolo_data.devices.backends import Backend
from yolo_data.pixels.budget import GB, Budget, memory_budget
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.disk_cache import DiskCache, open_disk_cache
from yolo_data.pixels.pool import MemoryCache
from yolo_data.pixels.ram_cache import choose_auto_cache, open_ram_cache, sharing_scope


@dataclass(frozen=True)
class Caches:
    """The pixel caches of one loader."""

    resident: MemoryCache  # In the renderer's memory. Its count may be 0.
    # On disk, or on the host for a renderer on a GPU. Its images are copied into the pool's slots.
    store: MemoryCache | DiskCache | None = None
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
    if kind == "device" and backend.device.type != "cpu":
        budget = Budget(asked_bytes or memory_budget(backend.device))
        count = budget.fitting(image_bytes)
        budget.warn_if_partial(kind, image_bytes, count)
        return Caches(MemoryCache(image_bytes, count, backend))
    cache: MemoryCache | DiskCache | None = None
    choice = ""
    if kind == "auto":
        cache, choice = choose_auto_cache(decoder, asked_bytes, world_size, decodes_on_gpu, scope)
    elif kind == "disk":
        cache = open_disk_cache(dataset, is_training, decoder)
    elif kind:
        cache, budget = open_ram_cache(decoder, asked_bytes, scope)
        budget.warn_if_partial(kind, image_bytes, cache.count)
    if isinstance(cache, MemoryCache) and backend.device.type == "cpu":
        return Caches(cache, choice=choice)
    return Caches(MemoryCache(image_bytes, 0, backend), cache, choice)
