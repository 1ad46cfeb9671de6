"""A client's servers: the calls to each, and what they must all agree on."""

from __future__ import annotations

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Iterator, NamedTuple, Sequence

from yolo_data.errors import DataError, warn
from yolo_data.service.access import (
    TOKEN_VARIABLE,
    Credentials,
    Endpoint,
    has_tls,
    host_and_port,
    listening_host,
    local_token,
)
from yolo_data.service.protocol import (
    Description,
    FullError,
    FullServerWarnings,
    Release,
    SampleOptions,
    Ticket,
    UnavailableError,
    decoded,
    encoded,
)
from yolo_data.support.imports import import_extra
from yolo_data.support.wording import printable

RETRY_SECONDS = 0.25
_CALLS_PER_TIMEOUT = 3  # So that after a call that hangs, there is time to make the batch again.
_STRAGGLER_SECONDS = 2.0  # How long to wait for the other servers once one has answered.
_GRPC_OPTIONS = [("grpc.enable_http_proxy", 0)]  # A proxy set for downloads is not for batches.
_GRPC_WORDING = re.compile(r"^.*?with message: |\. gRPC client debug.*")  # Left out of messages.
_RELEASE_SECONDS = 1.0


@dataclass(frozen=True)
class Locator:
    """A server at a fixed address. One that can move overrides `locate`."""

    name: str

    def locate(self, credentials: Credentials, seconds: float) -> tuple[str, Credentials]:
        """Return where the server is now, and the credentials for it, given the client's.

        Raises UnavailableError after `seconds`.
        """
        return self.name, credentials


class _Failure(NamedTuple):
    reason: str  # The latest.
    since: float


