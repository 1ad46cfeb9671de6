"""Deciding which piece of work comes next, in state machines with no thread or lock."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from yolo_data.engine.builder import Delivery, Prepared
from yolo_data.engine.stages import Stages
from yolo_data.index import Tiling
from yolo_data.pixels.decoder import FullSize
from yolo_data.pixels.pool import EmptySlots, ImagePool, Lease, MemoryCache
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan import PlannedBatches, Samples
from yolo_data.plan.epoch import Block, batches_of

_HOST_GROUP = 8  # The files of a group are read in one call, which needs the GIL only once.
_HOST_GROUP_PIXELS = 3_500_000  # So that a thread holds large files one at a time.
_TILE_GROUP = 16  # The tiles that one task copies into their slots.
_LARGE_IMAGE_PIXELS = 400_000_000  # Decoded at once, so that not every thread begins a huge image.
_READ_AHEAD_SAMPLES = 384  # Enough to ride out a pause of a second or so. A usual block has more.
_READ_AHEAD_BLOCKS = 8  # The most. A tiny dataset has only one block in each epoch.


class Task(NamedTuple):
    """A piece of work for one thread."""

    work: Callable[[], Any]  # Call it without the lock that guards `next_task`.
    finish: Callable[[Any], None]  # Call it with the result, under that lock.


class Schedule:
    """Renders as soon as it can, and otherwise decodes as far ahead as the pool has slots for.

    A job is admitted when the pool gives slots to its images. Once they are decoded, it is prepared
    (its labels are made), rendered and delivered. A block's first mosaics need four new images
    each, and its last need none. So decoding goes further ahead than rendering, into the slots that
    the end of the block before sets free.
    """

    def __init__(
        self,
        stages: Stages,
        blocks: Iterator[Block],
        threads: int,
        deliver: Callable[[Delivery], None],
        has_gaps: bool = False,
    ) -> None:
        """`has_gaps` says that a resumed epoch has only scattered pieces of its blocks left."""
        self._stages, self._deliver = stages, deliver
        self._rendering_lead = rendering_lead(stages, threads)
        self._decoding_lead = decoding_lead(stages, threads)
        batch_size = stages.share.batch_size
        slot_count = _slot_count(stages, self._rendering_lead * batch_size, has_gaps)
        image_bytes, cache = stages.decoder.stored_bytes, stages.caches.resident
        self._pool = ImagePool(
            image_bytes, slot_count, cache, stages.pool_backend, stages.allocate_pool
        )
        self.reads = ReadAhead(stages.reader, stages.is_cached, threads, stages.storage_timeout)
        self._decodes = DecodeQueue(stages, self._pool, self.reads, threads)
        tiling = stages.index.tiling
        blocks = _with_read_ahead(blocks, self.reads, cache, tiling)
        self._tiles = None
        if tiling:
            self._tiles = TileQueue(tiling, stages, self._pool, self.reads)
            blocks = self._tiles.watch(blocks)
        self._plans = batches_of(blocks, stages.batches_per_job * batch_size, batch_size)
        self._next_plan = next(self._plans, None)
        self._is_pool_full = False
        self._batches_admitted = 0
        self._awaiting_images: deque[_Job] = deque()
        self._in_progress: deque[_Job] = deque()
        self._render_calls: deque[tuple[_Job, Callable[[], None]]] = deque()

    def next_task(self, taken: int) -> Task | None:
        """Return the most urgent task, given how many batches the caller has taken."""
        if self._render_calls:
            job, call = self._render_calls.popleft()
            return Task(partial(self._stages.render, call), partial(self._on_rendered, job))
        while True:
            is_within_lead = self._batches_admitted < taken + self._decoding_lead
            plan = self._next_plan if is_within_lead and not self._is_pool_full else None
            task = self._prepare_task(taken) or self._decodes.next_task(can_grow=plan is not None)
            if task:
                return task
            if plan is None:  # Tiles wait until nothing can be admitted, which makes large groups.
                return self._tiles.next_task() if self._tiles else None
            self._admit(plan)

    def _prepare_task(self, taken: int) -> Task | None:
        if not self._awaiting_images:
            return None
        job, pool = self._awaiting_images[0], self._pool
        if job.first_batch >= taken + self._rendering_lead or not pool.is_settled(job.lease):
            return None
        self._in_progress.append(self._awaiting_images.popleft())
        self.reads.drop_before(job.first_block)
        prepare = partial(self._stages.prepare, job.samples, job.lease, pool.failures(job.lease))
        return Task(prepare, partial(self._on_prepared, job))

    def _admit(self, plan: PlannedBatches) -> None:
        with self._stages.clock.timing("plan"):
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

    def _on_prepared(self, job: _Job, prepared: Prepared) -> None:
        job.prepared = prepared._replace(render_calls=[])  # Each call is freed once it is made.
        job.calls_left = len(prepared.render_calls)
        self._render_calls += [(job, call) for call in prepared.render_calls]

    def _on_rendered(self, job: _Job, _: None) -> None:
        job.calls_left -= 1
        if not job.calls_left:
            self._pool.release(job.lease)
            self._is_pool_full = False
        while self._in_progress and not self._in_progress[0].calls_left:  # Deliver in order.
            event = self._stages.backend.record_event()
            prepared = self._in_progress.popleft().prepared
            assert prepared is not None
            for delivery in prepared.finished():
                self._deliver(delivery._replace(event=event))


@dataclass(eq=False)
class _Job:
    """One or more consecutive batches, which are planned and rendered together."""

    first_batch: int  # Counted from the start of this schedule.
    samples: Samples
    lease: Lease
    first_block: int
    prepared: Prepared | None = None
    calls_left: int = 1  # The render calls that have not ended. It is never 0 before `prepared`.


def rendering_lead(stages: Stages, threads: int) -> int:
    """Count the batches that may be rendered ahead of the caller."""
    per_job = stages.batches_per_job
    fewest_jobs = 2 if per_job > 1 else 3
    jobs_for_threads = math.ceil(4 * threads / (per_job * stages.share.batch_size))
    return per_job * max(fewest_jobs, jobs_for_threads)


def decoding_lead(stages: Stages, threads: int) -> int:
    """Count the batches whose images may be decoded ahead of the caller."""
    rendered, batch_size = rendering_lead(stages, threads), stages.share.batch_size
    return rendered + _slot_count(stages, rendered * batch_size) // batch_size


def _slot_count(stages: Stages, window: int, has_gaps: bool = False) -> int:
    """Count the slots that let `window` consecutive samples be in progress, wherever they start."""
    block = min(len(stages.index), stages.recipe.block_size)
    for_gpu_groups = stages.gpu_decoder.slots_wanted if stages.gpu_decoder else 0
    images_per_sample = stages.recipe.images_per_sample
    # Tiles need the lead of a block, since a large image takes long and then gives many at once.
    if images_per_sample == 1 and stages.planner.weights is None and not stages.index.tiling:
        return window + max(stages.share.batch_size, for_gpu_groups)
    within_block = block + window + for_gpu_groups  # At most all of a block's images are held.
    # A window that spans blocks holds an image for each of its samples, and the partners of those
    # in the blocks that it cuts. It cuts two blocks, or with gaps any number.
    across_blocks = images_per_sample * window
    if not has_gaps:
        across_blocks = min(across_blocks, window + 2 * block)
    return max(within_block, across_blocks)


class DecodeQueue:
    """The images that wait to be decoded: a few at a time on the host, and many on the GPU."""

    def __init__(self, stages: Stages, pool: ImagePool, reads: ReadAhead, threads: int) -> None:
        self._stages, self._pool, self._reads, self._threads = stages, pool, reads, threads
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
        """`can_grow` says whether more images could join the queue at once."""
        return self._gpu_task(can_grow) or self._host_task(can_grow)

    def _gpu_task(self, can_grow: bool) -> Task | None:
        decoder, waiting, stagings = self._stages.gpu_decoder, self._for_gpu, self._stagings
        if not (decoder and waiting and stagings) or self._groups_running == decoder.groups_at_once:
            return None
        length = decoder.group_length(waiting.image_ids)
        is_full = length == decoder.group_size or length < len(waiting)
        if not is_full and (can_grow or self._groups_running):
            return None  # A small group goes only if it cannot grow and the GPU would be idle.
        group, self._for_gpu = waiting[:length], waiting[length:]
        self._groups_running += 1
        decode = partial(
            self._stages.decode_on_gpu, decoder, self._pool, self._reads, group, stagings
        )
        return Task(decode, partial(self._on_gpu_done, group))

    def _host_task(self, can_grow: bool) -> Task | None:
        waiting = self._for_host
        if not waiting:
            return None
        length = _HOST_GROUP
        if not can_grow:  # The last images are shared out, so that no thread stands idle.
            length = min(length, math.ceil(len(waiting) / self._threads))
        sizes = self._stages.index.image_wh[waiting.image_ids[:length]].tolist()
        pixels = itertools.accumulate(width * height for width, height in sizes)
        length = max(sum(count <= _HOST_GROUP_PIXELS for count in pixels), 1)
        group, self._for_host = waiting[:length], waiting[length:]
        decode = partial(self._stages.decode_on_host, self._pool, self._reads, group)
        return Task(decode, partial(self._pool.settle, group))

    def _on_gpu_done(self, group: EmptySlots, is_filled: np.ndarray) -> None:
        self._groups_running -= 1
        self._pool.settle(group[is_filled], {})
        # What the GPU has refused has waited longest, so the host takes it first.
        self._for_host = group[~is_filled] + self._for_host
        if self._pool.is_complete:
            self._stagings = None


class TileQueue:
    """The tiles that wait to be cut, and the large images (their parents) that are held for them.

    A parent is decoded when the first of its tiles gets a slot, and dropped after the last. If few
    of its tiles are used, only those are held. So the queue never holds more than the tiles of two
    blocks would take, beside a parent that has more tiles than a block.
    """

    def __init__(self, tiling: Tiling, stages: Stages, pool: ImagePool, reads: ReadAhead) -> None:
        self._tiling, self._stages, self._pool, self._reads = tiling, stages, pool, reads
        self._samples_planned = self._samples_admitted = 0
        # A parent whose tiles fill the last block planned, and so may go on in the next one.
        self._parent_of_last_block: int | None = None
        # These are all by parent. The first gives each tile's last sample that asks for a slot.
        self._last_requests: dict[int, dict[int, int]] = defaultdict(dict)
        self._waiting: dict[int, EmptySlots] = {}
        self._held: dict[int, dict[int, FullSize | str]] = {}  # Each tile, or why there is none.
        self._pixels_in_progress: dict[int, int] = {}

    def watch(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Note which tiles the blocks use. Yield each block once the one after it is known."""
        previous = None
        for block in blocks:
            image_ids = block.samples.image_ids
            tiles, first_uses = np.unique(image_ids, return_index=True)
            tiles, samples = tiles[tiles >= 0], first_uses[tiles >= 0] // image_ids.shape[1]
            parents = self._tiling.parents[tiles].tolist()
            for parent, tile, sample in zip(parents, tiles.tolist(), samples.tolist()):
                self._last_requests[parent][tile] = self._samples_planned + sample
            self._parent_of_last_block = parents[0] if len(set(parents)) == 1 else None
            self._samples_planned += len(image_ids)
            if previous:
                yield previous
            previous = block
        if previous:
            yield previous

    def take_tiles(self, empty_slots: EmptySlots, sample_count: int) -> EmptySlots:
        """Queue the slots of so many newly admitted samples. Return those that need no parent."""
        tiles, store = empty_slots.image_ids, self._stages.caches.store
        needs_parent = self._tiling.is_cut[tiles]
        if store:
            is_missing = [not store.holds(tile) for tile in tiles[needs_parent].tolist()]
            needs_parent[needs_parent] = is_missing
        parents = np.where(needs_parent, self._tiling.parents[tiles], -1)
        for parent in dict.fromkeys(parents[needs_parent].tolist()):
            earlier = self._waiting.get(parent, EmptySlots.none())
            self._waiting[parent] = earlier + empty_slots[parents == parent]
        self._samples_admitted += sample_count
        for parent in list(self._last_requests):
            self._drop_if_done(parent)
        return empty_slots[~needs_parent]

    def next_task(self) -> Task | None:
        in_progress = self._pixels_in_progress
        for parent, waiting in self._waiting.items():
            held = self._held.get(parent, {})
            if all(tile in held for tile in waiting.image_ids[:_TILE_GROUP].tolist()):
                return self._copy_task(parent)
            pixels = int(self._tiling.whole.image_wh[parent].prod())
            fits = not in_progress or sum(in_progress.values()) + pixels <= _LARGE_IMAGE_PIXELS
            if fits and parent not in in_progress:
                in_progress[parent] = pixels
                return self._decode_task(parent, pixels)
        return None

    def _decode_task(self, parent: int, parent_pixels: int) -> Task:
        self._held.pop(parent, None)
        requests = self._last_requests[parent].items()
        upcoming = {tile for tile, sample in requests if sample >= self._samples_admitted}
        tiles = np.array([*upcoming.union(self._waiting[parent].image_ids.tolist())])
        tile_pixels = self._stages.index.image_wh[tiles].prod(axis=1).sum()
        is_kept_whole = parent == self._parent_of_last_block or tile_pixels >= parent_pixels
        if is_kept_whole:
            tiles = self._tiling.tiles_of(parent)
        decode = partial(self._stages.decode_tiles, self._reads, tiles, is_kept_whole)
        return Task(decode, partial(self._on_decoded, parent))

    def _on_decoded(self, parent: int, tiles: dict[int, FullSize | str]) -> None:
        del self._pixels_in_progress[parent]
        self._held[parent] = tiles

    def _copy_task(self, parent: int) -> Task:
        waiting, held = self._waiting.pop(parent), self._held[parent]
        group = waiting[:_TILE_GROUP]
        tiles = [held[tile] for tile in group.image_ids.tolist()]
        if len(waiting) > _TILE_GROUP:
            self._waiting[parent] = waiting[_TILE_GROUP:]
        self._drop_if_done(parent)
        copy = partial(self._stages.copy_tiles, self._pool, group, tiles)
        return Task(copy, partial(self._pool.settle, group))

    def _drop_if_done(self, parent: int) -> None:
        if parent in self._waiting:
            return
        if max(self._last_requests[parent].values()) < self._samples_admitted:
            del self._last_requests[parent]
            self._held.pop(parent, None)


