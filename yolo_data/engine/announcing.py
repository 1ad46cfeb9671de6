"""Telling the read-ahead which images the next blocks need."""

from __future__ import annotations

from collections import deque
from typing import Iterator

import numpy as np

from yolo_data.index import Tiling
from yolo_data.pixels import MemoryCache
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan.epoch import Block

_SAMPLES_AHEAD = 384  # Enough to ride out a pause of a second or so. A usual block has more.
_MOST_BLOCKS_AHEAD = 8  # A tiny dataset has only one in each epoch.


def announced(
    blocks: Iterator[Block], reads: ReadAhead, cache: MemoryCache, tiling: Tiling | None
) -> Iterator[Block]:
    """Pass blocks on. Where storage is slow, hold each back until the next ones are being read."""
    held: deque[Block] = deque()
    files: list[int] = []
    for block in blocks:
        held.append(block)
        is_reading = reads.is_needed and len(image_ids := _uncached(block, cache)) > 0
        if is_reading and tiling:  # An image that reaches into this block is still held.
            earlier, files = set(files), [*dict.fromkeys(tiling.first_siblings(image_ids).tolist())]
            new = [tile for tile in files if not (tile in earlier and tiling.is_cut[tile])]
            image_ids = np.array(new, np.int64)
        if is_reading:
            reads.expect(image_ids, block.number)
        while held and (not is_reading or _is_far_ahead(held)):
            yield held.popleft()
    yield from held


def _uncached(block: Block, cache: MemoryCache) -> np.ndarray:
    """Return a block's images in the order of their first use."""
    image_ids, places = np.unique(block.samples.image_ids, return_index=True)
    is_wanted = image_ids >= 0
    may_be_cached = is_wanted & (image_ids < cache.count)
    is_wanted[may_be_cached] = ~cache.is_filled[image_ids[may_be_cached]]
    return np.asarray(image_ids[is_wanted][np.argsort(places[is_wanted])])


def _is_far_ahead(held: deque[Block]) -> bool:
    samples = sum(len(block.samples) for block in held) - len(held[0].samples)
    return samples >= _SAMPLES_AHEAD or len(held) > _MOST_BLOCKS_AHEAD
