"""A random number for each image that depends only on a seed and the image's path in its dataset.

Users' splits rest on these numbers, so no release may change them.
"""

from __future__ import annotations

import os
import zlib
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def path_draws(index: Index, seed: int, stream: int) -> np.ndarray:
    """Return (N,) doubles in [0, 1).

    Images that an earlier draw chose get new numbers, or one side of a split could not be split.
    """
    checksums = np.fromiter(map(zlib.crc32, _inner_paths(index)), np.uint64, len(index))
    keys = [(stream, part.drawn.count((seed, stream))) for part in index.parts]
    salts = [
        np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64) for key in keys
    ]
    bits = checksums + np.concatenate(salts)[index.part_ids]
    # SplitMix64's finaliser, since a checksum is linear, and so alike for names that are alike.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def after_draw(index: Index, seed: int, stream: int) -> Index:
    parts = (replace(part, drawn=(*part.drawn, (seed, stream))) for part in index.parts)
    return replace(index, parts=tuple(parts))


def _inner_paths(index: Index) -> list[bytes]:
    """Return each path from its dataset's folder on, or whole if it lies outside."""
    content, offsets = index.path_bytes.tobytes(), index.path_offsets.tolist()
    roots = [os.fsencode(os.path.join(part.root, "")) for part in index.parts]
    owners = map(roots.__getitem__, index.part_ids.tolist())
    return [
        content[start + len(root) if content.startswith(root, start) else start : stop]
        for start, stop, root in zip(offsets, offsets[1:], owners)
    ]
