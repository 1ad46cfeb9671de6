"""The Arrow Flight server. Unlike the rest of the package, it needs pyarrow to be imported."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from typing import Any, Iterator

import psutil

from yolo_data import __version__
from yolo_data.errors import DataError, warn
from yolo_data.service.access import Door, Token
from yolo_data.service.client_stream import Feed
from yolo_data.service.clients import Feeds, Limits
from yolo_data.service.protocol import (
    Order,
    Release,
    Ticket,
    UnavailableError,
    encoded,
    request_in,
)
from yolo_data.service.served_data import Catalogue
from yolo_data.support.extras import import_extra

arrow = import_extra("pyarrow", "service")
flight = import_extra("pyarrow.flight", "service")

_ACTIONS = {
    "health": "Whether the server is up, and its modes",
    "statistics": "What it has sent, its clients and its memory",
    "describe": "The data and recipe that an order gets",
    "release": "Free the work done ahead for a client",
}
_REASON_BYTES = 1000  # An error travels in a header, and gRPC drops large ones.
_CALLS_PER_CLIENT = 4  # Beyond the one in use, a client may have left some that are yet to end.
_SHUTDOWN_SECONDS = 5.0


class Server(flight.FlightServerBase):  # type: ignore[name-defined]
    """It serves from the moment it is made, with a thread for each call."""

    def __init__(self, catalogue: Catalogue, door: Door, limits: Limits) -> None:
        self._catalogue, self._feeds = catalogue, Feeds(catalogue, limits)
        self._most_calls = _CALLS_PER_CLIENT * limits.max_clients
        self._client_of_call: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._calls_lock = threading.Lock()
        self._counts = Counter(batches=0, samples=0, bytes=0, refusals=0)
        self._counts_lock = threading.Lock()
        self._started_at = time.monotonic()
        tls = door.certificate
        try:
            super().__init__(
                door.address(door.port),
                tls_certificates=[(tls.chain, tls.key)] if tls else None,
                middleware={"token": _TokenCheck(door.token)} if door.token else None,
            )
        except arrow.ArrowException:
            raise DataError(
                f"Cannot listen on {door.address(door.port)}. Either the port is in use or "
                "reserved, or the host is not this machine."
            ) from None
        self.address = door.address(self.port)
        threading.Thread(
            target=self._feeds.expire_until_closed, name="yolo_data-expiry", daemon=True
        ).start()

    def close(self) -> bool:
        """Stop. Return False if a call is left, whose client neither reads it nor ends it."""
        closer = threading.Thread(target=self.shutdown, name="yolo_data-shutdown", daemon=True)
        closer.start()
        self._feeds.close()
        closer.join(_SHUTDOWN_SECONDS)
        self._catalogue.free_memory()
        return not closer.is_alive()

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return list(_ACTIONS.items())

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        with self._answering():
            return [encoded(self._answer(action.type, action.body))]

    def do_get(self, context: Any, request: Any) -> Any:
        with self._answering():
            ticket = request_in(Ticket, request.ticket)
            self._check_room_for_call(ticket.client)
            feed = self._feeds.feed_for(ticket)
            messages = self._messages(context, ticket, feed)
            with self._calls_lock:
                self._client_of_call[messages] = ticket.client
            return flight.GeneratorStream(feed.columns.schema, messages)

    def _check_room_for_call(self, client: str) -> None:
        with self._calls_lock:
            callers = list(self._client_of_call.values())
        if callers.count(client) >= _CALLS_PER_CLIENT:
            raise UnavailableError(f"this client has {_CALLS_PER_CLIENT} calls in progress")
        if len(callers) >= self._most_calls:
            raise UnavailableError(f"it is full, with {self._most_calls} calls in progress")

    def _answer(self, kind: str, body: Any) -> Any:
        if kind == "health":
            return {"ok": True, "release": __version__, "modes": self._catalogue.modes}
        if kind == "statistics":
            return self._statistics()
        if kind == "describe":
            return self._feeds.describe(request_in(Order, body))
        if kind == "release":
            self._feeds.drop(request_in(Release, body).client)
            return {}
        raise DataError(f"The actions are {', '.join(_ACTIONS)}.")

    def _messages(self, context: Any, ticket: Ticket, feed: Feed) -> Iterator[Any]:
        with self._answering(ticket.client):
            if not ticket.count:
                feed.aim(ticket)
            for number in range(ticket.count):
                arrays, remarks = feed.parcel(ticket, number, lambda: not context.is_cancelled())
                messages = feed.columns.messages(arrays)
                yield next(messages), encoded(remarks)
                yield from messages
                self._count(batches=1, samples=len(arrays[0]), bytes=feed.columns.batch_bytes)

    @contextmanager
    def _answering(self, client: str | None = None) -> Iterator[None]:
        """Send a failure's reason, and not its traceback. Only a refusal is final."""
        try:
            yield
        except UnavailableError as error:
            raise _with_reason(flight.FlightUnavailableError, str(error)) from None
        except Exception as error:
            if isinstance(error, DataError) and client is None:
                self._count(refusals=1)
                raise _with_reason(flight.FlightServerError, str(error)) from None
            if client is not None:
                self._feeds.drop(client)
            warn(f"A request failed: {error!r}")
            raise _with_reason(flight.FlightUnavailableError, f"it met {error!r}") from None

    def _count(self, **amounts: int) -> None:
        with self._counts_lock:
            self._counts.update(amounts)

    def _statistics(self) -> dict[str, Any]:
        return {
            **self._counts,
            "clients": len(self._feeds),
            "reserved_bytes": self._feeds.byte_count,
            "limit_bytes": self._feeds.byte_limit,
            "resident_bytes": psutil.Process().memory_info().rss,
            "device": str(self._catalogue.device),
            "stage_seconds": self._catalogue.stage_seconds(),
            "uptime_seconds": time.monotonic() - self._started_at,
        }


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[name-defined]
    """Flight runs it before every call, of any kind."""

    def __init__(self, token: Token) -> None:
        self._token = token

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        if not self._token.is_in(headers.get("authorization", [""])[0]):
            raise flight.FlightUnauthenticatedError("The token is missing or wrong.")


def _with_reason(kind: Any, reason: str) -> Any:
    """Flight wraps a message in words of its own, and leaves `extra_info` as it is."""
    data = reason.encode(errors="backslashreplace")[:_REASON_BYTES]
    return kind(data.decode(errors="ignore"), data)
