"""Deciding which piece of work comes next. The caller runs it, and holds the lock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Callable, Iterator

from yolo_data.engine.announcing import announced
from yolo_data.engine.builder import Delivery, Prepared
from yolo_data.engine.decode_queue import DecodeQueue
from yolo_data.engine.stages import Stages
from yolo_data.engine.task import Task
from yolo_data.engine.tile_queue import TileQueue
from yolo_data.pixels import ImagePool, Lease
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.plan import PlannedBatches, Samples
from yolo_data.plan.epoch import Block, batches_of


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
