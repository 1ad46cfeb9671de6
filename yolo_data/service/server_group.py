"""A client's servers, and what they must all agree on."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple, Sequence

from yolo_data.errors import DataError, warn
from yolo_data.service.access import Credentials
from yolo_data.service.connection import Connection
from yolo_data.service.full_servers import FULL, FullServerWarnings
from yolo_data.service.protocol import Description, SampleOptions, UnavailableError

RETRY_SECONDS = 0.25
_CALLS_PER_TIMEOUT = 3  # So that after a call that hangs, there is time to make the batch again.
_STRAGGLER_SECONDS = 2.0


@dataclass(frozen=True)
class Locator:
    """A server at a fixed address. One that can move overrides `locate`."""

    name: str

    def locate(self, credentials: Credentials, seconds: float) -> tuple[str, Credentials]:
        """Return where the server is now, and the credentials for it, given the client's own.

        Raises UnavailableError after `seconds`.
        """
        return self.name, credentials


class _Failure(NamedTuple):
    reason: str  # The latest.
    since: float


@dataclass(eq=False)
class ServerGroup:
    locators: Sequence[Locator]
    credentials: Credentials
    options: SampleOptions
    timeout: float
    _failures: dict[int, _Failure] = field(default_factory=dict)  # By server.
    _connected: set[int] = field(default_factory=set)
    _warned_of: set[int] = field(default_factory=set)
    _full_reasons: dict[int, str] = field(default_factory=dict)  # By server, until warned of.
    _full_warnings: FullServerWarnings = field(default_factory=FullServerWarnings)
    _first_answer: tuple[str, Description] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _process_id: int = field(default_factory=os.getpid)

    def __len__(self) -> int:
        return len(self.locators)

    @property
    def summary(self) -> str:
        return ", ".join(
            locator.name + (" (not up yet)" if server not in self._connected else "")
            for server, locator in enumerate(self.locators)
        )

    @property
    def is_in_its_process(self) -> bool:
        return self._process_id == os.getpid()

    def check_process(self) -> None:
        if not self.is_in_its_process:
            raise DataError("gRPC does not survive a fork. Start the process by 'spawn' instead.")

    def connect(self, server: int) -> Connection:
        """Return a new connection to a server that agrees with the first one that answered."""
        seconds = self.timeout / _CALLS_PER_TIMEOUT
        address, credentials = self.locators[server].locate(self.credentials, seconds)
        connection = Connection(address, credentials, seconds)
        try:
            self._check(connection.address, connection.describe(self.options))
        except BaseException:
            connection.close()
            raise
        return connection

    def agreed_description(self) -> Description:
        """Wait for any server to answer. Those that are not up yet are checked as they join."""
        outcomes: SimpleQueue[tuple[int, Exception | None]] = SimpleQueue()
        is_over = threading.Event()
        for server in range(len(self)):
            arguments = (server, outcomes, is_over)
            name = f"yolo_data-greet-{server}"
            threading.Thread(
                target=self._first_contact, args=arguments, name=name, daemon=True
            ).start()
        unheard, is_answered = set(range(len(self))), False
        deadline = time.monotonic() + self.timeout
        try:
            while unheard or not is_answered:
                server, error = outcomes.get(timeout=max(deadline - time.monotonic(), 0))
                unheard.discard(server)
                if error is None:
                    is_answered = True
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
                elif not isinstance(error, UnavailableError):
                    raise error
        except Empty:
            pass
        finally:
            is_over.set()
        if not self._first_answer:
            raise self.timed_out("No server answered")
        return self._first_answer[1]

    def record_failure(self, server: int, error: Exception) -> None:
        earlier = self._failures.get(server)
        since = earlier.since if earlier else time.monotonic()
        self._failures[server] = _Failure(str(error).rstrip("."), since)
        if str(error).startswith(FULL):
            self._full_reasons[server] = str(error)

    def clear_failure(self, server: int) -> None:
        self._failures.pop(server, None)

    def warn_of_full_servers(self) -> None:
        """A client that takes turns gets its batches in the end, so no failure lasts."""
        for server in self._full_reasons.copy():
            self._full_warnings.warn_once(
                self.locators[server].name, self._full_reasons.pop(server)
            )

    def warn_of_lasting_failures(self) -> None:
        """Name each server once, since a run that has lost one is only slower."""
        for server, (reason, since) in self._failures.copy().items():
            if server not in self._warned_of and time.monotonic() - since > self.timeout:
                self._warned_of.add(server)
                warn(
                    f"{self.locators[server].name} has sent no batch for {self.timeout:g} s "
                    f"({reason}). Its work goes to any other server."
                )

    def timed_out(self, problem: str) -> DataError:
        known = {server: failure.reason for server, failure in self._failures.copy().items()}
        reasons = "; ".join(
            f"{locator.name}: {known.get(server, 'no error so far')}"
            for server, locator in enumerate(self.locators)
        )
        return DataError(
            f"{problem} within {self.timeout:g} s ({reasons}). "
            "Check the servers and their addresses, or raise timeout."
        )

    def _first_contact(
        self, server: int, outcomes: SimpleQueue[tuple[int, Exception | None]], end: threading.Event
    ) -> None:
        while not end.is_set():
            try:
                self.connect(server).close()
            except Exception as error:
                self.record_failure(server, error)
                outcomes.put((server, error))
                end.wait(RETRY_SECONDS)
            else:
                self.clear_failure(server)
                self._connected.add(server)
                outcomes.put((server, None))
                return

    def _check(self, address: str, description: Description) -> None:
        with self._lock:
            first_address, first = self._first_answer = self._first_answer or (address, description)
        if differences := first.differences(description):
            who = f"{first_address} and {address} serve"
            if address == first_address:
                who = f"Before and after a restart, {address} serves"
            raise DataError(f"{who} different batches: {'; '.join(differences)}.")
