"""The common request, made with `http.client` alone, for a third of urllib3's processor time."""

from __future__ import annotations

import http.client
import re
import ssl
import weakref
from collections import deque
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from yolo_data.storage.stores.network import Certificates

CONNECT_SECONDS, SILENCE_SECONDS = 5, 15
PAST_THE_END = 416  # The status for a range that starts after a file's last byte.
_ASKED_RANGE = re.compile(r"bytes=(\d+)-(\d+)")
_SENT_RANGE = re.compile(r"bytes \d+-\d+/(\d+)")


def is_plain(status: int, headers: Any, has_range: bool) -> bool:
    """Say whether a reply's body is just the bytes that were asked for."""
    expected = (206, PAST_THE_END) if has_range else (200,)
    return status in expected and "Content-Encoding" not in headers and marks_its_end(headers)


def marks_its_end(headers: Any) -> bool:
    """Any other body ends with its connection, so that one which is cut looks whole."""
    return "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "").lower()


def file_size_in(headers: Any) -> int | None:
    """Return the size of the whole file, if a partial reply states it."""
    sent = _SENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return int(sent[1]) if sent else None


def is_short_of_its_range(count: int, request_headers: Any, reply_headers: Any) -> bool:
    """Say whether the file has more of the range than the `count` bytes that came."""
    asked = _ASKED_RANGE.fullmatch(request_headers.get("Range", ""))
    size = file_size_in(reply_headers)
    if not asked or size is None:
        return False
    return int(asked[1]) + count < min(int(asked[2]) + 1, size)


class DirectClient:
    """Keeps connections to one host, without a proxy. Any thread may use it."""

    def __init__(self, url: str, certificates: Certificates) -> None:
        self._host, self._certificates = urlsplit(url), certificates
        self._idle: deque[http.client.HTTPConnection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def get(self, address: str, headers: dict[str, str]) -> bytes | None:
        """Return the body of a plain reply. For anything else, return None and raise nothing."""
        parts = urlsplit(address)
        if (parts.scheme, parts.netloc) != (self._host.scheme, self._host.netloc):
            return None
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        try:
            return self._body(target, headers)
        except (OSError, ValueError, http.client.HTTPException):
            return None

    def _body(self, target: str, headers: dict[str, str]) -> bytes | None:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._new_connection()
        is_reusable = False
        try:
            if not connection.sock:
                connection.connect()
                connection.sock.settimeout(SILENCE_SECONDS)
            connection.request("GET", target, headers=headers)
            with connection.getresponse() as reply:
                if not is_plain(reply.status, reply.headers, "Range" in headers):
                    return None
                body = reply.read()
            is_reusable = True
            if is_short_of_its_range(len(body), headers, reply.headers):
                return None
            return b"" if reply.status == PAST_THE_END else body
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def _new_connection(self) -> http.client.HTTPConnection:
        host = self._host.netloc.rpartition("@")[2]  # A login travels in a header.
        if self._host.scheme == "https":
            return http.client.HTTPSConnection(host, timeout=CONNECT_SECONDS, context=self._tls)
        return http.client.HTTPConnection(host, timeout=CONNECT_SECONDS)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._certificates.context()


def _close_all(connections: deque[http.client.HTTPConnection]) -> None:
    for connection in list(connections):
        connection.close()
