"""Object stores and web servers, behind one small protocol."""

from __future__ import annotations

import os
from functools import partial

from yolo_data.storage.paths import is_http, top_of
from yolo_data.storage.stores.protocol import Entry, Stamp, Store
from yolo_data.storage.stores.renewing import RenewingStore

__all__ = ["Entry", "Stamp", "Store", "forget", "renew_if_reconfigured", "store_of"]

# Each with the environment that it was made in. A forked child must not use its parent's sockets.
_stores: dict[tuple[str, int], tuple[Store, dict[str, str]]] = {}


def store_of(url: str) -> Store:
    key = _key_of(url)
    if (known := _stores.get(key)) is None:
        store = RenewingStore(partial(_new_store, key[0]))
        known = _stores.setdefault(key, (store, dict(os.environ)))
    return known[0]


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
    from yolo_data.storage.stores import drivers, hub, s3, web

    if is_http(top):
        return web.WebStore(top)
    if top.startswith(("s3:", "s3a:")):
        return s3.S3Store(top)
    return hub.HubStore(top) if top.startswith("hf:") else drivers.DriverStore(top)
