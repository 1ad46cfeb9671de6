"""A server's clients: which it takes on within its limits, and the work done ahead for each."""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch

from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.schedule import rendering_lead
from yolo_data.engine.stages import Stages
from yolo_data.errors import DataError
from yolo_data.order.share import EpochShare, Position
from yolo_data.pixels.budget import memory_budget
from yolo_data.pixels.surveys import widespread_failures
from yolo_data.redaction import redacted
from yolo_data.service.protocol import (
    BatchMetadata,
    Columns,
    Description,
    FullError,
    SampleOptions,
    Ticket,
    UnavailableError,
)
from yolo_data.service.served_data import ServedData
from yolo_data.support.arguments import positive_number, whole_number
from yolo_data.support.defaults import MAX_BATCH_SIZE, MAX_CLIENTS
from yolo_data.support.wording import counted

_GB = 1e9
_EXPIRY_SECONDS = 60.0  # A stream that is idle for this long is dropped.
_YIELD_SECONDS = 5.0  # And after this long, if another client needs its memory.
_SWEEP_SECONDS = 1.0
_CALLS_PER_CLIENT = 4  # Beyond the one in use, a client may have left some that are yet to end.
_UNREAD_SECONDS = 20.0  # A call then stops counting. A working client reads messages at once.
_POLL_SECONDS = 0.2
_EXTRA_BATCHES = 6  # The one that is kept, one that is being sent, and the renderer's spares.


@dataclass(frozen=True)
class ServerLimits:
    num_workers: int | None = None  # Threads for each client. None is the Loader's default.
    max_batch_size: int = MAX_BATCH_SIZE
    max_clients: int = MAX_CLIENTS
    max_memory_gb: float | None = None  # For all streams. None is a share of what is free.

    def __post_init__(self) -> None:
        whole_number("num_workers", self.num_workers or 0, 0)
        whole_number("max_batch_size", self.max_batch_size, 1)
        whole_number("max_clients", self.max_clients, 1)
        if self.max_memory_gb is not None:
            positive_number("max_memory_gb", self.max_memory_gb)


