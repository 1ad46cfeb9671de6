"""The calls that a server has in progress, within its limits."""

from __future__ import annotations

import math
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Iterator

from yolo_data.service.full_servers import FULL
from yolo_data.service.protocol import UnavailableError

_CALLS_PER_CLIENT = 4  # Beyond the one in use, a client may have left some that are yet to end.
_EXPIRY_SECONDS = 20.0  # A client at work reads each message at once.


@dataclass(eq=False)
class _Call:
    client: str
    unread_since: float = math.inf  # Time runs only while a message waits for the client.


class Calls:
    """Flight cannot end a call whose client has stopped reading, so such a call stops counting."""

    def __init__(self, max_clients: int) -> None:
        self._most = _CALLS_PER_CLIENT * max_clients
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()  # Each lives as long as its reply.
        self._lock = threading.Lock()

    def check_room(self, client: str) -> None:
        cutoff = time.monotonic() - _EXPIRY_SECONDS
        with self._lock:
            callers = [call.client for call in self._calls if call.unread_since > cutoff]
        if callers.count(client) >= _CALLS_PER_CLIENT:
            raise UnavailableError(f"this client has {_CALLS_PER_CLIENT} calls in progress")
        if len(callers) >= self._most:
            raise UnavailableError(
                f"{FULL}, with {self._most} calls in progress "
                f"({_CALLS_PER_CLIENT} times --max-clients)"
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
