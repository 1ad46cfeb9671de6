"""The common request, made with `http.client` alone, for a third of urllib3's processor time."""

from __future__ import annotations

import http.client
import ssl
import weakref
from collections import deque
from functools import cached_property
from typing import Mapping
from urllib.parse import urlsplit

CONNECT_SECONDS, SILENCE_SECONDS = 5, 15
PAST_THE_END = 416  # The status for a range that starts after a file's last byte.


def is_plain(
    status: int, headers: Mapping[str, str] | http.client.HTTPMessage, has_range: bool
) -> bool:
    """Say whether a reply's body is just the bytes that were asked for."""
    expected = (206, PAST_THE_END) if has_range else (200,)
    return status in expected and "Content-Encoding" not in headers


class DirectClient:
    """Keeps connections to one host, without a proxy. Any thread may use it."""

    def __init__(self, url: str, ca_bundle: str) -> None:
        self._host, self._ca_bundle = urlsplit(url), ca_bundle
        self._idle: deque[http.client.HTTPConnection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def get(self, address: str, headers: Mapping[str, str]) -> bytes | None:
        """Return the body of a plain reply. For anything else, return None and raise nothing."""
        parts = urlsplit(address)
        if (parts.scheme, parts.netloc) != (self._host.scheme, self._host.netloc):
            return None
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        try:
            return self._body(target, headers)
        except (OSError, ValueError, http.client.HTTPException):
            return None

    def _body(self, target: str, headers: Mapping[str, str]) -> bytes | None:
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
        return ssl.create_default_context(cafile=self._ca_bundle)


def _close_all(connections: deque[http.client.HTTPConnection]) -> None:
    for connection in list(connections):
        connection.close()
