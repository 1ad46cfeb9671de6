"""The images that wait to be decoded: a few at a time on the host, and large groups on the GPU."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np

from yolo_data.engine.stages import Stages
from yolo_data.engine.task import Task
from yolo_data.pixels import EmptySlots, ImagePool
from yolo_data.pixels.read_ahead import ReadAhead

_HOST_GROUP = 8  # The files of a group are read in one call, which needs the GIL only once.
_HOST_GROUP_PIXELS = 3_500_000  # So that a thread holds large files one at a time.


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
