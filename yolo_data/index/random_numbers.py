"""A random number for each image that depends only on a seed and the image's path in its dataset.

Users' splits rest on these numbers, so no release may change them.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from yolo_data.index.index import Index

_MASKS = np.array([256**count - 1 for count in range(9)], np.uint64)  # Each keeps so many bytes.
_FOR_TILES = 2
_CHUNK = 8192  # So that the arrays of a step fit the processor's cache.


def path_draws(index: Index, seed: int, stream: int) -> np.ndarray:
    """Return (N,) doubles in [0, 1).

    Images that an earlier draw chose get new numbers, or one side of a split could not be split.
    """
    keys = [(stream, part.past_draws.count((seed, stream))) for part in index.parts]
    salts = [
        np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64) for key in keys
    ]
    are_records = np.array([not part.root for part in index.parts])[index.part_ids]
    positions = index.spans[:, 1].astype(np.uint64)  # A record goes by its place among the others.
    hashes = np.where(are_records, _mixed(positions), _inner_path_hashes(index))
    bits = _mixed(hashes + np.concatenate(salts)[index.part_ids])
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def tile_draws(index: Index) -> np.ndarray:
    """Return (N,) uint64 that depend on each tile's corner and on the bytes of its image.

    So they are the same in a folder, in its shards and in any export, whose paths all differ.
    """
    keys = index.whole.content_keys
    # Images that share a key, as uncompressed ones with a black border do, go by their order too.
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return _with_corners(index, _mixed(_mixed(keys.astype(np.uint64)) + repeats))


def tile_draws_by_path(index: Index) -> np.ndarray:
    return _with_corners(index, (path_draws(index.whole, 0, _FOR_TILES) * 2**53).astype(np.uint64))


def _with_corners(index: Index, image_bits: np.ndarray) -> np.ndarray:
    assert index.tiling
    x, y = index.tiling.rectangles[:, :2].T.astype(np.uint64)
    return _mixed(image_bits[index.tiling.parents] ^ _mixed(x << np.uint64(32) | y))


def after_draw(index: Index, seed: int, stream: int) -> Index:
    parts = (replace(part, past_draws=(*part.past_draws, (seed, stream))) for part in index.parts)
    return replace(index, parts=tuple(parts))


def _inner_path_hashes(index: Index) -> np.ndarray:
    """Hash each path from its dataset's folder on, or whole if it lies outside."""
    roots = [os.fsencode(os.path.join(part.root, "")) for part in index.parts]
    root_offsets = np.cumsum([0, *map(len, roots)])
    root_words = _words_of(np.frombuffer(b"".join(roots), np.uint8))
    root_hashes = _hashes(root_words, root_offsets[:-1], root_offsets[1:])[index.part_ids]
    words, starts, stops = (
        _words_of(index.path_bytes),
        index.path_offsets[:-1],
        index.path_offsets[1:],
    )
    root_stops = np.minimum(starts + np.diff(root_offsets)[index.part_ids], stops)
    is_inside = _hashes(words, starts, root_stops) == root_hashes
    return _hashes(words, np.where(is_inside, root_stops, starts), stops)


def _words_of(content: np.ndarray) -> np.ndarray:
    """Return the eight bytes that begin at each byte, as overlapping numbers."""
    padded = np.append(content, np.zeros(8, np.uint8))
    return np.ndarray(len(content) + 1, "<u8", padded, strides=(1,))


def _hashes(words: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Hash many runs of bytes side by side, since a loop over a million takes seconds."""
    hashes = np.zeros(len(starts), np.uint64)
    for first in range(0, len(starts), _CHUNK):
        own, places, ends = (array[first : first + _CHUNK] for array in (hashes, starts, stops))
        for offset in range(0, (ends - places).max(), 8):
            counts = (ends - places - offset).clip(0, 8)
            word = words[np.minimum(places + offset, ends)] & _MASKS[counts]
            np.copyto(own, _mixed(own ^ word), where=counts > 0)
    return hashes


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, after which every bit depends on every other."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