def _with_read_ahead(
    blocks: Iterator[Block], reads: ReadAhead, cache: MemoryCache, tiling: Tiling | None
) -> Iterator[Block]:
    """Yield the blocks. Where storage is slow, hold each back until later ones are being read."""
    held: deque[Block] = deque()
    last_files: list[int] = []  # Those of the block before. A file's id is that of its first tile.
    for block in blocks:
        held.append(block)
        if not reads.is_needed or not len(image_ids := _uncached_images(block, cache)):
            while held:
                yield held.popleft()
            continue
        if tiling:
            # A large image that goes on from the block before is still held, and needs no read.
            still_held = {file for file in last_files if tiling.is_cut[file]}
            last_files = list(dict.fromkeys(tiling.first_siblings(image_ids).tolist()))
            image_ids = np.array([file for file in last_files if file not in still_held], np.int64)
        reads.expect(image_ids, block.number)
        while _reads_far_enough_ahead(held):
            yield held.popleft()
    yield from held


def _uncached_images(block: Block, cache: MemoryCache) -> np.ndarray:
    """Return the images of a block that the cache lacks, in the order of their first use."""
    image_ids, first_uses = np.unique(block.samples.image_ids, return_index=True)
    is_wanted = image_ids >= 0
    may_be_cached = is_wanted & (image_ids < cache.count)
    is_wanted[may_be_cached] = ~cache.is_filled[image_ids[may_be_cached]]
    return np.asarray(image_ids[is_wanted][np.argsort(first_uses[is_wanted])])


def _reads_far_enough_ahead(held: deque[Block]) -> bool:
    later_samples = sum(len(block.samples) for block in itertools.islice(held, 1, None))
    return later_samples >= _READ_AHEAD_SAMPLES or len(held) > _READ_AHEAD_BLOCKS
