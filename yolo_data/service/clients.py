"""Which clients a server works for, within its limits."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass, replace

import torch

from yolo_data.batch.spec import DETECT
from yolo_data.errors import DataError
from yolo_data.order.share import EpochShare
from yolo_data.pixels.budget import memory_budget
from yolo_data.service.client_stream import ClientStream
from yolo_data.service.columns import Columns
from yolo_data.service.full_servers import FULL
from yolo_data.service.protocol import Description, SampleOptions, Ticket, UnavailableError
from yolo_data.service.served_data import ServedData
from yolo_data.support.arguments import positive_number, whole_number
from yolo_data.support.defaults import MAX_BATCH_SIZE, MAX_CLIENTS
from yolo_data.support.wording import counted

_GB = 1e9
_EXPIRY_SECONDS = 60.0  # A stream that is idle for this long is dropped.
_YIELD_SECONDS = 5.0  # And after this long, if another client needs its room.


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
    def __init__(self, served: ServedData, limits: ServerLimits) -> None:
        self._served, self._limits = served, limits
        budget = (limits.max_memory_gb or 0) * _GB or memory_budget(served.device)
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
        if (ticket.stop or ticket.step + 1) > share.steps:
            raise DataError(f"The range is outside an epoch of {counted(share.steps, 'step')}.")
        share.check(ticket.position)
        stream = self._by_client.get(ticket.client)
        if stream and stream.serves(ticket):
            return stream
        description = self.describe(ticket)
        if ticket.digest not in (description.digest, description.without_files.digest):
            raise UnavailableError("its data or recipe is not the one described")
        if description.spec_on(torch.device("cpu")).needs_form and not ticket.knows_form:
            raise DataError(
                "The server's config has dataset.fit, mean, std, value_range or bands, which this "
                "client would misread. Upgrade yolo_data on the client."
            )
        with self._admission:
            self.drop(ticket.client)
            stages = self._served.stages_for(ticket)
            spec = stages.builder.spec
            columns = Columns(spec if ticket.wants_task else replace(spec, task=DETECT))
            stream = ClientStream(ticket, stages, columns, self._served.threads)
            try:
                self._make_room(stream.byte_count)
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
        while not self._closed.wait(_EXPIRY_SECONDS / 10):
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

    def _make_room(self, byte_count: int) -> None:
        if self._closed.is_set():
            raise UnavailableError("it is shutting down")
        if byte_count > self.byte_limit:
            raise DataError(
                f"This client needs {byte_count / _GB:.3g} GB, and --max-memory-gb is "
                f"{self.byte_limit / _GB:.3g}. Raise that, or lower batch_size."
            )
        idle = self._idle_clients(_YIELD_SECONDS)
        while obstacle := self._obstacle(byte_count):
            if not idle:
                raise UnavailableError(f"{FULL}, with {counted(len(self), 'client')}{obstacle}")
            self.drop(idle.pop())

    def _obstacle(self, byte_count: int) -> str | None:
        if len(self) >= self._limits.max_clients:
            return " (--max-clients)"
        if self.byte_count + byte_count > self.byte_limit:
            return f" in {self.byte_limit / _GB:.3g} GB (--max-memory-gb)"
        return None

    def _idle_clients(self, seconds: float) -> list[str]:
        """List those that have been idle for `seconds`, with the longest idle last."""
        idle = {client: stream.idle_seconds for client, stream in self._by_client.copy().items()}
        return sorted((client for client in idle if idle[client] >= seconds), key=idle.__getitem__)
