"""A random number for each image that depends only on a seed and the image's path in its dataset.

Users' splits rest on these numbers, so no release may change them.
"""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np

from yolo_data.index.arrays import AnyIndex, IndexArrays, Tiling

# Each use has its own stream. With a shared one, a small fraction would fall wholly in val.
FRACTION_STREAM, SPLIT_STREAM, _TILE_STREAM = 0, 1, 2
_MASKS = np.array([256**count - 1 for count in range(9)], np.uint64)  # Each keeps so many bytes.
_CHUNK = 8192  # So that the arrays of a step fit the processor's cache.


def random_by_path(index: IndexArrays, seed: int, stream: int) -> np.ndarray:
    """Return (N,) doubles in [0, 1).

    Each earlier use of this seed and stream gives the images new numbers. Otherwise the val side
    of a split, whose numbers are all low, could not be split again.
    """
    salts = []
    for part in index.parts:
        key = (stream, part.used_streams.count((seed, stream)))
        salts.append(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64))
    is_record = np.array([not part.root for part in index.parts])[index.part_ids]
    record_numbers = index.spans[:, 1].astype(np.uint64)  # A record has no path to go by.
    hashes = np.where(is_record, _mixed(record_numbers), _relative_path_hashes(index))
    bits = _mixed(hashes + np.concatenate(salts)[index.part_ids])
    return (bits >> np.uint64(11)) * 2.0**-53


def with_stream_used(index: AnyIndex, seed: int, stream: int) -> AnyIndex:
    """Record that `random_by_path` has chosen images with this seed and stream."""
    parts = (replace(p, used_streams=(*p.used_streams, (seed, stream))) for p in index.parts)
    return replace(index, parts=tuple(parts))


def random_for_tiles_by_content(tiling: Tiling) -> np.ndarray:
    """Return (N,) uint64 that depend on each tile's corner and on the bytes of its image.

    So they are the same in a folder, in its shards and in any export, whose paths all differ.
    """
    keys = tiling.whole.content_keys
    # Images that share a key, as uncompressed ones with a black border do, go by their order too.
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return _mixed_with_corners(tiling, _mixed(_mixed(keys.astype(np.uint64)) + repeats))


def random_for_tiles_by_path(tiling: Tiling) -> np.ndarray:
    """Return (N,) uint64 that depend on each tile's corner and on the path of its image."""
    numbers = random_by_path(tiling.whole, 0, _TILE_STREAM)
    return _mixed_with_corners(tiling, (numbers * 2**53).astype(np.uint64))


def _mixed_with_corners(tiling: Tiling, image_bits: np.ndarray) -> np.ndarray:
    x, y = tiling.rectangles[:, :2].T.astype(np.uint64)
    return _mixed(image_bits[tiling.parents] ^ _mixed(x << np.uint64(32) | y))


def _relative_path_hashes(index: IndexArrays) -> np.ndarray:
    """Hash each path from its dataset's folder on, or whole if it lies outside."""
    roots = [os.fsencode(os.path.join(part.root, "")) for part in index.parts]
    root_offsets = np.cumsum([0, *map(len, roots)])
    root_words = _words_of(np.frombuffer(b"".join(roots), np.uint8))
    root_hashes = _hashes(root_words, root_offsets[:-1], root_offsets[1:])[index.part_ids]
    words = _words_of(index.path_bytes)
    starts, stops = index.path_offsets[:-1], index.path_offsets[1:]
    root_stops = np.minimum(starts + np.diff(root_offsets)[index.part_ids], stops)
    is_inside = _hashes(words, starts, root_stops) == root_hashes
    return _hashes(words, np.where(is_inside, root_stops, starts), stops)


def _words_of(content: np.ndarray) -> np.ndarray:
    """Return the eight bytes that begin at each byte, as overlapping numbers."""
    padded = np.append(content, np.zeros(8, np.uint8))
    return np.ndarray(len(content) + 1, "<u8", padded, strides=(1,))


def _hashes(words: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Hash many ranges of bytes side by side, since a loop over a million takes seconds."""
    hashes = np.zeros(len(starts), np.uint64)
    for first in range(0, len(starts), _CHUNK):
        chunk = slice(first, first + _CHUNK)
        begins, ends = starts[chunk], stops[chunk]
        for offset in range(0, (ends - begins).max(), 8):
            counts = (ends - begins - offset).clip(0, 8)
            word = words[np.minimum(begins + offset, ends)] & _MASKS[counts]
            np.copyto(hashes[chunk], _mixed(hashes[chunk] ^ word), where=counts > 0)
    return hashes


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, after which every bit depends on every other."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
