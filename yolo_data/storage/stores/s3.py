"""S3, and the stores that speak its protocol.

A request through botocore holds the GIL for longer than an image takes to decode. So we only
sign a link, and a plain HTTP client fetches that, for a fraction of the cost.
"""

from __future__ import annotations

import contextlib
from typing import Any

import fsspec

from yolo_data.storage.stores.drivers import DriverStore
from yolo_data.storage.stores.s3_links import LinkSigner
from yolo_data.storage.stores.web import CONNECTIONS, WebStore

_TRIALS = 8


class S3Store(DriverStore):
    def __init__(self, top: str) -> None:
        super().__init__(top)
        self._signer = LinkSigner(self._driver)
        self._web: WebStore | None = None
        self._links_work, self._trials_left = False, _TRIALS

    def read(self, url: str, start: int, length: int | None) -> bytes:
        """The driver has the last word, since a link knows nothing of its other settings."""
        if self._links_work or self._trials_left > 0:
            with contextlib.suppress(Exception):
                link = self._signer.link(url)
                self._web = self._web or WebStore(link, uses_netrc=False)
                content = self._web.read(link, start, length)
                self._links_work = True
                return content
        self._signer.forget()
        content = super().read(url, start, length)
        self._trials_left -= 1
        return content

    def _options(self) -> dict[str, Any]:
        ours = {
            "max_pool_connections": CONNECTIONS,
            "retries": {"total_max_attempts": 1},  # Retrier retries, for the time that was set.
            "signature_version": "s3v4",
        }
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": {**ours, **users}, "use_listings_cache": False}
