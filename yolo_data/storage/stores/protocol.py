"""What a store must do, and how it reports a failure."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import time
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Mapping, NamedTuple, Protocol, Tuple

from yolo_data.storage.paths import public_part
from yolo_data.storage.retries import RateLimitError

Stamp = Tuple[int, int, int]  # A size, and two numbers that change with the content.
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASS|CREDENTIAL|CONNECTION_STRING", re.I)
_SHORTEST_SECRET, _REASON_LENGTH = 6, 200
_BUSY_STATUSES = (408, 425, 429)  # Request Timeout, Too Early and Too Many Requests.
# The header `RateLimit: "api";r=0;t=55` says that no request remains for 55 seconds.
_USED_UP_QUOTA = re.compile(r";\s*r=0\s*;\s*t=([0-9]+)")


class RefusalError(PermissionError):
    """A request that the store will not serve, however often it is asked."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(errno.EACCES, public_reason(reason))
        self.status = status  # The HTTP status, if there was one.


class ExpiredError(RefusalError):
    """A refusal of temporary credentials, which a renewal cures."""


class Entry(NamedTuple):
    is_folder: bool
    stamp: Stamp | None = None  # A listing may not tell it.


class Store(Protocol):
    """One bucket or host. Any thread may use it. It makes one attempt, and raises only OSError."""

    def entries(self, folder: str) -> dict[str, Entry]:
        """Return what a folder holds, by name."""

    def entry(self, url: str) -> Entry: ...

    def read(self, url: str, start: int, length: int | None) -> bytes:
        """Return some bytes, fewer if the file ends, or all if `length` is None."""


def stamp_from_version(size: int, version: object) -> Stamp:
    digest = hashlib.sha256(ascii(version).encode()).digest()
    return size, int.from_bytes(digest[:7], "little"), 0


def failure_of_status(status: int, reason: str, headers: Mapping[str, str]) -> OSError:
    if status == HTTPStatus.TOO_MANY_REQUESTS and (seconds := _seconds_to_wait(headers)) > 0:
        return RateLimitError(seconds)
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY_STATUSES:
        return failure(errno.EIO, reason)
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return failure(errno.ENOENT, reason)
    return RefusalError(reason, status)


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Return 0 if the reply does not say when its rate limit ends."""
    if quotas := _USED_UP_QUOTA.findall(headers.get("RateLimit", "")):
        return max(map(float, quotas))
    stated = headers.get("Retry-After", "").strip()
    if stated.isdecimal():
        return float(stated)
    date = parsedate_tz(stated)
    return mktime_tz(date) - time.time() if date else 0


def failure(number: int, reason: str) -> OSError:
    """Return an error whose errno tells a Retrier whether to try again."""
    return OSError(number, public_reason(reason))


def public_reason(reason: str) -> str:
    """Make a library's message fit to show. It may quote a signed URL or a key."""
    text = re.sub(r"\w+://\S+", lambda url: public_part(url[0]), " ".join(reason.split()))
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return text[:_REASON_LENGTH].rstrip(".")
