"""The threads that work through a Schedule."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import chain
from queue import Empty, SimpleQueue

from yolo_data.engine.builder import Delivery
from yolo_data.engine.schedule import Schedule
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError, closed_loader_error
from yolo_data.order.share import Position
from yolo_data.storage.retries import POLL_SECONDS
from yolo_data.support.parallel import join_within

_STOP_SECONDS = 5.0  # A thread stuck on a dead network drive must not keep the program alive.
_PAUSE_SECONDS = 10.0  # After so long between passes, starting afresh costs 1% of the time.


class Prefetcher:
    """Makes the batches from one position onwards: up to step `stop`, or through every epoch.

    The caller's side takes no lock and uses only SimpleQueue, which is reentrant. So Ctrl-C or
    the garbage collector may strike anywhere, and `stop` still cannot deadlock.
    """

    def __init__(
        self, stages: Stages, position: Position, thread_count: int, stop: int | None = None
    ) -> None:
        self.position = position  # Of the batch that `take` returns next.
        self._stages = stages
        self._schedule_lock = threading.Lock()
        self._results: SimpleQueue[Delivery | BaseException] = SimpleQueue()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._has_end = stop is not None
        # During a pause, this holds the time at which the threads give up. The caller pops it to
        # resume, and a thread pops it to stop. Only one of them can succeed, so it needs no lock.
        self._pause_deadline: deque[float] = deque()
        blocks = stages.planner.blocks(stages.share, position, stop)
        self._schedule: Schedule | None = Schedule(
            stages, blocks, thread_count, self._results.put, has_gaps=bool(position.earlier)
        )
        self._taken = 0
        self._is_stopped = self._is_joined = False
        self._process_id = os.getpid()
        self._threads = [
            threading.Thread(target=self._work, name=f"yolo_data-{number}", daemon=True)
            for number in range(thread_count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def take(self) -> Delivery:
        """Wait for the next batch, or raise what a thread raised."""
        if self._process_id != os.getpid():
            raise DataError("A pass over a Loader cannot go on after a fork. Start a new pass.")
        result = self._next_result()
        if self._is_stopped:  # Results are being discarded, so this one may be out of its turn.
            raise closed_loader_error()
        if isinstance(result, BaseException):
            raise result
        self._taken += 1
        self._wake_one()
        self.position = self.position.advanced(self._stages.share.steps)
        return result._replace(batch=self._stages.backend.hand_over(result.batch, result.event))

    def pause(self) -> None:
        """Wait for the next pass. Memory on a GPU is given back if that does not come soon."""
        if self._has_end:
            self.stop()
        seconds = _PAUSE_SECONDS if self._stages.pools_on_gpu else math.inf
        self._pause_deadline.append(time.monotonic() + seconds)
        self._wake_one()

    def resume(self) -> bool:
        """End a pause, and say whether the threads can still make batches."""
        is_same_process = self._process_id == os.getpid()  # A fork copies no thread.
        return self._end_pause() and is_same_process and not self._is_stopped

    def stop(self) -> None:
        """End the threads and free their memory. Any thread may call it, any number of times."""
        if self._is_joined or self._process_id != os.getpid():
            return
        self._is_stopped = True
        self._wake_ups.put(None)
        readers = []
        if schedule := self._schedule:
            schedule.reads.stop()
            readers = schedule.reads.threads
        if threading.current_thread() not in (*self._threads, *readers):
            self._is_joined = True
            join_within(_STOP_SECONDS, chain(self._threads, readers))
        self._schedule = None  # A thread that is still at work keeps the pool alive.
        self._discard_results()

    def _discard_results(self) -> None:
        """Free the batches that were made ahead, and wake a caller who waits for one."""
        with suppress(Empty):
            while True:
                self._results.get_nowait()
        self._results.put(closed_loader_error())

    def _next_result(self) -> Delivery | BaseException:
        """Wait for a result. A thread stuck in a read cannot say so, so this watches the time."""
        while True:
            with suppress(Empty):
                return self._results.get(timeout=POLL_SECONDS)
            schedule = self._schedule
            if schedule and (stuck := schedule.reads.retrier.check_overdue()):
                return stuck

    def _work(self) -> None:
        try:
            self._stages.backend.bind_thread()
            schedule = self._schedule
            while schedule and not self._is_stopped:
                self._work_or_wait(schedule)
        except BaseException as error:
            self._results.put(error)
        finally:
            if self._is_stopped:  # This thread's last task may have delivered after `stop`.
                self._discard_results()
            self._wake_ups.put(None)

    def _work_or_wait(self, schedule: Schedule) -> None:
        with self._schedule_lock:
            task = schedule.next_task(self._taken)
        if task is None:
            self._wait()
            return
        self._wake_one()  # There may be more, and that thread will wake the next in turn.
        result = task.work()
        with self._schedule_lock:
            task.finish(result)

    def _wait(self) -> None:
        seconds_left = min(self._pause_deadline.copy(), default=math.inf) - time.monotonic()
        if seconds_left > 0:
            with suppress(Empty):
                self._wake_ups.get(timeout=None if seconds_left == math.inf else seconds_left)
        elif self._end_pause():
            self.stop()

    def _end_pause(self) -> bool:
        try:
            self._pause_deadline.pop()
        except IndexError:
            return False
        return True

    def _wake_one(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)
