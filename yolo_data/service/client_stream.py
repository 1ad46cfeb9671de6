"""The work that a server does ahead for one client.

A stream is only a cache. Any batch can be made from its ticket alone, so a stream may be dropped at
any moment, at the cost of decoding some images again.
"""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from typing import Callable, NamedTuple

import numpy as np
import torch

from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.schedule import rendering_lead
from yolo_data.engine.stages import Stages
from yolo_data.order.share import Position
from yolo_data.pixels.surveys import widespread_failures
from yolo_data.redaction import redacted
from yolo_data.service.protocol import BatchMetadata, Columns, Ticket, UnavailableError

_POLL_SECONDS = 0.2
_EXTRA_BATCHES = 6  # The one that is kept, one that is being sent, and the renderer's spares.


class HostBatch(NamedTuple):
    arrays: list[np.ndarray]  # A Batch's fields, on the host.
    metadata: BatchMetadata
    position: Position


class ClientStream:
    """Makes the batches of one client's tickets, and works ahead on their range."""

    def __init__(self, ticket: Ticket, stages: Stages, threads: int) -> None:
        """Plan the ticket's range. No thread starts, and no page is touched, before it is used."""
        self._ticket = ticket
        self.columns = Columns(stages.builder.spec)
        self._pool_memory = _ReusedMemory(stages.allocate_pool)
        self._stages = replace(stages, allocate_pool=self._pool_memory.allocate)
        self._thread_count = threads
        self._lock = threading.Lock()
        self._prefetcher = Prefetcher(self._stages, ticket.position, threads, ticket.stop)
        self._stop = ticket.stop
        self._is_started = self._is_finished = self._is_closed = False
        self._has_surveyed = False
        self._latest: HostBatch | None = None  # For a client whose call ran out of time on it.
        self._used_at = time.monotonic()

    @property
    def byte_count(self) -> int:
        """The most memory that the stream takes, for decoding, decoded images and batches."""
        batches = rendering_lead(self._stages, self._thread_count) + _EXTRA_BATCHES
        staging = self._stages.gpu_decoder.staging_bytes if self._stages.gpu_decoder else 0
        batch_bytes = self._stages.builder.spec.batch_bytes
        return staging + self._pool_memory.byte_count + batches * batch_bytes

    def serves(self, ticket: Ticket) -> bool:
        return ticket.options == self._ticket.options and ticket.digest == self._ticket.digest

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._lock.locked() else time.monotonic() - self._used_at

    def batch(self, ticket: Ticket, number: int, is_wanted: Callable[[], bool]) -> HostBatch:
        """Return the ticket's batch `number`, counted from 0, unless the client gives up first."""
        position = ticket.position.advanced(self._stages.share.steps, by=number)
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if not is_wanted():
                raise UnavailableError("the call was cancelled")
        try:
            latest = self._latest
            if not latest or latest.position != position:
                self._seek(position, ticket.stop)
                latest = self._latest = self._take(position)
            return latest
        finally:
            self._used_at = time.monotonic()
            self._lock.release()

    def prepare(self, ticket: Ticket) -> None:
        """Begin to decode a range whose batches do not fit in the client's buffer yet."""
        if self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                self._seek(ticket.position, ticket.stop)
            finally:
                self._used_at = time.monotonic()
                self._lock.release()

    def close(self) -> None:
        """Stop and free memory. No lock is taken, so this also wakes a call that is waiting."""
        self._is_closed = True
        self._prefetcher.stop()
        self._pool_memory.forget()
        self._latest = None
        self._stages.builder.renderer.free_memory()

    def _seek(self, position: Position, stop: int | None) -> None:
        if self._is_finished or (self._prefetcher.position, self._stop) != (position, stop):
            self._prefetcher.stop()
            if not self._is_finished:  # A thread that is stuck on a file may yet write to the pool.
                self._pool_memory.forget()
            self._prefetcher = Prefetcher(self._stages, position, self._thread_count, stop)
            self._stop = stop
            self._is_started = self._is_finished = False
        self._check_open()
        if not self._is_started:
            self._is_started = True
            self._prefetcher.start()

    def _check_open(self) -> None:
        if self._is_closed:
            self.close()  # Again, in case a new range began meanwhile.
            raise UnavailableError("it dropped the work that it had done ahead")

    def _take(self, position: Position) -> HostBatch:
        self._stages.backend.bind_thread()
        try:
            delivery = self._prefetcher.take()
        except Exception:
            self._check_open()
            raise
        self._is_finished = position.step + 1 == self._stop
        reasons = delivery.failures
        if reasons and not self._has_surveyed:  # The client cannot try other files itself.
            self._has_surveyed = True
            reasons = {**widespread_failures(self._stages.decoder), **reasons}
        failures = [
            [image, redacted(self._stages.index.path(image)), redacted(reason)]
            for image, reason in reasons.items()
        ]
        metadata = BatchMetadata(position.epoch, position.step, delivery.boxes_cut, failures)
        return HostBatch([*map(_on_host, delivery.batch)], metadata, position)


class _ReusedMemory:
    """Gives each range's pool the memory of the one before, whose pages are already mapped."""

    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        self._allocate = allocate
        self._memory: torch.Tensor | None = None
        self.byte_count = 0

    def allocate(self, byte_count: int) -> torch.Tensor:
        memory = self._memory
        if memory is None or len(memory) != byte_count:
            memory = self._allocate(byte_count)
        self._memory, self.byte_count = memory, byte_count
        return memory

    def forget(self) -> None:
        self._memory = None


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.numpy()
