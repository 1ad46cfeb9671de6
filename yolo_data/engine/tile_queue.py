"""The tiles that wait to be cut, and the large images that are held for them."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Iterator

import numpy as np

from yolo_data.engine.stages import Stages
from yolo_data.engine.task import Task
from yolo_data.index import Tiling
from yolo_data.pixels import EmptySlots, ImagePool
from yolo_data.pixels.decoder import FullSize
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan.epoch import Block

_GROUP = 16
_PIXELS_IN_PROGRESS = 400_000_000  # So that many threads do not each begin a huge image.


class TileQueue:
    """It decodes an image when the first of its tiles gets a slot, and drops it after the last.

    Of an image with few tiles it holds only those. So it never holds more than the tiles of two
    blocks would take, beside an image that has more tiles than a block.
    """

    def __init__(self, tiling: Tiling, stages: Stages, pool: ImagePool, reads: ReadAhead) -> None:
        self._tiling, self._stages, self._pool, self._reads = tiling, stages, pool, reads
        self._samples_planned = self._samples_admitted = 0
        # All the rest is by image.
        self._due: dict[int, dict[int, int]] = defaultdict(dict)  # A tile's last call for a slot.
        self._endless: int | None = None  # It fills the last block planned, and may well go on.
        self._waiting: dict[int, EmptySlots] = {}
        self._held: dict[int, dict[int, FullSize | str]] = {}  # Each tile, or why there is none.
        self._in_progress: dict[int, int] = {}  # Their pixels.

    def foreseen(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Pass blocks on, each once the next is known, since an image may reach into that."""
        held = None
        for block in blocks:
            image_ids = block.samples.image_ids
            tiles, places = np.unique(image_ids, return_index=True)
            tiles, samples = tiles[tiles >= 0], places[tiles >= 0] // image_ids.shape[1]
            parents = self._tiling.parents[tiles].tolist()
            for parent, tile, sample in zip(parents, tiles.tolist(), samples.tolist()):
                self._due[parent][tile] = self._samples_planned + sample
            self._endless = parents[0] if len(set(parents)) == 1 else None
            self._samples_planned += len(image_ids)
            if held:
                yield held
            held = block
        if held:
            yield held

    def take_tiles(self, empty_slots: EmptySlots, sample_count: int) -> EmptySlots:
        """Take the slots of so many further samples. Return those that need no large image."""
        tiles, store = empty_slots.image_ids, self._stages.caches.store
        is_own = self._tiling.is_cut[tiles]
        if store:
            is_own[is_own] = [not store.holds(tile) for tile in tiles[is_own].tolist()]
        parents = np.where(is_own, self._tiling.parents[tiles], -1)
        for parent in dict.fromkeys(parents[is_own].tolist()):
            earlier = self._waiting.get(parent, EmptySlots.none())
            self._waiting[parent] = earlier + empty_slots[parents == parent]
        self._samples_admitted += sample_count
        for parent in list(self._due):
            self._drop_if_done(parent)
        return empty_slots[~is_own]

    def next_task(self) -> Task | None:
        for parent, waiting in self._waiting.items():
            held = self._held.get(parent, {})
            if all(tile in held for tile in waiting.image_ids[:_GROUP].tolist()):
                return self._cutting(parent)
            pixels = int(self._tiling.whole.image_wh[parent].prod())
            has_room = sum(self._in_progress.values()) + pixels <= _PIXELS_IN_PROGRESS
            if parent not in self._in_progress and (has_room or not self._in_progress):
                self._in_progress[parent] = pixels
                return self._decoding(parent)
        return None

    def _decoding(self, parent: int) -> Task:
        self._held.pop(parent, None)
        due = self._due[parent].items()
        wanted = {tile for tile, sample in due if sample >= self._samples_admitted}
        tiles = np.array([*wanted.union(self._waiting[parent].image_ids.tolist())])
        needed = self._stages.index.image_wh[tiles].prod(axis=1).sum()
        is_kept_whole = parent == self._endless or needed >= self._in_progress[parent]
        tiles = self._tiling.tiles_of(parent) if is_kept_whole else tiles
        decode = partial(self._stages.decode_tiles, self._reads, tiles, is_kept_whole)
        return Task(decode, partial(self._decoded, parent))

    def _decoded(self, parent: int, tiles: dict[int, FullSize | str]) -> None:
        del self._in_progress[parent]
        self._held[parent] = tiles

    def _cutting(self, parent: int) -> Task:
        waiting, held = self._waiting.pop(parent), self._held[parent]
        group = waiting[:_GROUP]
        tiles = [held[tile] for tile in group.image_ids.tolist()]
        if len(waiting) > _GROUP:
            self._waiting[parent] = waiting[_GROUP:]
        self._drop_if_done(parent)
        place = partial(self._stages.place_tiles, self._pool, group, tiles)
        return Task(place, partial(self._pool.settle, group))

    def _drop_if_done(self, parent: int) -> None:
        if parent not in self._waiting and max(self._due[parent].values()) < self._samples_admitted:
            del self._due[parent]
            self._held.pop(parent, None)
