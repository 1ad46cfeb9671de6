"""Progress bars, and the parallel work that they count."""

from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence, TypeVar

from tqdm import tqdm

from yolo_data.support.cores import usable_cores
from yolo_data.support.log import is_verbose

Item = TypeVar("Item")
Result = TypeVar("Result")
_CHUNK = 32  # Items a task: enough to hide the executor's cost, few enough to stop promptly.
_WAITING_THREADS = 16
_PROBE_SECONDS = 0.5  # Long enough that a busy machine does not look like a slow drive.


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.


_Bar.set_lock(threading.RLock())  # tqdm's own is a process lock, which needs /dev/shm.


def progress_bar(title: str, total: int | None, unit: str = " images") -> Any:
    """Return a bar that appears only once the work has taken a while."""
    return _Bar(
        total=total,
        desc=title,
        unit=unit,
        unit_scale=unit == "B",
        delay=0.5,
        mininterval=0.5,
        disable=not is_verbose(),
    )


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], title: str, holds_gil: bool = False
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, working on threads.

    Work that holds the GIL is slower on threads, unless it also waits for a drive. So it stays on
    this thread until it is seen to wait far longer than it computes.
    """

    def run_chunk(start: int) -> list[Result]:
        return [function(item) for item in items[start : start + _CHUNK]]

    starts = iter(range(0, len(items), _CHUNK))
    with progress_bar(title, len(items)) as bar:
        began, computed = time.perf_counter(), time.thread_time()
        for start in starts if holds_gil else ():
            results = run_chunk(start)
            bar.update(len(results))
            yield from results
            if (elapsed := time.perf_counter() - began) > _PROBE_SECONDS:
                if elapsed > 3 * (time.thread_time() - computed):
                    break
                began, computed = time.perf_counter(), time.thread_time()
        threads = _WAITING_THREADS if holds_gil else usable_cores()
        with ThreadPoolExecutor(threads, thread_name_prefix="yolo_data-map") as pool:
            # Leaving this loop early drops the iterator of `map`, which cancels what has not begun.
            for results in pool.map(run_chunk, starts):
                bar.update(len(results))
                yield from results