class Clients:
    """Keeps a ClientStream for each client, and drops those that are idle."""

    def __init__(self, served: ServedData, limits: ServerLimits) -> None:
        self._served, self._limits = served, limits
        if limits.max_memory_gb is None:
            budget: float = memory_budget(served.device)
        else:
            budget = limits.max_memory_gb * _GB
        self.byte_limit = int(min(budget, sys.maxsize))
        self._by_client: dict[str, ClientStream] = {}
        self._admission = threading.Lock()  # Clients that have a stream never wait for it.
        self._closed = threading.Event()

    def __len__(self) -> int:
        return len(self._by_client)

    @property
    def byte_count(self) -> int:
        return sum(stream.byte_count for stream in self._by_client.copy().values())

    def describe(self, options: SampleOptions) -> Description:
        self._checked_share(options)
        return self._served.describe(options)

    def stream_for(self, ticket: Ticket) -> ClientStream:
        share = self._checked_share(ticket)
        stop = ticket.step + 1 if ticket.stop is None else ticket.stop
        if stop > share.steps:
            raise DataError(f"The range is outside an epoch of {counted(share.steps, 'step')}.")
        share.check(ticket.position)
        stream = self._by_client.get(ticket.client)
        if stream and stream.serves(ticket):
            return stream
        if ticket.digest != self.describe(ticket).digest:
            raise UnavailableError("its data or recipe is not the one described")
        with self._admission:
            self.drop(ticket.client)
            stream = ClientStream(ticket, self._served.stages_for(ticket), self._served.threads)
            try:
                self._admit(stream.byte_count)
            except BaseException:
                stream.close()
                raise
            self._by_client[ticket.client] = stream
        return stream

    def drop(self, client: str) -> None:
        stream = self._by_client.pop(client, None)
        if stream is not None:
            stream.close()

    def expire_until_closed(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            for client in self._idle_clients(_EXPIRY_SECONDS):
                self.drop(client)

    def close(self) -> None:
        self._closed.set()
        with self._admission:
            for client in self._by_client.copy():
                self.drop(client)

    def _checked_share(self, options: SampleOptions) -> EpochShare:
        share, most = self._served.share(options), self._limits.max_batch_size
        if share.batch_size > most:
            raise DataError(f"batch_size is {share.batch_size}, and --max-batch-size is {most}.")
        return share

    def _admit(self, byte_count: int) -> None:
        """Drop idle streams until a new one of this size fits, or raise why it cannot."""
        if self._closed.is_set():
            raise UnavailableError("it is shutting down")
        if byte_count > self.byte_limit:
            raise DataError(
                f"This client needs {byte_count / _GB:.3g} GB, and --max-memory-gb is "
                f"{self.byte_limit / _GB:.3g}. Raise that, or lower batch_size."
            )
        idle = self._idle_clients(_YIELD_SECONDS)
        while error := self._full_error(byte_count):
            if not idle:
                raise error
            self.drop(idle.pop())

    def _full_error(self, byte_count: int) -> FullError | None:
        reason = f"it is full, with {counted(len(self), 'client')}"
        if len(self) >= self._limits.max_clients:
            return FullError(FullError.CLIENTS, f"{reason} (--max-clients)")
        if self.byte_count + byte_count > self.byte_limit:
            limit = f"{self.byte_limit / _GB:.3g} GB (--max-memory-gb)"
            return FullError(FullError.MEMORY, f"{reason} in {limit}")
        return None

    def _idle_clients(self, seconds: float) -> list[str]:
        """List the clients that have been idle for `seconds`, with the longest idle last."""
        idle = {client: stream.idle_seconds for client, stream in self._by_client.copy().items()}
        return sorted((client for client in idle if idle[client] >= seconds), key=idle.__getitem__)


class HostBatch(NamedTuple):
    arrays: list[np.ndarray]  # A Batch's fields, on the host.
    metadata: BatchMetadata
    position: Position


class ClientStream:
    """Makes the batches of one client's tickets, and works ahead on their range.

    A stream is only a cache. Any batch can be made from its ticket alone, so a stream may be
    dropped at any moment, at the cost of decoding some images again.
    """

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

    def batch(self, ticket: Ticket, number: int, is_cancelled: Callable[[], bool]) -> HostBatch:
        """Return the ticket's batch `number`, counted from 0, unless the client gives up first."""
        position = ticket.position.advanced(self._stages.share.steps, by=number)
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if is_cancelled():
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


@dataclass(eq=False)
class _Call:
    client: str
    unread_since: float = math.inf  # Time runs only while a message waits for the client.


class Calls:
    """Counts the calls in progress.

    Flight cannot end a call whose client has stopped reading, so such a call stops counting.
    """

    def __init__(self, max_clients: int) -> None:
        self._most_calls = _CALLS_PER_CLIENT * max_clients
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()  # Each lives as long as its reply.
        self._lock = threading.Lock()

    def check_limits(self, client: str) -> None:
        cutoff = time.monotonic() - _UNREAD_SECONDS
        with self._lock:
            callers = [call.client for call in self._calls if call.unread_since > cutoff]
        if callers.count(client) >= _CALLS_PER_CLIENT:
            raise UnavailableError(f"this client has {_CALLS_PER_CLIENT} calls in progress")
        if len(callers) >= self._most_calls:
            raise FullError(
                FullError.CALLS,
                f"it is full, with {self._most_calls} calls in progress "
                f"({_CALLS_PER_CLIENT} times --max-clients)",
            )

    def counted(self, client: str, messages: Iterator[Any]) -> Iterator[Any]:
        """Return the same messages. They count as a call until they end, are dropped or expire."""
        call = _Call(client)
        with self._lock:
            self._calls.add(call)
        return _timed(call, messages)


def _timed(call: _Call, messages: Iterator[Any]) -> Iterator[Any]:
    for message in messages:
        call.unread_since = time.monotonic()
        yield message
        call.unread_since = math.inf
