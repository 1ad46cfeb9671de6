"""The Arrow Flight server. This is the only module that cannot be imported without pyarrow."""

from __future__ import annotations

import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import psutil

from yolo_data import __version__
from yolo_data.errors import DataError, warn
from yolo_data.redaction import redacted
from yolo_data.service.access import Endpoint, Token, leave_token, listening_host
from yolo_data.service.clients import Calls, Clients, ClientStream, ServerLimits
from yolo_data.service.protocol import (
    FullError,
    FullServerWarnings,
    Release,
    SampleOptions,
    Ticket,
    UnavailableError,
    decoded_request,
    encoded,
)
from yolo_data.service.served_data import ServedData
from yolo_data.support.imports import import_extra
from yolo_data.support.log import inform

arrow = import_extra("pyarrow", "service")
flight = import_extra("pyarrow.flight", "service")

_ACTIONS = {
    "health": "Whether the server is up, its modes, and a digest of their files",
    "statistics": "What it has sent, its clients and its memory",
    "describe": "The data and recipe that a client would get",
    "release": "Free the work done ahead for a client",
}
_REASON_BYTES = 1000  # An error travels in a header, and gRPC drops large ones.
_SHUTDOWN_SECONDS = 5.0
_MOST_TOKENS = 2  # A client shows the one that it was given, and the one that it found.


class Server(flight.FlightServerBase):  # type: ignore[name-defined]
    """A server listens from the moment it is made, with a thread for each call."""

    def __init__(self, served: ServedData, endpoint: Endpoint, limits: ServerLimits) -> None:
        self._served, self._clients = served, Clients(served, limits)
        self._calls = Calls(limits.max_clients)
        self._full_warnings = FullServerWarnings()
        self._counts = Counter(batches=0, samples=0, bytes=0, refusals=0)
        self._counts_lock = threading.Lock()
        self._started_at = time.monotonic()
        tls = endpoint.certificate
        self.token = endpoint.token or Token.new()
        self._token_check = _TokenCheck(self.token)
        self._token_file: Path | None = None
        try:
            super().__init__(
                replace(endpoint, host=listening_host(endpoint.host)).address(endpoint.port),
                tls_certificates=[(tls.chain, tls.key)] if tls else None,
                middleware={"token": self._token_check},
            )
        except arrow.ArrowException:
            raise DataError(
                f"Cannot listen on {endpoint.address(endpoint.port)}. Either the port is in use or "
                "reserved, or the host is not this machine."
            ) from None
        self.address = endpoint.address(self.port)
        if not endpoint.token:
            try:
                self._token_file = leave_token(self.token, endpoint.host, self.port)
            except DataError:
                self.shutdown()
                raise
            inform(f"Your clients on this machine find the token in {self._token_file}.")
        self._token_check.is_open = True
        threading.Thread(
            target=self._clients.expire_until_closed, name="yolo_data-expiry", daemon=True
        ).start()

    def close(self) -> bool:
        """Stop. Return False if a call is left, whose client neither reads it nor ends it."""
        self._token_check.is_open = False
        if self._token_file:  # Now, since another server may take the port as soon as it is free.
            with suppress(OSError):
                self._token_file.unlink()
            self._token_file = None
        closer = threading.Thread(target=self.shutdown, name="yolo_data-shutdown", daemon=True)
        closer.start()
        self._clients.close()
        closer.join(_SHUTDOWN_SECONDS)
        self._served.free_memory()
        return not closer.is_alive()

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return list(_ACTIONS.items())

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        with self._answering():
            return [encoded(self._answer(action.type, action.body))]

    def do_get(self, context: Any, request: Any) -> Any:
        with self._answering():
            ticket = decoded_request(Ticket, request.ticket)
            self._calls.check_limits(ticket.client)
            stream = self._clients.stream_for(ticket)
            messages = self._calls.counted(ticket.client, self._messages(context, ticket, stream))
            return flight.GeneratorStream(stream.columns.schema, messages)

    def _answer(self, kind: str, body: Any) -> Any:
        if kind == "health":
            modes, files = self._served.modes, self._served.file_digests
            return {"ok": True, "release": __version__, "modes": modes, "files": files}
        if kind == "statistics":
            return self._statistics()
        if kind == "describe":
            return self._clients.describe(decoded_request(SampleOptions, body))
        if kind == "release":
            self._clients.drop(decoded_request(Release, body).client)
            return {}
        raise DataError(f"The actions are {', '.join(_ACTIONS)}.")

    def _messages(self, context: Any, ticket: Ticket, stream: ClientStream) -> Iterator[Any]:
        with self._answering(ticket.client):
            if not ticket.count:
                stream.prepare(ticket)
            for number in range(ticket.count):
                arrays, metadata, _ = stream.batch(ticket, number, context.is_cancelled)
                messages = stream.columns.messages(arrays)
                yield next(messages), encoded(metadata)
                yield from messages
                self._count(batches=1, samples=len(arrays[0]), bytes=stream.columns.batch_bytes)

    @contextmanager
    def _answering(self, client: str | None = None) -> Iterator[None]:
        """Send a failure's reason, and not its traceback. Only a refusal is final.

        `client` is given once a reply has begun. A failure then drops that client's stream.
        """
        try:
            yield
        except UnavailableError as error:
            if isinstance(error, FullError):
                self._full_warnings.warn_once("The server", error)
            raise _for_flight(error) from None
        except Exception as error:
            if isinstance(error, DataError) and client is None:
                self._count(refusals=1)
                raise _for_flight(error) from None
            if client is not None:
                self._clients.drop(client)
            warn(f"A request failed: {error!r}")
            raise _for_flight(UnavailableError(f"it met {error!r}")) from None

    def _count(self, **amounts: int) -> None:
        with self._counts_lock:
            self._counts.update(amounts)

    def _statistics(self) -> dict[str, Any]:
        return {
            **self._counts,
            "clients": len(self._clients),
            "reserved_bytes": self._clients.byte_count,
            "limit_bytes": self._clients.byte_limit,
            "resident_bytes": psutil.Process().memory_info().rss,
            "device": str(self._served.device),
            "stage_seconds": self._served.stage_seconds(),
            "uptime_seconds": time.monotonic() - self._started_at,
        }


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[name-defined]
    """Flight runs this check before every call, of any kind."""

    def __init__(self, token: Token) -> None:
        self._token = token
        self.is_open = False  # Until the token's file is there, a client must wait, not give up.

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        if not self.is_open:
            raise _for_flight(UnavailableError("it is starting or shutting down"))
        if not any(map(self._token.is_in, headers.get("authorization", [])[:_MOST_TOKENS])):
            raise flight.FlightUnauthenticatedError("The token is missing or wrong.")


def _for_flight(error: DataError | UnavailableError) -> Any:
    """Flight wraps a message in more words, and leaves `extra_info` as it is.

    A refusal carries only its reason, so that a client of any version can show it.
    """
    data = redacted(str(error)).encode(errors="backslashreplace")[:_REASON_BYTES]
    reason = data.decode(errors="ignore")
    if isinstance(error, UnavailableError):
        return flight.FlightUnavailableError(reason, f"{error.code}:{reason}".encode())
    return flight.FlightServerError(reason, data)
