"""Fetching batches ahead of the caller, on one thread for each server."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from contextlib import closing
from typing import Any, Iterator

import numpy as np
import torch

from yolo_data.batch.conversion import write_floats
from yolo_data.devices.backends import backend_for
from yolo_data.devices.memory import SpareBuffers
from yolo_data.engine.builder import Delivery
from yolo_data.errors import closed_loader_error
from yolo_data.order.share import EpochShare, Position
from yolo_data.service.connection import RETRY_SECONDS, Connection, ServerGroup
from yolo_data.service.dispatch import Claim, Dispatch
from yolo_data.service.protocol import (
    BatchMetadata,
    Columns,
    Description,
    Ticket,
    UnavailableError,
    decoded,
)
from yolo_data.support.parallel import join_within
from yolo_data.support.wording import printable

_STOP_SECONDS = 2.0  # A call to a server that hangs is left to reach its deadline.
_RECHECK_SECONDS = 1.0  # Time alone can end a server's back-off.
_MALLOC_HINT_BYTES = 30_000_000  # glibc takes the hint from blocks of up to 32 MiB.


class Fetcher:
    """Fetches from one position onwards, through every epoch.

    It asks only for batches that fit in its buffer, and reads them at once. So a slow caller holds
    no call open, and a call that misses its deadline is the server's fault.
    """

    def __init__(
        self,
        servers: ServerGroup,
        receiver: Receiver,
        share: EpochShare,
        block_size: int,
        buffer_bytes: int,
        position: Position,
    ) -> None:
        servers.check_process()
        self._servers, self._receiver, self._steps = servers, receiver, share.steps
        self._start = position
        self._wanted = position.batch_number(share.steps)  # The batch that `take` returns next.
        most_held = buffer_bytes // receiver.spec.batch_bytes
        self._dispatch = Dispatch(share, block_size, self._wanted, len(servers), most_held)
        self._arrivals: dict[int, Delivery] = {}
        self._spares = receiver.new_spares(self._dispatch.window)
        self._connections: dict[int, Connection] = {}
        self._error: BaseException | None = None
        self._stopped = threading.Event()
        self._changed = threading.Condition()  # Reentrant, since a finalizer may call `stop`.
        self._threads = [
            threading.Thread(
                target=self._work, args=(server,), name=f"yolo_data-fetch-{server}", daemon=True
            )
            for server in range(len(servers))
        ]

    @property
    def position(self) -> Position:
        """The epoch and step of the batch that `take` returns next."""
        return self._position_of(self._wanted)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def take(self) -> Delivery:
        """Wait for the next batch, or raise why it will not come."""
        self._servers.check_process()
        with self._changed:
            has_news = self._changed.wait_for(
                lambda: self._error or self._wanted in self._arrivals, self._servers.timeout
            )
            if self._error:
                raise self._error
            if not has_news:
                epoch, step, _ = self.position
                raise self._servers.timeout_error(f"No server sent step {step} of epoch {epoch}")
            delivery = self._arrivals.pop(self._wanted)
            self._wanted += 1
            self._changed.notify_all()
        self._servers.warn_of_full_servers()
        self._servers.warn_of_lasting_failures()
        batch = self._receiver.backend.hand_over(delivery.batch, delivery.event)
        return delivery._replace(batch=batch)

    def pause(self) -> None:
        pass  # A fetcher holds only a few batches, so there is no memory to give back.

    def resume(self) -> bool:
        return not self._stopped.is_set() and self._servers.is_in_its_process

    def stop(self) -> None:
        """End the threads and free their memory. Any thread may call it, any number of times."""
        if not self._servers.is_in_its_process:
            return
        self._stopped.set()
        self._fail(closed_loader_error())
        for connection in self._connections.copy().values():
            connection.interrupt()
        if threading.current_thread() not in self._threads:
            join_within(_STOP_SECONDS, self._threads)
        self._spares.free_memory()
        self._arrivals.clear()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _work(self, server: int) -> None:
        client = secrets.token_hex(8)
        try:
            self._receiver.backend.bind_thread()
            while not self._stopped.is_set():
                self._use_until_it_fails(server, client)
                self._stopped.wait(RETRY_SECONDS)
        except BaseException as error:
            self._fail(error)

    def _use_until_it_fails(self, server: int, client: str) -> None:
        called_at = time.monotonic()
        try:
            with closing(self._servers.connect(server)) as connection:
                self._connections[server] = connection
                try:
                    while not self._stopped.is_set():
                        claim = self._next_claim(server)
                        called_at = time.monotonic()
                        if claim:
                            self._fetch(server, connection, client, claim)
                        elif not self._stopped.is_set():
                            connection.act("health")
                finally:
                    if self._stopped.is_set():
                        connection.release(client)
        except UnavailableError as error:
            with self._changed:
                if not self._stopped.is_set():
                    self._servers.record_failure(server, error)
                self._dispatch.failed(server, time.monotonic() - called_at, time.monotonic())
                self._changed.notify_all()

    def _next_claim(self, server: int) -> Claim | None:
        """Wait for work. Return None if another server loses its work meanwhile.

        This server must then pass a health check. Servers often hang together, and if each in turn
        took the lost work and hung on it, the caller's time would run out.
        """
        with self._changed:
            losses = self._dispatch.losses
            while not self._stopped.is_set() and self._dispatch.losses == losses:
                if claim := self._dispatch.claim(server, self._wanted, time.monotonic()):
                    return claim
                self._changed.wait(_RECHECK_SECONDS)
        return None

    def _position_of(self, number: int) -> Position:
        return self._start.advanced(self._steps, number - self._start.batch_number(self._steps))

    def _ticket(self, client: str, digest: str, claim: Claim) -> Ticket:
        epoch, step, earlier = self._position_of(claim.first)
        return Ticket(
            **vars(self._servers.options),
            client=client,
            digest=digest,
            epoch=epoch,
            step=step,
            stop=None if claim.stop is None else step + claim.stop - claim.first,
            count=claim.size,
            earlier=earlier,
        )

    def _fetch(self, server: int, connection: Connection, client: str, claim: Claim) -> None:
        with connection.reply_to(self._ticket(client, connection.digest, claim)) as chunks:
            for number in range(claim.first, claim.first + claim.size):
                if self._stopped.is_set():
                    return
                delivery = self._receiver.receive(chunks, self._position_of(number), self._spares)
                with self._changed:
                    self._arrivals[number] = delivery
                    self._dispatch.arrived(server)
                    self._servers.clear_failure(server)
                    self._changed.notify_all()
            next(chunks, None)  # The end of the call, which may yet be an error.


class Receiver:
    """Turns a server's reply into a Batch that the caller owns, on the caller's device."""

    def __init__(self, description: Description, device: torch.device) -> None:
        self.backend = backend_for(device)
        self.failed_paths: dict[int, str] = {}  # By image id, for messages.
        self.spec = description.spec_on(device)
        self._columns = Columns(self.spec)
        self._sent = self._columns.fields["images"]  # Before any floats are made of them.
        # glibc returns freed memory to the system until it has seen a larger block freed. Each of
        # gRPC's messages would then land on new pages, which costs more than all our copying.
        np.empty(_MALLOC_HINT_BYTES, np.uint8)

    def new_spares(self, most_kept: int) -> SpareBuffers:
        return SpareBuffers(self._sent.shape, self._sent.numpy_dtype, most_kept)

    def receive(self, chunks: Iterator[Any], position: Position, spares: SpareBuffers) -> Delivery:
        """Read the batch at a position. The calling thread must be bound to the backend."""
        first = next(chunks, None)
        if first is None or first.app_metadata is None:
            raise UnavailableError("it ended a reply early")
        metadata = decoded(BatchMetadata, first.app_metadata.to_pybytes(), "server")
        if metadata.position != position._replace(earlier=()):
            raise UnavailableError("it sent another batch than the one asked for")
        levels = self._new_levels(spares)
        arrays = {
            name: np.empty(field.shape, field.numpy_dtype)
            for name, field in self._columns.fields.items()
            if name != "images"
        }
        with self.backend.writing(levels) as pixels:
            messages = (chunk.data for chunk in itertools.chain([first], chunks))
            self._columns.fill({"images": pixels, **arrays}, messages)
        tensors = {name: self.backend.upload(array) for name, array in arrays.items()}
        batch = self.spec.batch(images=self._images(levels), **tensors)
        self.failed_paths.update((image, printable(path)) for image, path, _ in metadata.failures)
        failures = {image: printable(reason) for image, _, reason in metadata.failures}
        shown = set(arrays["indices"].tolist()) - failures.keys()
        return Delivery(batch, metadata.boxes_cut, failures, self.backend.record_event(), shown)

    def _new_levels(self, spares: SpareBuffers) -> torch.Tensor:
        if self.backend.device.type == "cuda":
            sent = self._sent
            memory = self.backend.allocate(sent.shape[0] * sent.sample_bytes)
            return memory.view(sent.dtype).view(sent.shape)
        return spares.tensor()

    def _images(self, levels: torch.Tensor) -> torch.Tensor:
        if self.spec.image_dtype == torch.uint8:
            return levels
        images = torch.empty_like(levels, dtype=self.spec.image_dtype)
        write_floats(levels, images, self.spec.form)
        return images
