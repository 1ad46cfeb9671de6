"""Object stores and web servers, behind the small protocol `Store`. `store_of` finds a URL's."""

from __future__ import annotations

import errno
import os
import threading
import time
from functools import partial
from typing import Callable, TypeVar

from yolo_data.storage.paths import is_http, top_of
from yolo_data.storage.stores.protocol import Entry, ExpiredError, Store

# By bucket and process, since a forked child must not use its parent's sockets. Each store comes
# with the environment that it was made in.
_stores: dict[tuple[str, int], tuple[Store, dict[str, str]]] = {}
Result = TypeVar("Result")
_SECONDS_BETWEEN_RENEWALS = 5.0  # A policy may refuse many paths, and a new client is slow to make.


def store_of(url: str) -> Store:
    key = _key_of(url)
    if (known := _stores.get(key)) is None:
        new_store = _RenewingStore(partial(_new_store, top_of(url)))
        known = _stores.setdefault(key, (new_store, dict(os.environ)))
    store, _ = known
    return store


def renew_if_reconfigured() -> None:
    """A driver reads its credentials once, and a notebook may have corrected them since."""
    for key, (_, environment) in _stores.copy().items():
        if environment != os.environ:
            _stores.pop(key, None)


def forget(url: str) -> None:
    _stores.pop(_key_of(url), None)


def _key_of(url: str) -> tuple[str, int]:
    return top_of(url), os.getpid()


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


class _RenewingStore:
    """Loads credentials again once they are refused, since temporary ones get renewed.

    A store reads its credentials only once, so it is replaced with a new one.
    """

    def __init__(self, new_store: Callable[[], Store]) -> None:
        self._new_store = new_store
        self._store: Store | None = None
        self._has_worked = False
        self._renewed_at = float("-inf")
        self._lock = threading.Lock()

    def entries(self, folder: str) -> dict[str, Entry]:
        return self._ask(lambda store: store.entries(folder))

    def entry(self, url: str) -> Entry:
        return self._ask(lambda store: store.entry(url))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        return self._ask(lambda store: store.read(url, start, length))

    def _ask(self, request: Callable[[Store], Result]) -> Result:
        store = self._store or self._first_store()
        try:
            result = request(store)
        except PermissionError as refusal:
            if not self._has_worked:
                raise
            return self._ask_again(request, store, refusal)
        self._has_worked = True
        return result

    def _ask_again(
        self, request: Callable[[Store], Result], refused: Store, refusal: PermissionError
    ) -> Result:
        store = self._successor(refused)
        try:
            if store is refused:
                raise refusal
            return request(store)
        except ExpiredError as error:  # Their renewal may be a little late, so this may pass.
            raise OSError(errno.EIO, error.strerror) from None

    def _first_store(self) -> Store:
        with self._lock:
            self._store = self._store or self._new_store()
            return self._store

    def _successor(self, refused: Store) -> Store:
        """Many threads are refused at once, and only the first makes a new store."""
        with self._lock:
            is_due = time.monotonic() - self._renewed_at >= _SECONDS_BETWEEN_RENEWALS
            if self._store is refused and is_due:
                self._store, self._renewed_at = self._new_store(), time.monotonic()
            return self._store or refused