@dataclass(eq=False)
class ServerGroup:
    """Connects to a client's servers, which are known by number, and keeps their failures."""

    locators: Sequence[Locator]
    credentials: Credentials
    options: SampleOptions
    timeout: float
    _failures: dict[int, _Failure] = field(default_factory=dict)  # By server.
    _connected: set[int] = field(default_factory=set)
    _warned_of: set[int] = field(default_factory=set)
    _full_errors: dict[int, FullError] = field(default_factory=dict)  # By server, until warned of.
    _full_warnings: FullServerWarnings = field(default_factory=FullServerWarnings)
    _first_answer: tuple[str, Description] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _process_id: int = field(default_factory=os.getpid)

    def __len__(self) -> int:
        return len(self.locators)

    @property
    def summary(self) -> str:
        return ", ".join(
            locator.name if server in self._connected else f"{locator.name} (not up yet)"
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
            self._check_agreement(connection.address, connection.describe(self.options))
        except BaseException:
            connection.close()
            raise
        return connection

    def agreed_description(self) -> Description:
        """Wait for any server to answer. Those that are not up yet are checked as they join."""
        outcomes: SimpleQueue[tuple[int, Exception | None]] = SimpleQueue()
        is_over = threading.Event()

        def greet(server: int) -> None:
            while not is_over.is_set():
                try:
                    self.connect(server).close()
                except Exception as error:
                    self.record_failure(server, error)
                    outcomes.put((server, error))
                    is_over.wait(RETRY_SECONDS)
                else:
                    self.clear_failure(server)
                    self._connected.add(server)
                    outcomes.put((server, None))
                    return

        for server in range(len(self)):
            threading.Thread(
                target=greet, args=(server,), name=f"yolo_data-greet-{server}", daemon=True
            ).start()
        unheard = set(range(len(self)))
        is_answered = False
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
            raise self.timeout_error("No server answered")
        return self._first_answer[1]

    def record_failure(self, server: int, error: Exception) -> None:
        earlier = self._failures.get(server)
        since = earlier.since if earlier else time.monotonic()
        self._failures[server] = _Failure(str(error).rstrip("."), since)
        if isinstance(error, FullError):
            self._full_errors[server] = error

    def clear_failure(self, server: int) -> None:
        self._failures.pop(server, None)

    def warn_of_full_servers(self) -> None:
        """A full server lets its clients take turns, so it never counts as a lasting failure."""
        for server in self._full_errors.copy():
            self._full_warnings.warn_once(self.locators[server].name, self._full_errors.pop(server))

    def warn_of_lasting_failures(self) -> None:
        """Name each server once, since a run that has lost one is only slower."""
        for server, (reason, since) in self._failures.copy().items():
            if server not in self._warned_of and time.monotonic() - since > self.timeout:
                self._warned_of.add(server)
                warn(
                    f"{self.locators[server].name} has sent no batch for {self.timeout:g} s "
                    f"({reason}). Its work goes to any other server."
                )

    def timeout_error(self, problem: str) -> DataError:
        known = {server: failure.reason for server, failure in self._failures.copy().items()}
        reasons = "; ".join(
            f"{locator.name}: {known.get(server, 'no error so far')}"
            for server, locator in enumerate(self.locators)
        )
        return DataError(
            f"{problem} within {self.timeout:g} s ({reasons}). "
            "Check the servers and their addresses, or raise timeout."
        )

    def _check_agreement(self, address: str, description: Description) -> None:
        with self._lock:
            if self._first_answer is None:
                self._first_answer = (address, description)
        first_address, first = self._first_answer
        if differences := first.differences(description):
            who = f"{first_address} and {address} serve"
            if address == first_address:
                who = f"Before and after a restart, {address} serves"
            raise DataError(f"{who} different batches: {'; '.join(differences)}.")


class Connection:
    """The calls to one server. Each has a deadline, so none can hang.

    They raise UnavailableError if another try may work, and DataError if none will.
    """

    def __init__(self, address: str, credentials: Credentials, seconds: float) -> None:
        credentials.check(address)
        self._arrow = import_extra("pyarrow", "service")
        self._flight = import_extra("pyarrow.flight", "service")
        self.address, self._seconds = address, seconds
        host, port = self._host_and_port = host_and_port(address)
        self._local_token = local_token(host, port)
        self._tokens = [token for token in (credentials.token, self._local_token) if token]
        if self._local_token and not has_tls(address):  # Only that very socket may see it.
            address = Endpoint(listening_host(host)).address(port)
        self.digest = ""  # Of what the server has described.
        self._reader: Any = None
        with self._calling():
            self._client = self._flight.FlightClient(
                address, tls_root_certs=credentials.tls_roots, generic_options=_GRPC_OPTIONS
            )

    def describe(self, options: SampleOptions) -> Description:
        reply = self.act("describe", encoded(options))
        try:
            description: Description = decoded(Description, reply, "server")
        except DataError as error:
            raise DataError(f"Cannot use {self.address}. {error}") from None
        self.digest = description.digest
        return description

    def act(self, kind: str, body: bytes = b"", seconds: float | None = None) -> bytes:
        """Call one of the server's Flight actions, and return its answer."""
        with self._calling():
            results = self._client.do_action((kind, body), self._options(seconds or self._seconds))
            return b"".join(result.body.to_pybytes() for result in results)

    @contextmanager
    def reply_to(self, ticket: Ticket) -> Iterator[Iterator[Any]]:
        """Give the reply's chunks, each with `data` and `app_metadata`."""
        request = self._flight.Ticket(encoded(ticket))
        with self._calling():
            self._reader = self._client.do_get(request, self._options(self._seconds))
            try:
                yield iter(self._reader)
            finally:
                self.interrupt()  # Or dropping the reader would wait for the end of the reply.
                self._reader = None

    def interrupt(self) -> None:
        """End the reply that is being read. Any thread may call it."""
        reader = self._reader
        if reader is not None:
            reader.cancel()

    def release(self, client: str) -> None:
        with suppress(UnavailableError, DataError):  # Then the server lets it expire.
            self.act("release", encoded(Release(client)), _RELEASE_SECONDS)

    def close(self) -> None:
        self._client.close()

    def _options(self, seconds: float) -> Any:
        headers = [(b"authorization", token.header.encode()) for token in self._tokens]
        return self._flight.FlightCallOptions(timeout=seconds, headers=headers)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except self._flight.FlightUnauthenticatedError:
            if local_token(*self._host_and_port) != self._local_token:
                raise UnavailableError("it has restarted, with a new token") from None
            problem = "refused the token" if self._tokens else "needs a token"
            raise DataError(
                f"{self.address} {problem}. Set {TOKEN_VARIABLE} or token_file to the server's. "
                "A server that made its own token names the file as it starts."
            ) from None
        except self._flight.FlightTimedOutError:
            raise UnavailableError(f"it did not answer within {self._seconds:.3g} s") from None
        except (self._arrow.ArrowException, OSError) as error:
            details = printable(getattr(error, "extra_info", b"").decode(errors="replace"))
            if not details:  # The error is gRPC's, and not our server's.
                raise UnavailableError(printable(_GRPC_WORDING.sub("", str(error)))) from None
            if isinstance(error, self._flight.FlightServerError):
                raise DataError(f"{self.address} refused. {details}") from None
            code, _, reason = details.partition(":")
            if code in FullError.CODES:
                raise FullError(code, reason) from None
            raise UnavailableError(reason or details) from None
