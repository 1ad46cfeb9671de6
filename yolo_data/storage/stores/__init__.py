"""Object stores and web servers, behind the small protocol `Store`. `store_of` finds a URL's."""

from __future__ import annotations

import errno
import os
import threading
import time
from typing import Callable, TypeVar

from yolo_data.storage.paths import is_http, top_of
from yolo_data.storage.stores.protocol import Entry, ExpiredError, Store

# By bucket and process, since a forked child must not use its parent's sockets.
_stores: dict[tuple[str, int], RenewingStore] = {}
Result = TypeVar("Result")
_SECONDS_BETWEEN_RENEWALS = 5.0  # A policy may refuse many paths, and a new client is slow to make.


def store_of(url: str) -> RenewingStore:
    key = top_of(url), os.getpid()
    return _stores.get(key) or _stores.setdefault(key, RenewingStore(top_of(url)))


def renew_if_reconfigured() -> None:
    """A driver reads its credentials once, and a notebook may have corrected them since."""
    for key, store in _stores.copy().items():
        if store.environment != os.environ:
            _stores.pop(key, None)


def forget(url: str) -> None:
    _stores.pop((top_of(url), os.getpid()), None)


def _new_store(top: str) -> Store:
    # A local dataset loads none of them.
    from yolo_data.storage.stores import drivers, s3, web

    if is_http(top):
        return web.WebStore(top)
    if top.startswith(("s3:", "s3a:")):
        return s3.S3Store(top)
    if top.startswith("hf:"):
        return drivers.HubStore(top)
    return drivers.DriverStore(top)


class RenewingStore:
    """Loads credentials again once they are refused, since temporary ones get renewed.

    A store reads its credentials only once, so it is replaced with a new one.
    """

    def __init__(self, top: str) -> None:
        self.environment = dict(os.environ)  # In which it was made.
        self.has_worked = False
        self._top = top
        self._store: Store | None = None
        self._renewed_at = float("-inf")
        self._lock = threading.Lock()

    def entries(self, folder: str) -> dict[str, Entry]:
        return self._ask(lambda store: store.entries(folder))

    def entry(self, url: str) -> Entry:
        return self._ask(lambda store: store.entry(url))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        return self._ask(lambda store: store.read(url, start, length))

    def _ask(self, request: Callable[[Store], Result]) -> Result:
        store = self._store or self._renewed(None)
        try:
            result = request(store)
        except PermissionError as refusal:
            if not self.has_worked:
                raise
            successor = self._renewed(store)
            try:
                if successor is store:
                    raise refusal
                return request(successor)
            except ExpiredError as error:  # Their renewal may be a little late, so this may pass.
                raise OSError(errno.EIO, error.strerror) from None
        self.has_worked = True
        return result

    def _renewed(self, refused: Store | None) -> Store:
        """Many threads may come at once, and only the first makes a new store."""
        with self._lock:
            is_due = time.monotonic() - self._renewed_at >= _SECONDS_BETWEEN_RENEWALS
            if self._store is None:
                self._store = _new_store(self._top)
            elif self._store is refused and is_due:
                self._store, self._renewed_at = _new_store(self._top), time.monotonic()
            return self._store
