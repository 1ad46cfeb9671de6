"""Mapping a function over files, on as many threads as their storage needs."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Callable, Iterator, Sequence, TypeVar

from yolo_data.support.cores import usable_cores
from yolo_data.support.progress import progress_bar

Item = TypeVar("Item")

Result = TypeVar("Result")

_LONGEST_CHUNK = 32  # Items a task: enough to hide the executor's cost.

_TASK_SECONDS = 0.01  # Longer tasks take fewer items, so that threads share them evenly.

_WAITING_THREADS, _FEW_THREADS = 48, 4

# Seconds of work, and how many times longer than its computing they must be to count as waiting.
# A busy machine must not look like a slow drive, so a short look needs a clearer sign.
_WAITING = ((0.1, 20), (0.5, 3))


def map_with_progress(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    holds_gil: bool = False,
    *,
    unit: str = " images",
    are_large: bool = False,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, working on threads.

    Work that holds the GIL starts on this thread, and any other on one for each core. Many more
    join in once it is seen to wait for storage far longer than it computes. Items that
    `are_large`, such as whole shards, are taken one at a time by a few threads.
    """
    if not items:
        return
    pace = _Pace()

    def run(chunk: Sequence[Item]) -> list[Result]:
        began, computed = time.perf_counter(), time.thread_time()
        results = [function(item) for item in chunk]
        pace.add(time.perf_counter() - began, time.thread_time() - computed)
        return results

    most_threads = _FEW_THREADS if are_large else _WAITING_THREADS
    chunks = _chunks(items, lambda: 1 if are_large else pace.chunk_length)
    with progress_bar(title, len(items), unit) as bar:
        first_threads = 1 if holds_gil else min(usable_cores(), most_threads)
        for threads, own in ((first_threads, pace.until_waiting(chunks)), (most_threads, chunks)):
            for results in map(run, own) if threads == 1 else _on_threads(run, own, threads):
                bar.update(len(results))
                yield from results


class _Pace:
    """Tells whether work waits for storage, and how many items make a task."""

    def __init__(self) -> None:
        self.chunk_length = 1
        self._elapsed = self._computed = 0.0
        self._is_waiting = False

    def add(self, elapsed: float, computed: float) -> None:
        longer = 2 * self.chunk_length if elapsed < _TASK_SECONDS else self.chunk_length // 2
        self.chunk_length = min(max(longer, 1), _LONGEST_CHUNK)
        self._elapsed += elapsed
        self._computed += computed
        if any(self._elapsed > max(least, ratio * self._computed) for least, ratio in _WAITING):
            self._is_waiting = True
        elif self._elapsed > _WAITING[-1][0]:
            self._elapsed = self._computed = 0.0

    def until_waiting(self, chunks: Iterator[Item]) -> Iterator[Item]:
        for chunk in chunks:
            yield chunk
            if self._is_waiting:
                return


def _chunks(items: Sequence[Item], length: Callable[[], int]) -> Iterator[Sequence[Item]]:
    start = 0
    while chunk := items[start : start + length()]:
        start += len(chunk)
        yield chunk


def _on_threads(
    function: Callable[[Item], Result], items: Iterator[Item], threads: int
) -> Iterator[Result]:
    """Keep only a few results ahead, since they may be whole images."""
    ahead: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="yolo_data-map") as pool:
        try:
            for item in items:
                ahead.append(pool.submit(copy_context().run, function, item))
                if len(ahead) > 2 * threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for future in ahead:
                future.cancel()
