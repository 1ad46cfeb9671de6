"""Which clients and calls a server takes on, within its limits."""

from __future__ import annotations

import math
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.order.share import EpochShare
from yolo_data.pixels.budget import memory_budget
from yolo_data.service.client_stream import ClientStream
from yolo_data.service.protocol import (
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
