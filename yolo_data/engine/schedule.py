"""Deciding which piece of work comes next, in state machines with no thread or lock."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from yolo_data.engine.builder import Delivery, Prepared
from yolo_data.engine.stages import Stages
from yolo_data.index import Tiling
from yolo_data.pixels.decoder import FullSize
from yolo_data.pixels.memory_cache import MemoryCache
from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan import PlannedBatches, Samples
from yolo_data.plan.epoch import Block, batches_of

_HOST_GROUP = 8  # The files of a group are read in one call, which needs the GIL only once.
_HOST_GROUP_PIXELS = 3_500_000  # So that a thread holds large files one at a time.
_GROUP = 16
_PIXELS_IN_PROGRESS = 400_000_000  # So that many threads do not each begin a huge image.
_SAMPLES_AHEAD = 384  # Enough to ride out a pause of a second or so. A usual block has more.
_MOST_BLOCKS_AHEAD = 8  # A tiny dataset has only one in each epoch.


class Task(NamedTuple):
    run: Callable[[], Any]  # Safe beside any other call.
    finish: Callable[[Any], None]  # Takes the result, under the lock that the task was got under.


@dataclass(eq=False)
class _Job:
    """One or more consecutive batches on their way."""

    first_batch: int  # Counted from the start of this schedule.
    samples: Samples
    lease: Lease
    first_block: int
    prepared: Prepared | None = None
    drawings_left: int = 1


class Schedule:
    """Draws as soon as it can, and otherwise decodes as far ahead as the pool has room for.

    A block's first mosaics need four new images each, and its last need none. So decoding runs
    further ahead than drawing, into the slots that the end of the block before sets free.
    """

    def __init__(
        self,
        stages: Stages,
        blocks: Iterator[Block],
        threads: int,
        deliver: Callable[[Delivery], None],
        has_gaps: bool = False,
    ) -> None:
        """With `has_gaps`, blocks are scattered pieces, and each needs its own partners."""
        self._stages, self._deliver = stages, deliver
        batch_size, self._drawing_lead = stages.share.batch_size, drawing_lead(stages, threads)
        slot_count = _slot_count(stages, self._drawing_lead * batch_size, has_gaps)
        self._decoding_lead = decoding_lead(stages, threads)
        image_bytes, cache = stages.decoder.stored_bytes, stages.caches.resident
        self._pool = ImagePool(
            image_bytes, slot_count, cache, stages.pool_backend, stages.allocate_pool
        )
        self.reads = ReadAhead(stages.reader, stages.is_cached, threads, stages.storage_timeout)
        self._decodes = DecodeQueue(stages, self._pool, self.reads, threads)
        tiling = stages.index.tiling
        self._tiles = tiling and TileQueue(tiling, stages, self._pool, self.reads)
        blocks = announced(blocks, self.reads, cache, tiling)
        blocks = self._tiles.foreseen(blocks) if self._tiles else blocks
        self._plans = batches_of(blocks, stages.batches_per_job * batch_size, batch_size)
        self._next_plan = next(self._plans, None)
        self._is_pool_full = False
        self._batches_admitted = 0
        self._awaiting_images: deque[_Job] = deque()
        self._in_progress: deque[_Job] = deque()
        self._drawings: deque[tuple[_Job, Callable[[], None]]] = deque()

    def next_task(self, taken: int) -> Task | None:
        """Return the most urgent task, given how many batches the caller has taken."""
        if self._drawings:
            job, drawing = self._drawings.popleft()
            return Task(partial(self._stages.draw, drawing), partial(self._drawn, job))
        while True:
            is_due = not self._is_pool_full and self._batches_admitted < taken + self._decoding_lead
            due = self._next_plan if is_due else None
            task = self._preparation(taken) or self._decodes.next_task(can_grow=due is not None)
            if self._tiles and not task and due is None:  # By then, its groups are large.
                task = self._tiles.next_task()
            if task or due is None:
                return task
            self._admit(due)

    def _preparation(self, taken: int) -> Task | None:
        job = self._awaiting_images[0] if self._awaiting_images else None
        if not job or job.first_batch >= taken + self._drawing_lead:
            return None
        if not self._pool.is_settled(job.lease):
            return None
        self._in_progress.append(self._awaiting_images.popleft())
        self.reads.drop_before(job.first_block)
        prepare = partial(
            self._stages.prepare, job.samples, job.lease, self._pool.failures(job.lease)
        )
        return Task(prepare, partial(self._prepared, job))

    def _admit(self, plan: PlannedBatches) -> None:
        with self._stages.clock.running("plan"):
            samples = plan.samples
            granted = self._pool.lease(samples.image_ids, plan.is_last_use)
            if granted is None:
                self._is_pool_full = True
                return
            lease, empty_slots = granted
            self._awaiting_images.append(
                _Job(self._batches_admitted, samples, lease, plan.first_block)
            )
            if self._tiles:
                empty_slots = self._tiles.take_tiles(empty_slots, len(samples))
            self._decodes.extend(empty_slots)
            self._batches_admitted += len(samples) // self._stages.share.batch_size
            self._next_plan = next(self._plans, None)

    def _prepared(self, job: _Job, prepared: Prepared) -> None:
        job.prepared, job.drawings_left = prepared._replace(drawings=[]), len(prepared.drawings)
        self._drawings += [(job, drawing) for drawing in prepared.drawings]

    def _drawn(self, job: _Job, _: None) -> None:
        job.drawings_left -= 1
        if not job.drawings_left:
            self._pool.release(job.lease)
            self._is_pool_full = False
        while self._in_progress and not self._in_progress[0].drawings_left:
            mark = self._stages.backend.record_event()
            prepared = self._in_progress.popleft().prepared
            for delivery in prepared.drawn() if prepared else ():
                self._deliver(delivery._replace(mark=mark))


def drawing_lead(stages: Stages, threads: int) -> int:
    """Count the batches that may be drawn ahead of the caller."""
    per_job = stages.batches_per_job
    return per_job * max(
        2 if per_job > 1 else 3, -(-4 * threads // (per_job * stages.share.batch_size))
    )


def decoding_lead(stages: Stages, threads: int) -> int:
    """Count the batches whose images may be decoded ahead of the caller."""
    drawn, batch_size = drawing_lead(stages, threads), stages.share.batch_size
    return drawn + _slot_count(stages, drawn * batch_size) // batch_size


def _slot_count(stages: Stages, window: int, has_gaps: bool = False) -> int:
    """Count the slots that let `window` consecutive samples be in progress, wherever they start."""
    block = min(len(stages.index), stages.recipe.block_size)
    for_groups = stages.gpu_decoder.slots_wanted if stages.gpu_decoder else 0
    images_per_sample = stages.recipe.images_per_sample
    # Tiles need the lead of a block, since a large image takes long and then gives many at once.
    if images_per_sample == 1 and stages.planner.weights is None and not stages.index.tiling:
        return window + max(stages.share.batch_size, for_groups)
    # Inside a block, at most all its images are held. A window that spans blocks holds an image
    # for each of its samples, and the partners of those in the two blocks that it cuts.
    # With gaps it may cut any number of blocks.
    spanning = (
        images_per_sample * window
        if has_gaps
        else min(images_per_sample * window, window + 2 * block)
    )
    return max(block + window + for_groups, spanning)


class DecodeQueue:
    def __init__(self, stages: Stages, pool: ImagePool, reads: ReadAhead, threads: int) -> None:
        self._reads = reads
        self._stages, self._pool, self._threads = stages, pool, threads
        self._for_host = self._for_gpu = EmptySlots.none()
        self._groups_running = 0
        decoder = stages.gpu_decoder
        self._stagings = decoder.new_stagings() if decoder and not pool.is_complete else None

    def extend(self, empty_slots: EmptySlots) -> None:
        if not empty_slots:
            return
        if self._stagings:
            is_for_gpu = self._stages.decodes_on_gpu(empty_slots.image_ids)
            self._for_gpu += empty_slots[is_for_gpu]
            empty_slots = empty_slots[~is_for_gpu]
        self._for_host += empty_slots

    def next_task(self, can_grow: bool) -> Task | None:
        return self._gpu_task(can_grow) or self._host_task(can_grow)

    def _gpu_task(self, can_grow: bool) -> Task | None:
        """A small group goes only if it cannot grow and the GPU would be idle."""
        decoder, waiting, stagings = self._stages.gpu_decoder, self._for_gpu, self._stagings
        if not (decoder and waiting and stagings) or self._groups_running == decoder.groups_at_once:
            return None
        length = decoder.group_length(waiting.image_ids)
        is_full = length == decoder.group_size or length < len(waiting)
        if not is_full and (can_grow or self._groups_running):
            return None
        group, self._for_gpu = waiting[:length], waiting[length:]
        self._groups_running += 1
        decode = partial(
            self._stages.decode_on_gpu, decoder, self._pool, self._reads, group, stagings
        )
        return Task(decode, partial(self._decoded_on_gpu, group))

    def _host_task(self, can_grow: bool) -> Task | None:
        waiting = self._for_host
        if not waiting:
            return None
        # With no more to come, the last images are shared out, so that no thread stands idle.
        length = _HOST_GROUP if can_grow else min(-(-len(waiting) // self._threads), _HOST_GROUP)
        sizes = self._stages.index.image_wh[waiting.image_ids[:length]].tolist()
        pixels = itertools.accumulate(width * height for width, height in sizes)
        length = max(sum(count <= _HOST_GROUP_PIXELS for count in pixels), 1)
        group, self._for_host = waiting[:length], waiting[length:]
        decode = partial(self._stages.decode_on_host, self._pool, self._reads, group)
        return Task(decode, partial(self._pool.settle, group))

    def _decoded_on_gpu(self, group: EmptySlots, is_filled: np.ndarray) -> None:
        self._groups_running -= 1
        self._pool.settle(group[is_filled], {})
        self._for_host = group[~is_filled] + self._for_host  # They have waited longest.
        if self._pool.is_complete:
            self._stagings = None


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
