"""Signing links to S3's objects, on the caller's own thread.

For each link, the driver resolves the endpoint again, on the thread of its event loop. That costs
several times as much as the signature. So it signs one link a minute, and the others follow that.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

import fsspec.asyn

from yolo_data.storage.paths import Link

_VALID_SECONDS = 900
_RENEWAL_SECONDS = 60.0  # botocore renews temporary credentials ten minutes before they expire.


class _Pattern(NamedTuple):
    base: str  # A link up to its object's key.
    auth: Any  # botocore's signer, or None for a bucket that is read anonymously.
    headers: dict[str, str]

    def link(self, key: str) -> str:
        from botocore.awsrequest import AWSRequest  # It comes with the driver.

        request = AWSRequest("GET", self.base + _quoted(key), self.headers)
        if self.auth:
            self.auth.add_auth(request)
        return str(request.url)


class LinkSigner:
    """Any thread may use it."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        # The signature covers these, so each request must send them.
        self.headers = {"x-amz-request-payer": "requester"} if driver.req_kw else {}
        self._patterns: dict[str, tuple[float, _Pattern | None]] = {}  # By bucket, with their end.

    def link(self, url: str) -> Link:
        bucket, key, version = self._driver.split_path(url)
        pattern = None if version else self._pattern(url, bucket, key)
        return Link(pattern.link(key) if pattern else self._drivers_link(url))

    def forget(self) -> None:
        """Ask the driver again, since its credentials may have changed."""
        self._patterns = {}

    def _drivers_link(self, url: str) -> str:
        return str(self._driver.sign(url, expiration=_VALID_SECONDS, **self._driver.req_kw))

    def _pattern(self, url: str, bucket: str, key: str) -> _Pattern | None:
        end, pattern = self._patterns.get(bucket, (0.0, None))
        if time.time() >= end:  # Unlike the monotonic clock, it runs while the host sleeps.
            pattern = self._pattern_of(self._drivers_link(url), key)
            self._patterns[bucket] = (time.time() + _RENEWAL_SECONDS, pattern)
        return pattern

    def _pattern_of(self, model: str, key: str) -> _Pattern | None:
        """Return None if the driver signs in another way, as it does for a directory bucket."""
        base = model.partition("?")[0][: -len(_quoted(key))]
        with suppress(Exception):  # The driver's signer is not among its public attributes.
            pattern = _Pattern(base, self._auth_of(model) if "?" in model else None, self.headers)
            if _without_time(pattern.link(key)) == _without_time(model):
                return pattern
        return None

    def _auth_of(self, model: str) -> Any:
        (scope,) = parse_qs(urlsplit(model).query)["X-Amz-Credential"]
        region, service, _ = scope.split("/")[-3:]
        new_auth = self._driver.s3._request_signer.get_auth_instance
        return fsspec.asyn.sync(
            self._driver.loop, new_auth, service, region, "s3v4-query", expires=_VALID_SECONDS
        )


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _without_time(link: str) -> tuple[str, dict[str, list[str]]]:
    address, _, query = link.partition("?")
    values = parse_qs(query)
    for name in ("X-Amz-Date", "X-Amz-Signature"):
        values.pop(name, None)
    return address, values
