"""Progress bars, and the parallel work that they count."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator, Sequence, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
_CHUNK = 32  # Items a task: enough to hide the executor's cost, few enough to stop promptly.


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.


_Bar.set_lock(threading.RLock())  # tqdm's own is a process lock, which needs /dev/shm.


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int, title: str
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. A bar appears once that takes a while."""

    def run_chunk(start: int) -> list[Result]:
        return [function(item) for item in items[start : start + _CHUNK]]

    bar = _Bar(total=len(items), desc=title, unit=" images", delay=0.5, mininterval=0.5)
    with bar, ThreadPoolExecutor(threads, thread_name_prefix="yolo_data-scan") as pool:
        # Leaving this loop early drops the iterator of `map`, which cancels what has not begun.
        for results in pool.map(run_chunk, range(0, len(items), _CHUNK)):
            bar.update(len(results))
            yield from results
