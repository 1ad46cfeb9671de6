"""The timing loop of every benchmark, and ways to repeat a measurement fairly."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil

_start_method = "spawn"


class Timing(NamedTuple):
    items: int
    seconds: float
    processor_seconds: float  # Of this process.
    children_seconds: float  # The processor time of its workers and servers.

    @property
    def rate(self) -> float:
        """Items per second."""
        return self.items / self.seconds

    @property
    def processor_ms(self) -> float:
        """Per item."""
        return 1000 * self.processor_seconds / self.items

    @property
    def children_ms(self) -> float:
        """Per item."""
        return 1000 * self.children_seconds / self.items


def timed(work, seconds=0.0, calls=1, items=1, finish=None) -> Timing:
    """Call `work` at least `calls` times, and until `seconds` have passed.

    One call makes so many `items`. `finish` waits for a device, and is part of the time.
    """
    children_start = _children_seconds()
    processor_start, start = time.process_time(), time.perf_counter()
    done = 0
    while done < calls or time.perf_counter() - start < seconds:
        work()
        done += 1
    if finish:
        finish()
    elapsed, processor = time.perf_counter() - start, time.process_time() - processor_start
    return Timing(done * items, elapsed, processor, _children_seconds() - children_start)


def _children_seconds() -> float:
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            total += times.user + times.system
    return total


def exhaust(batches) -> None:
    for _ in batches:
        pass


def in_turns(measurements: dict, trials: int) -> dict:
    """Call each function once in every round, so that a machine's swings reach all of them.

    Return the list of each one's results, under its name.
    """
    results = {name: [] for name in measurements}
    for _ in range(trials):
        for name, measure in measurements.items():
            results[name].append(measure())
    return results


def ratios(numerators, denominators) -> list[float]:
    """Compare figures of the same round."""
    return [above / below for above, below in zip(numerators, denominators)]


def share_imports() -> None:
    """Fork new processes from one that has done the imports, which is quick but skews memory."""
    global _start_method
    _start_method = "forkserver"
    multiprocessing.set_forkserver_preload(["yolo_data.loader"])


def process_context():
    return multiprocessing.get_context(_start_method)


def new_process() -> ProcessPoolExecutor:
    """Return one worker, where no earlier run has left its threads, memory or random state."""
    usual = multiprocessing.get_start_method()
    return ProcessPoolExecutor(1, process_context(), _start_workers_by, (usual,))


def _start_workers_by(method: str) -> None:
    """A spawned process would spawn a peer's workers too, which costs them time and memory."""
    multiprocessing.set_start_method(method, force=True)


def in_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()
