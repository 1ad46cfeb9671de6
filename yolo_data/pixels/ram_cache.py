"""The `ram` and `auto` caches: one for all the loaders of a host that decode images alike.

A cache's segment of shared memory holds a header, a flag for each image, and then the images. The
first loader chooses how many images it takes, and later ones read that from the header.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import struct
import uuid
import weakref
from collections import Counter
from contextlib import contextmanager
from typing import Iterator, NamedTuple

import numpy as np
import psutil

from yolo_data.devices.backends import HostBackend
from yolo_data.index import Index
from yolo_data.pixels.budget import (
    GB,
    Budget,
    free_host_memory,
    is_address_space_limited,
    local_ranks,
    ram_budget,
)
from yolo_data.pixels.decoder import PIXELS_VERSION, HostDecoder
from yolo_data.pixels.memory_cache import READ_PAST_END, MemoryCache, SharedArrays
from yolo_data.pixels.segments import Segment, found_segments, new_segment, segments_lock
from yolo_data.reading.from_records.images import Records

FORMAT_VERSION = PIXELS_VERSION + 1  # Add 1 to it for each change of the layout.
PREFIX = "yolo_data-pixels-"  # Of every version, so that all count each other's memory.
_HEADER = struct.Struct("<qd??")  # The count of images, the Budget, and whether it is written.
_ALIGNMENT = 4096
# Launchers give all ranks the same values, which no other running job has.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE")
_times_opened: Counter[str] = Counter()  # By an index's origin.
_AUTO_SHARE = 0.25  # Of the free memory, for all the caches of a host together.
# A rank that starts late finds less memory free than the one that made the cache. It should still
# join, since the other ranks would wait for it at every step.
_JOINING_SHARE = 0.5
_private_caches: weakref.WeakSet[MemoryCache] = weakref.WeakSet()  # Those that are no segments.


def open_ram_cache(
    decoder: HostDecoder, asked_bytes: float, scope: str = ""
) -> tuple[MemoryCache, Budget]:
    """Join the host's cache or make it, with a budget of `asked_bytes`, or 0 for the default."""
    image_bytes, key = decoder.stored_bytes, sharing_key(decoder, asked_bytes, scope)
    name = _segment_name(key)
    try:
        with _host_caches() as segments:
            reserved = sum(segment.unfilled for segment in segments if segment.name != name)
            free_bytes = max(free_host_memory() - reserved, 0)
            if mapping := _mapping_named(name, segments):
                return _join_cache(mapping, image_bytes, free_bytes)
            budget = ram_budget(asked_bytes, free_bytes, is_shared=key is not None)
            return _new_cache(name, image_bytes, budget), budget
    except OSError:  # There are no segments on macOS, and a sandbox may forbid them.
        budget = ram_budget(asked_bytes, free_host_memory(), is_shared=False)
        return MemoryCache(image_bytes, budget.fitting(image_bytes), HostBackend()), budget


class AutoChoice(NamedTuple):
    """What `cache_data: auto` has decided."""

    cache: MemoryCache | None
    sentence: str  # For the loader's summary.


def choose_auto_cache(
    decoder: HostDecoder, asked_bytes: float, world_size: int, decodes_on_gpu: bool, scope: str
) -> AutoChoice:
    """Return a cache of every image, or none at all. `asked_bytes` is a further limit, or 0.

    Nobody has asked for this cache, so whatever prevents it is no error and gives no warning.
    """
    if decodes_on_gpu:  # Only the host can fill the cache, and the GPU decodes faster than it.
        return _uncached("the GPU decodes them")
    if _may_change(decoder.index):
        return _uncached("the records may give other pixels each time")
    if is_address_space_limited():  # Nothing tells how much of it the program has yet to map.
        return _uncached("the address space of this process is limited")
    byte_count = int(decoder.stored_bytes.sum())
    size = _describe_size(byte_count)
    if asked_bytes and byte_count > asked_bytes:
        return _uncached(f"their {size} exceed dataset.cache_budget_gb")
    try:
        cache = _whole_cache(decoder, byte_count, asked_bytes, world_size, scope)
    except (OSError, MemoryError):
        return _uncached("the system does not tell or grant its free memory")
    if cache is None:
        return _uncached(f"their {size} do not fit in a quarter of the free memory")
    return AutoChoice(cache, f"The decoded images are cached in RAM, and take {size}.")


def sharing_scope(index: Index, world_size: int = 1) -> str:
    """Return a name that loaders must have in common to share a cache. Call it once for each.

    A cache is named after the versions of its files, so a loader that has checked those joins no
    outdated one. With `dataset.trust_cache` the versions may be old. Such a loader shares only with
    its counterparts in the other ranks of its job, which are opened at about the same time.
    """
    if not any(part.request and part.request.dataset.trust_cache for part in index.parts):
        return ""
    job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if not any(job) or max(world_size, local_ranks()) == 1:
        return uuid.uuid4().hex
    _times_opened[index.origin] += 1
    return ascii((*job, _times_opened[index.origin]))


@contextmanager
def _host_caches() -> Iterator[list[Segment]]:
    """Give the host's caches. No other loader makes one meanwhile, or reserves the same memory."""
    with segments_lock(), found_segments(PREFIX) as segments:
        yield segments


def images_identity(index: Index) -> str | None:
    """Name the images of an index, or return None if no other loader may share their pixels."""
    return _digest(index.path_bytes, index.versions) if index.has_versions else None


