"""The `ram` cache: one for all the loaders of a host that decode the same images alike.

Its segment holds a header, a flag for each image, and then the images. The first loader chooses how
many images there is room for, and later ones read that from the header.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
import uuid
from contextlib import contextmanager
from typing import Iterator

import numpy as np

from yolo_data.devices.backends import HostBackend
from yolo_data.index import Index
from yolo_data.pixels.budget import Budget, ram_budget
from yolo_data.pixels.decoder import PIXELS_VERSION, HostDecoder
from yolo_data.pixels.host_room import host_room
from yolo_data.pixels.memory_cache import READ_PAST_END, MemoryCache, SharedArrays
from yolo_data.pixels.segments import Segment, found_segments, new_segment, segments_lock

FORMAT_VERSION = PIXELS_VERSION + 1  # Add 1 to it for each change of the layout.
PREFIX = "yolo_data-pixels-"  # Of every version, so that all count each other's memory.
_HEADER = struct.Struct("<qd??")  # The count of images, the Budget, and whether it is written.
_ALIGNMENT = 4096


def open_ram_cache(
    decoder: HostDecoder, asked: float, scope: str = ""
) -> tuple[MemoryCache, Budget]:
    """Join the host's cache or make it, with a budget of `asked` bytes, or 0 for the default."""
    sizes, key = decoder.stored_bytes, sharing_key(decoder, asked, scope)
    name = segment_name(key)
    try:
        with host_caches() as segments:
            reserved = sum(segment.unfilled for segment in segments if segment.name != name)
            room = max(host_room() - reserved, 0)
            if mapping := mapping_named(name, segments):
                return joined_cache(mapping, sizes, room)
            budget = ram_budget(asked, room, is_shared=key is not None)
            return new_cache(name, sizes, budget), budget
    except OSError:  # There are no segments on macOS, and a sandbox may forbid them.
        budget = ram_budget(asked, host_room(), is_shared=False)
        return MemoryCache(sizes, budget.fitting(sizes), HostBackend()), budget


@contextmanager
def host_caches() -> Iterator[list[Segment]]:
    """Give the host's caches. No other loader makes one meanwhile, or reserves the same room."""
    with segments_lock(), found_segments(PREFIX) as segments:
        yield segments


def images_identity(index: Index) -> str | None:
    """Name the images of an index, or return None if no other loader may share their pixels."""
    return _digest(index.path_bytes, index.versions) if index.has_versions else None


def sharing_key(decoder: HostDecoder, asked: float, scope: str = "") -> str | None:
    identity = images_identity(decoder.index)
    if identity is None:
        return None
    facts = (identity, scope, decoder.channels, float(asked), *decoder.variant)
    settings = np.frombuffer(ascii(facts).encode(), np.uint8)
    return _digest(settings, decoder.stored_wh, decoder.index.orientations)


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)  # It copies no array that is flat.
    return digest.hexdigest()[:32]


def segment_name(key: str | None) -> str:
    """A cache that is not shared is a segment too, so that others count the room that it takes."""
    return f"{PREFIX}v{FORMAT_VERSION}-{key or uuid.uuid4().hex}"


def mapping_named(name: str, segments: list[Segment]) -> mmap.mmap | None:
    for segment in segments:
        # Where the lock cannot be taken, another process may be halfway through making it.
        if segment.name == name and segment.size:
            mapping = segment.mapped()
            if mapping[_HEADER.size - 1]:
                return mapping
    return None


def new_cache(name: str, sizes: np.ndarray, budget: Budget) -> MemoryCache:
    count = budget.fitting(sizes)
    mapping = new_segment(name, _pixels_start(count) + int(sizes[:count].sum()) + READ_PAST_END)
    _HEADER.pack_into(mapping, 0, count, budget.byte_count, budget.is_cut, True)
    return MemoryCache(sizes, count, HostBackend(), _arrays(mapping, count))


def joined_cache(mapping: mmap.mmap, sizes: np.ndarray, room: float) -> tuple[MemoryCache, Budget]:
    """Use as many of a cache's images as this process could fill with `room` bytes."""
    count, byte_count, is_cut, _ = _HEADER.unpack_from(mapping)
    arrays, budget = _arrays(mapping, count), Budget(byte_count, is_cut)
    # A page is charged to the process that fills it, whose limit may be lower than the maker's.
    usable = Budget(room).fitting(sizes[:count] * ~arrays.is_filled)
    if usable < count:
        arrays = SharedArrays(arrays.is_filled[:usable], arrays.pixels)
        budget = Budget(float(sizes[:usable].sum()), is_cut=True)
    return MemoryCache(sizes, usable, HostBackend(), arrays), budget


def _arrays(mapping: mmap.mmap, count: int) -> SharedArrays:
    whole = np.frombuffer(mapping, np.uint8)
    flags = whole[_HEADER.size : _HEADER.size + count]
    return SharedArrays(flags.view(bool), whole[_pixels_start(count) :])


def _pixels_start(count: int) -> int:
    return -(-(_HEADER.size + count) // _ALIGNMENT) * _ALIGNMENT
