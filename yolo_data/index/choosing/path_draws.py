"""A random number for each image that depends only on a seed and the image's path in its dataset.

Users' splits rest on these numbers, so no release may change them.
"""

from __future__ import annotations

import os
import zlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def path_draws(index: Index, seed: int, stream: int) -> np.ndarray:
    """Return (N,) doubles in [0, 1)."""
    checksums = np.fromiter(map(zlib.crc32, inner_paths(index)), np.uint64, len(index))
    (salt,) = np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1, np.uint64)
    bits = checksums + salt
    # SplitMix64's finaliser, since a checksum is linear, and so alike for names that are alike.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def inner_paths(index: Index) -> list[bytes]:
    """Return each path from its dataset's folder on, or whole if it lies outside."""
    content, offsets = index.path_bytes.tobytes(), index.path_offsets.tolist()
    roots = [os.fsencode(os.path.join(part.root, "")) for part in index.parts]
    owners = map(roots.__getitem__, index.part_ids.tolist())
    return [
        content[start + len(root) if content.startswith(root, start) else start : stop]
        for start, stop, root in zip(offsets, offsets[1:], owners)
    ]