def sharing_key(decoder: HostDecoder, asked_bytes: float, scope: str = "") -> str | None:
    """Digest all that loaders must agree on to share pixels, or return None if they may not."""
    identity = images_identity(decoder.index)
    if identity is None:
        return None
    facts = (identity, scope, decoder.channels, float(asked_bytes), *decoder.variant)
    settings = np.frombuffer(ascii(facts).encode(), np.uint8)
    return _digest(settings, decoder.stored_wh, decoder.index.orientations)


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)  # It copies no array that is flat.
    return digest.hexdigest()[:32]


def _segment_name(key: str | None) -> str:
    """A cache that is not shared is a segment too, so that others count its memory."""
    return f"{PREFIX}v{FORMAT_VERSION}-{key or uuid.uuid4().hex}"


def _mapping_named(name: str, segments: list[Segment]) -> mmap.mmap | None:
    for segment in segments:
        # Where the lock cannot be taken, another process may be halfway through making it.
        if segment.name == name and segment.size:
            mapping = segment.mapped()
            if mapping[_HEADER.size - 1]:
                return mapping
    return None


def _new_cache(name: str, image_bytes: np.ndarray, budget: Budget) -> MemoryCache:
    count = budget.fitting(image_bytes)
    mapping = new_segment(
        name, _pixels_start(count) + int(image_bytes[:count].sum()) + READ_PAST_END
    )
    _HEADER.pack_into(mapping, 0, count, budget.byte_count, budget.is_cut, True)
    return MemoryCache(image_bytes, count, HostBackend(), _arrays(mapping, count))


def _join_cache(
    mapping: mmap.mmap, image_bytes: np.ndarray, free_bytes: float
) -> tuple[MemoryCache, Budget]:
    """Use as many of a cache's images as this process could fill with `free_bytes`."""
    count, byte_count, is_cut, _ = _HEADER.unpack_from(mapping)
    arrays, budget = _arrays(mapping, count), Budget(byte_count, is_cut)
    # A page is charged to the process that fills it, whose limit may be lower than the maker's.
    usable = Budget(free_bytes).fitting(image_bytes[:count] * ~arrays.is_filled)
    if usable < count:
        arrays = SharedArrays(arrays.is_filled[:usable], arrays.pixels)
        budget = Budget(float(image_bytes[:usable].sum()), is_cut=True)
    return MemoryCache(image_bytes, usable, HostBackend(), arrays), budget


def _arrays(mapping: mmap.mmap, count: int) -> SharedArrays:
    whole = np.frombuffer(mapping, np.uint8)
    flags = whole[_HEADER.size : _HEADER.size + count]
    return SharedArrays(flags.view(bool), whole[_pixels_start(count) :])


def _pixels_start(count: int) -> int:
    return -(-(_HEADER.size + count) // _ALIGNMENT) * _ALIGNMENT


def _uncached(reason: str) -> AutoChoice:
    return AutoChoice(None, f"The decoded images are not cached, since {reason}.")


def _describe_size(byte_count: int) -> str:
    if byte_count >= GB:
        return f"{byte_count / GB:.1f} GB"
    return f"{math.ceil(byte_count / 1e6)} MB"


def _may_change(index: Index) -> bool:
    """Say whether a record's image is a function or an array, whose pixels may change."""
    for part in index.parts:
        for container in part.containers:
            if isinstance(container, Records) and not all(map(_is_fixed, container.images)):
                return True
    return False


def _is_fixed(image: object) -> bool:
    return image is None or isinstance(image, (str, bytes))


def _whole_cache(
    decoder: HostDecoder, byte_count: int, asked_bytes: float, world_size: int, scope: str
) -> MemoryCache | None:
    if byte_count > _AUTO_SHARE * psutil.virtual_memory().total:
        return None  # So a large dataset spends no time on naming its images, or on a search.
    # A record's version covers only the start of its bytes, which is too little to share by.
    has_records = not all(part.root for part in decoder.index.parts)
    key = None if has_records else sharing_key(decoder, asked_bytes, scope)
    name = _segment_name(key)
    try:
        with _host_caches() as segments:
            return _shared_cache(decoder, byte_count, name, segments)
    except OSError:  # There are no segments on macOS, and `ulimit -f` also limits their size.
        return _private_cache(decoder, byte_count, local_ranks(world_size))


def _shared_cache(
    decoder: HostDecoder, byte_count: int, name: str, segments: list[Segment]
) -> MemoryCache | None:
    image_bytes, free = decoder.stored_bytes, free_host_memory()
    if mapping := _mapping_named(name, segments):
        cache, _ = _join_cache(mapping, image_bytes, _JOINING_SHARE * free)
        return cache if cache.count == len(image_bytes) else None
    taken = sum(segment.size for segment in segments)
    filled = taken - sum(segment.unfilled for segment in segments)
    if taken + byte_count > _AUTO_SHARE * (free + filled):
        return None
    return _new_cache(name, image_bytes, Budget(byte_count))


def _private_cache(decoder: HostDecoder, byte_count: int, ranks: int) -> MemoryCache | None:
    taken = sum(cache.memory.numel() for cache in _private_caches)
    if ranks * (taken + byte_count) > _AUTO_SHARE * free_host_memory():
        return None
    cache = MemoryCache(decoder.stored_bytes, len(decoder.stored_bytes), HostBackend())
    _private_caches.add(cache)
    return cache
