"""The work that a server does ahead for one client.

A stream is only a cache. Any batch can be made from its ticket alone, so a stream may be dropped at
any moment, at the cost of decoding some images again.
"""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from yolo_data.devices.lanes import Lane
from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.schedule import drawing_lead
from yolo_data.engine.stages import Stages
from yolo_data.service.columns import Columns
from yolo_data.service.protocol import BatchMetadata, Ticket, UnavailableError

_POLL_SECONDS = 0.2
_BATCHES_IN_HAND = 6  # The one that is kept, one that is being sent, and the renderer's spares.


class HostBatch(NamedTuple):
    arrays: list[np.ndarray]  # A Batch's fields, on the host.
    metadata: BatchMetadata


class ClientStream:
    def __init__(self, ticket: Ticket, stages: Stages, columns: Columns, threads: int) -> None:
        """Plan the ticket's range. No thread starts, and no page is touched, before it is used."""
        self.options, self.digest, self.columns = ticket.options, ticket.digest, columns
        self._lane = _PoolKeeper(stages.pool_lane)
        self._stages, self._thread_count = replace(stages, pool_lane=self._lane), threads
        self._lock = threading.Lock()
        self._prefetcher = Prefetcher(self._stages, ticket.epoch, ticket.step, threads, ticket.stop)
        self._stop = ticket.stop
        self._is_started = self._is_finished = self._is_closed = False
        self._latest: HostBatch | None = None  # For a client whose call ran out of time on it.
        self._used_at = time.monotonic()

    @property
    def byte_count(self) -> int:
        """The most memory that it takes: for decoding, for decoded images, and for batches."""
        batches = drawing_lead(self._stages, self._thread_count) + _BATCHES_IN_HAND
        staging = self._stages.gpu_decoder.staging_bytes if self._stages.gpu_decoder else 0
        return staging + self._lane.byte_count + batches * self.columns.batch_bytes

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._lock.locked() else time.monotonic() - self._used_at

    def batch(self, ticket: Ticket, number: int, is_wanted: Callable[[], bool]) -> HostBatch:
        """Return the ticket's batch `number`, counted from 0, unless the client gives up first."""
        laps, step = divmod(ticket.step + number, self._stages.share.steps)
        epoch = ticket.epoch + laps
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if not is_wanted():
                raise UnavailableError("the call was cancelled")
        try:
            latest = self._latest
            if not latest or (latest.metadata.epoch, latest.metadata.step) != (epoch, step):
                self._seek(epoch, step, ticket.stop)
                self._latest = latest = self._taken(epoch, step)
            return latest
        finally:
            self._used_at = time.monotonic()
            self._lock.release()

    def prepare(self, ticket: Ticket) -> None:
        """Begin to decode a range whose batches the client has no room for yet."""
        if self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                self._seek(ticket.epoch, ticket.step, ticket.stop)
            finally:
                self._used_at = time.monotonic()
                self._lock.release()

    def close(self) -> None:
        """It takes no lock, so that it also wakes a call that waits for a batch."""
        self._is_closed = True
        self._prefetcher.stop()
        self._lane.forget()
        self._latest = None
        self._stages.renderer.free_memory()

    def _seek(self, epoch: int, step: int, stop: int | None) -> None:
        if self._is_finished or (self._prefetcher.position, self._stop) != ((epoch, step), stop):
            self._prefetcher.stop()
            if not self._is_finished:  # A thread that is stuck on a file may yet write to the pool.
                self._lane.forget()
            self._prefetcher = Prefetcher(self._stages, epoch, step, self._thread_count, stop)
            self._stop, self._is_started, self._is_finished = stop, False, False
        self._check_open()
        if not self._is_started:
            self._is_started = True
            self._prefetcher.start()

    def _check_open(self) -> None:
        if self._is_closed:
            self.close()  # Again, in case a new range began meanwhile.
            raise UnavailableError("it dropped the work that it had done ahead")

    def _taken(self, epoch: int, step: int) -> HostBatch:
        self._stages.lane.adopt_thread()
        try:
            delivery = self._prefetcher.take()
        except Exception:
            self._check_open()
            raise
        self._is_finished = step + 1 == self._stop
        path = self._stages.index.path
        failures = [[image, path(image), reason] for image, reason in delivery.failures.items()]
        metadata = BatchMetadata(epoch, step, delivery.boxes_cut, failures)
        return HostBatch([*map(_on_host, delivery.batch)], metadata)


class _PoolKeeper:
    """A Lane that gives each range the pool of the one before, whose pages are already mapped."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._pool: torch.Tensor | None = None
        self.byte_count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lane, name)

    def allocate(self, byte_count: int) -> torch.Tensor:
        pool = self._pool
        if pool is None or len(pool) != byte_count:
            pool = self._lane.allocate(byte_count)
        self._pool, self.byte_count = pool, byte_count
        return pool

    def forget(self) -> None:
        self._pool = None


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.numpy()
