"""Threads: how many to run, mapping a function over files on them, and ending them."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Callable, Iterable, Iterator, Sequence, TypeVar

from yolo_data.support.arguments import whole_number
from yolo_data.support.log import progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")

_LONGEST_CHUNK = 32  # Items in one task: enough to hide the executor's cost.
_TASK_SECONDS = 0.01  # Longer tasks take fewer items, so that threads share them evenly.
_WAITING_THREADS = 48  # For work that mostly waits for storage.
_LARGE_ITEM_THREADS = 4
# Work counts as waiting for storage if it takes so many times longer than it computes. A busy
# machine must not look like a slow drive, so a short measurement needs a clearer sign.
_SHORT_SECONDS, _SHORT_RATIO = 0.1, 20
_LONG_SECONDS, _LONG_RATIO = 0.5, 3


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

    Work that holds the GIL starts on this thread, and other work on one thread for each core. More
    threads join in once it is seen to wait for storage far longer than it computes. Items that
    `are_large`, such as whole shards, are taken one at a time by a few threads.
    """
    if not items:
        return
    timer = _ChunkTimer(1 if are_large else _LONGEST_CHUNK)

    def map_chunk(chunk: Sequence[Item]) -> list[Result]:
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        results = [function(item) for item in chunk]
        timer.add(time.perf_counter() - wall_start, time.thread_time() - cpu_start)
        return results

    most_threads = _LARGE_ITEM_THREADS if are_large else _WAITING_THREADS
    first_threads = 1 if holds_gil else min(usable_cores(), most_threads)
    chunks = timer.chunks(items)

    def results_by_chunk() -> Iterator[list[Result]]:
        yield from _on_threads(map_chunk, timer.until_waiting(chunks), first_threads)
        yield from _on_threads(map_chunk, chunks, most_threads)  # The chunks that are left.

    with progress_bar(title, len(items), unit) as bar:
        for results in results_by_chunk():
            bar.update(len(results))
            yield from results


class _ChunkTimer:
    """Measures tasks, to tell whether they wait for storage and how many items each should take."""

    def __init__(self, longest_chunk: int) -> None:
        self._chunk_length, self._longest_chunk = 1, longest_chunk
        self._elapsed = self._cpu_seconds = 0.0
        self._is_waiting = False

    def add(self, elapsed: float, cpu_seconds: float) -> None:
        if elapsed < _TASK_SECONDS:
            self._chunk_length = min(2 * self._chunk_length, self._longest_chunk)
        else:
            self._chunk_length = max(self._chunk_length // 2, 1)
        self._elapsed += elapsed
        self._cpu_seconds += cpu_seconds
        short_limit = max(_SHORT_SECONDS, _SHORT_RATIO * self._cpu_seconds)
        long_limit = max(_LONG_SECONDS, _LONG_RATIO * self._cpu_seconds)
        if self._elapsed > min(short_limit, long_limit):
            self._is_waiting = True
        elif self._elapsed > _LONG_SECONDS:
            self._elapsed = self._cpu_seconds = 0.0

    def chunks(self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        start = 0
        while chunk := items[start : start + self._chunk_length]:
            start += len(chunk)
            yield chunk

    def until_waiting(self, chunks: Iterator[Item]) -> Iterator[Item]:
        for chunk in chunks:
            yield chunk
            if self._is_waiting:
                return


def _on_threads(
    function: Callable[[Item], Result], items: Iterator[Item], threads: int
) -> Iterator[Result]:
    """Map in order. Only a few results are made ahead, since they may be whole images."""
    if threads == 1:
        yield from map(function, items)
        return
    ahead: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="yolo_data-map") as pool:
        try:
            for item in items:
                # The context carries the caller's verbosity.
                ahead.append(pool.submit(copy_context().run, function, item))
                if len(ahead) > 2 * threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for future in ahead:
                future.cancel()


def thread_count(num_workers: int | None, default: int) -> int:
    if num_workers is None:
        num_workers = min(default, usable_cores())
    return max(whole_number("num_workers", num_workers, 0), 1)


def usable_cores() -> int:
    """Count the cores that this process may use, which can be fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def join_within(seconds: float, threads: Iterable[threading.Thread]) -> None:
    """Wait at most `seconds` in all for some threads, and give up on any that is stuck."""
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))
