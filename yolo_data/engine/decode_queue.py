"""The images that wait to be decoded, one at a time on the host or in groups on the GPU."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Iterable, Sequence

from yolo_data.engine.stages import Stages
from yolo_data.engine.task import Task
from yolo_data.pixels import ImagePool, Vacancy


class DecodeQueue:
    def __init__(self, stages: Stages, pool: ImagePool) -> None:
        self._stages, self._pool = stages, pool
        self._for_host: deque[Vacancy] = deque()
        self._for_gpu: deque[Vacancy] = deque()
        self._groups_running = 0

    def extend(self, vacancies: Iterable[Vacancy]) -> None:
        for vacancy in vacancies:
            is_for_gpu = self._stages.decodes_on_gpu(vacancy.image_id)
            (self._for_gpu if is_for_gpu else self._for_host).append(vacancy)

    def next_task(self, can_grow: bool) -> Task | None:
        """Return a task. A small group goes only if it cannot grow and the GPU would be idle."""
        decoder = self._stages.gpu_decoder
        if decoder and self._for_gpu and self._groups_running < decoder.groups_at_once:
            is_full = len(self._for_gpu) >= decoder.group_size
            if is_full or not (can_grow or self._groups_running):
                group = decoder.take_group(self._for_gpu)
                self._groups_running += 1
                decode = partial(self._stages.decode_group, decoder, group)
                return Task(decode, partial(self._group_decoded, group))
        if self._for_host:
            vacancy = self._for_host.popleft()
            return Task(partial(self._stages.decode, vacancy), partial(self._pool.settle, vacancy))
        return None

    def _group_decoded(self, group: Sequence[Vacancy], filled: set[int]) -> None:
        self._groups_running -= 1
        for position, vacancy in reversed(list(enumerate(group))):
            if position in filled:
                self._pool.settle(vacancy)
            else:
                self._for_host.appendleft(vacancy)  # It has waited longer than any other there.
