"""Deciding which piece of work comes next. It starts no thread and takes no lock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

from yolo_data.engine.stages import Delivery, Stages
from yolo_data.pixels import ImagePool, Lease, Vacancy
from yolo_data.plan import Samples
from yolo_data.plan.epoch import MAX_BLOCK
from yolo_data.render import Scene


class Task(NamedTuple):
    run: Callable[[], Any]  # Safe beside any other call.
    finish: Callable[[Any], None]  # Takes the result. Like `next_task`, it needs the caller's lock.


@dataclass(eq=False)
class _Job:
    """A batch on its way."""

    number: int
    samples: Samples
    lease: Lease
    delivery: Delivery | None = None
    parts_left: int = 1


class Schedule:
    """Draws as soon as it can, and otherwise decodes as far ahead as the pool has room for.

    A block's first mosaics need four new images each, and its last need none. So decoding runs
    further ahead than drawing, into the slots that the end of the block before sets free.
    """

    def __init__(
        self,
        stages: Stages,
        epoch: int,
        step: int,
        threads: int,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self._stages, self._deliver = stages, deliver
        batch_size = stages.share.batch_size
        self._depth = max(3, -(-4 * threads // batch_size))  # Batches drawn ahead of the caller.
        slot_count = _slot_count(stages, self._depth * batch_size)
        self._max_jobs = self._depth + slot_count // batch_size
        image_bytes = stages.decoder.stored_wh.prod(axis=1) * stages.decoder.channels
        self._pool = ImagePool(image_bytes, slot_count, stages.lane)
        self._plans = stages.plan(epoch, step)
        self._next_plan = next(self._plans)
        self._is_pool_full = False
        self._job_count = 0
        self._vacancies: deque[Vacancy] = deque()
        self._awaiting_images: deque[_Job] = deque()
        self._in_progress: deque[_Job] = deque()
        self._draws: deque[tuple[_Job, Scene, slice]] = deque()

    def next_task(self, taken: int) -> Task | None:
        """Return the most urgent task, given how many batches the caller has taken."""
        while not self._draws:
            job = self._awaiting_images[0] if self._awaiting_images else None
            if job and job.number < taken + self._depth and self._pool.is_settled(job.lease):
                self._in_progress.append(self._awaiting_images.popleft())
                failures = self._pool.failures(job.lease)
                prepare = partial(self._stages.prepare, job.samples, job.lease, failures)
                return Task(prepare, partial(self._prepared, job))
            if self._vacancies:
                vacancy = self._vacancies.popleft()
                return Task(
                    partial(self._stages.decode, vacancy), partial(self._pool.settle, vacancy)
                )
            if self._is_pool_full or self._job_count >= taken + self._max_jobs:
                return None
            self._admit()
        job, scene, rows = self._draws.popleft()
        assert job.delivery is not None
        draw = partial(self._stages.draw, scene, job.delivery.batch, rows)
        return Task(draw, partial(self._drawn, job))

    def _admit(self) -> None:
        with self._stages.clock.running("plan"):
            samples = self._next_plan.samples
            granted = self._pool.lease(samples.image_ids, self._next_plan.is_last_use)
            if granted is None:
                self._is_pool_full = True
                return
            lease, vacancies = granted
            self._awaiting_images.append(_Job(self._job_count, samples, lease))
            self._vacancies += vacancies
            self._job_count += 1
            self._next_plan = next(self._plans)

    def _prepared(self, job: _Job, result: tuple[Delivery, Scene]) -> None:
        job.delivery, scene = result
        part_size = self._stages.renderer.samples_per_call
        starts = range(0, len(job.samples), part_size)
        job.parts_left = len(starts)
        self._draws += [(job, scene, slice(start, start + part_size)) for start in starts]

    def _drawn(self, job: _Job, _: None) -> None:
        job.parts_left -= 1
        if job.delivery and not job.parts_left:
            job.delivery = replace(job.delivery, mark=self._stages.lane.mark())
            self._pool.release(job.lease)
            self._is_pool_full = False
        while self._in_progress and not self._in_progress[0].parts_left:
            delivery = self._in_progress.popleft().delivery
            assert delivery is not None
            self._deliver(delivery)


def _slot_count(stages: Stages, window: int) -> int:
    """Count the slots that let `window` consecutive samples be in progress, wherever they start."""
    if not stages.recipe.mosaic:
        return window + stages.share.batch_size
    # Inside a block, at most all its images are held. A window that spans blocks holds an image
    # for each of its samples, and the partners of those in the two blocks that it cuts.
    block = min(len(stages.index), MAX_BLOCK)
    return max(block + window, min(4 * window, window + 2 * block))
