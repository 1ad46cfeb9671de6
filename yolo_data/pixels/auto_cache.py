"""`cache_data: auto`: a `ram` cache of every image, or none at all.

Nobody has asked for this cache, so whatever stands in its way is no error and gives no warning.
"""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import psutil

from yolo_data.devices.backends import HostBackend
from yolo_data.index import Index
from yolo_data.pixels import ram_cache
from yolo_data.pixels.budget import GB, Budget, local_ranks
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.host_room import host_room, is_address_space_limited
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.segments import Segment
from yolo_data.reading.records.images import Records

_SHARE = 0.25  # Of the free memory, for all the caches of a host together.
# A rank that starts late finds less memory free than the one that made the cache. It should still
# join, since the other ranks would wait for it at every step.
_JOINING_SHARE = 0.5
_private_caches: weakref.WeakSet[MemoryCache] = weakref.WeakSet()  # Those that are no segments.


class Choice(NamedTuple):
    cache: MemoryCache | None
    sentence: str  # For the loader's summary.


def choose_auto_cache(
    decoder: HostDecoder, asked: float, world_size: int, decodes_on_gpu: bool, scope: str
) -> Choice:
    """`asked` is a further limit in bytes, or 0."""
    if decodes_on_gpu:  # Only the host can fill the cache, and the GPU decodes faster than it.
        return _uncached("the GPU decodes them")
    if _may_change(decoder.index):
        return _uncached("the records may give other pixels each time")
    if is_address_space_limited():  # Nothing tells how much of it the program has yet to map.
        return _uncached("the address space of this process is limited")
    byte_count = int(decoder.stored_bytes.sum())
    size = _worded(byte_count)
    if byte_count > (asked or math.inf):
        return _uncached(f"their {size} exceed dataset.cache_budget_gb")
    try:
        cache = _whole_cache(decoder, byte_count, asked, world_size, scope)
    except (OSError, MemoryError):
        return _uncached("the system does not tell or grant its free memory")
    if cache is None:
        return _uncached(f"their {size} do not fit in a quarter of the free memory")
    return Choice(cache, f"The decoded images are cached in RAM, and take {size}.")


def _uncached(reason: str) -> Choice:
    return Choice(None, f"The decoded images are not cached, since {reason}.")


def _worded(byte_count: int) -> str:
    if byte_count >= GB:
        return f"{byte_count / GB:.1f} GB"
    return f"{math.ceil(byte_count / 1e6)} MB"


def _may_change(index: Index) -> bool:
    """A function may give other pixels at each call, and an array may be written to."""
    containers = [each for part in index.parts for each in part.containers]
    sources = (image for each in containers if isinstance(each, Records) for image in each.images)
    return not all(source is None or isinstance(source, (str, bytes)) for source in sources)


def _whole_cache(
    decoder: HostDecoder, byte_count: int, asked: float, world_size: int, scope: str
) -> MemoryCache | None:
    if byte_count > _SHARE * psutil.virtual_memory().total:
        return None  # So a large dataset spends no time on naming its images, or on a search.
    # A record's version covers only the start of its bytes, which is too little to share by.
    has_records = not all(part.root for part in decoder.index.parts)
    key = None if has_records else ram_cache.sharing_key(decoder, asked, scope)
    name = ram_cache.segment_name(key)
    try:
        with ram_cache.host_caches() as segments:
            return _shared_cache(decoder, byte_count, name, segments)
    except OSError:  # There are no segments on macOS, and `ulimit -f` also limits their size.
        return _private_cache(decoder, byte_count, local_ranks(world_size))


def _shared_cache(
    decoder: HostDecoder, byte_count: int, name: str, segments: list[Segment]
) -> MemoryCache | None:
    sizes, free = decoder.stored_bytes, host_room()
    if mapping := ram_cache.mapping_named(name, segments):
        cache, _ = ram_cache.joined_cache(mapping, sizes, _JOINING_SHARE * free)
        return cache if cache.count == len(sizes) else None
    taken = sum(segment.size for segment in segments)
    filled = taken - sum(segment.unfilled for segment in segments)
    if taken + byte_count > _SHARE * (free + filled):
        return None
    return ram_cache.new_cache(name, sizes, Budget(byte_count))


def _private_cache(decoder: HostDecoder, byte_count: int, ranks: int) -> MemoryCache | None:
    taken = sum(cache.memory.numel() for cache in _private_caches)
    if ranks * (taken + byte_count) > _SHARE * host_room():
        return None
    cache = MemoryCache(decoder.stored_bytes, len(decoder.stored_bytes), HostBackend())
    _private_caches.add(cache)
    return cache
