"""The `ram` and `auto` caches: one for all the loaders of a host that decode images alike.

A cache's segment of shared memory holds a header, a flag for each image, and then the images. The
first loader chooses how many images it takes, and later ones read that from the header.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
import uuid
import weakref
from collections import Counter
from typing import NamedTuple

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
from yolo_data.pixels.pool import READ_PAST_END, MemoryCache, SharedArrays
from yolo_data.pixels.segments import Segment, found_segments, new_segment, segments_lock
from yolo_data.reading.from_records.images import Records
from yolo_data.support.fingerprint import digest, fingerprint_of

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
    image_bytes, is_shared = decoder.stored_bytes, decoder.index.has_versions
    name = segment_name(decoder, asked_bytes, scope, is_shared)
    try:
        with segments_lock(), found_segments(PREFIX) as segments:
            reserved = sum(segment.unfilled for segment in segments if segment.name != name)
            free_bytes = max(free_host_memory() - reserved, 0)
            if mapping := _mapping_named(name, segments):
                return _join_cache(mapping, image_bytes, free_bytes)
            budget = ram_budget(asked_bytes, free_bytes, is_shared)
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
    size = f"{byte_count / GB:.1f} GB" if byte_count >= GB else f"{math.ceil(byte_count / 1e6)} MB"
    if asked_bytes and byte_count > asked_bytes:
        return _uncached(f"their {size} exceed dataset.cache_budget_gb")
    try:
        cache = _whole_cache(decoder, asked_bytes, world_size, scope)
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


def segment_name(decoder: HostDecoder, asked_bytes: float, scope: str, is_shared: bool) -> str:
    """Name a cache after all that loaders must agree on to share its pixels.

    A cache that is not shared gets a random name. It is a segment so that others count its memory.
    """
    index, key = decoder.index, uuid.uuid4().hex
    if is_shared:
        arrays = (index.path_bytes, index.versions, decoder.stored_wh, index.orientations)
        settings = (scope, decoder.channels, float(asked_bytes), *decoder.variant)
        key = digest(fingerprint_of(*arrays), *settings)
    return f"{PREFIX}v{FORMAT_VERSION}-{key}"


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
    size = _pixels_start(count) + int(image_bytes[:count].sum()) + READ_PAST_END
    mapping = new_segment(name, size)
    _HEADER.pack_into(mapping, 0, count, budget.byte_count, budget.is_cut, True)
    cache, _ = _join_cache(mapping, image_bytes, math.inf)
    return cache


def _join_cache(
    mapping: mmap.mmap, image_bytes: np.ndarray, free_bytes: float
) -> tuple[MemoryCache, Budget]:
    """Use as many of a cache's images as this process could fill with `free_bytes`."""
    count, byte_count, is_cut, _ = _HEADER.unpack_from(mapping)
    budget, content = Budget(byte_count, is_cut), np.frombuffer(mapping, np.uint8)
    is_filled = content[_HEADER.size : _HEADER.size + count].view(bool)
    # A page is charged to the process that fills it, whose limit may be lower than the maker's.
    usable = Budget(free_bytes).fitting(image_bytes[:count] * ~is_filled)
    if usable < count:
        budget = Budget(float(image_bytes[:usable].sum()), is_cut=True)
    arrays = SharedArrays(is_filled[:usable], content[_pixels_start(count) :])
    return MemoryCache(image_bytes, usable, HostBackend(), arrays), budget


def _pixels_start(count: int) -> int:
    return -(-(_HEADER.size + count) // _ALIGNMENT) * _ALIGNMENT


def _uncached(reason: str) -> AutoChoice:
    return AutoChoice(None, f"The decoded images are not cached, since {reason}.")


def _may_change(index: Index) -> bool:
    """Say whether a record's image is a function or an array, whose pixels may change."""
    containers = (container for part in index.parts for container in part.containers)
    images = (image for each in containers if isinstance(each, Records) for image in each.images)
    return not all(image is None or isinstance(image, (str, bytes)) for image in images)


def _whole_cache(
    decoder: HostDecoder, asked_bytes: float, world_size: int, scope: str
) -> MemoryCache | None:
    """Return a cache of every image, if the host's caches then keep to their share of memory."""
    image_bytes, byte_count = decoder.stored_bytes, int(decoder.stored_bytes.sum())
    if byte_count > _AUTO_SHARE * psutil.virtual_memory().total:
        return None  # So a large dataset spends no time on naming its images, or on a search.
    # A record's version may be only a 32-bit checksum, which is too little to share by.
    has_records = not all(part.root for part in decoder.index.parts)
    name = segment_name(decoder, asked_bytes, scope, is_shared=not has_records)
    try:
        with segments_lock(), found_segments(PREFIX) as segments:
            free_bytes = free_host_memory()
            if mapping := _mapping_named(name, segments):
                cache, _ = _join_cache(mapping, image_bytes, _JOINING_SHARE * free_bytes)
                return cache if cache.count == len(image_bytes) else None
            taken = sum(segment.size for segment in segments)
            filled = taken - sum(segment.unfilled for segment in segments)
            if taken + byte_count > _AUTO_SHARE * (free_bytes + filled):
                return None
            return _new_cache(name, image_bytes, Budget(byte_count))
    except OSError:  # There are no segments on macOS, and `ulimit -f` also limits their size.
        taken = sum(cache.memory.numel() for cache in _private_caches)
        if local_ranks(world_size) * (taken + byte_count) > _AUTO_SHARE * free_host_memory():
            return None
        cache = MemoryCache(image_bytes, len(image_bytes), HostBackend())
        _private_caches.add(cache)
        return cache
