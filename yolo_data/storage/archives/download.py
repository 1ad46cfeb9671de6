"""Downloading one file over HTTP, and resuming when the transfer is cut."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import string
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar
from pathlib import Path
from typing import IO, Any, Callable, Iterator
from urllib.parse import quote, urljoin
from urllib.request import Request

from yolo_data.errors import DataError, StorageError
from yolo_data.storage.paths import Link, is_http, public_part, top_of
from yolo_data.storage.retries import Retrier
from yolo_data.storage.stores.protocol import failure
from yolo_data.storage.stores.web import PARTIAL_CONTENT, PAST_THE_END, WebStore
from yolo_data.support.log import progress_bar

_TIMEOUT_SECONDS = 30.0  # A server may be slow to start, if it must first make the file.
_MOST_REDIRECTS = 30
_CHUNK_BYTES = 2**16  # A cut loses the chunk that it falls in.
_FINGERPRINT_BYTES = 2**20


def download(
    url: str,
    file: Path,
    retrier: Retrier,
    is_known: Callable[[str], object] = lambda fingerprint: False,
    check_seconds: float | None = None,
) -> str:
    """Fetch a file, but stop early if `is_known` accepts its fingerprint.

    Return the fingerprint, which is the same however the URL is signed. It is empty if the server
    says too little to tell one file from another. Any progress restarts the retrier's time.

    If the server never begins to send the file, the error is a StorageError. A caller that has a
    copy gives `check_seconds`. Such a server then gets one attempt, with that timeout.
    """
    with open(file, "w+b") as stream:
        transfer = _Transfer(url, stream, retrier, is_known, check_seconds)
        try:
            retrier.run(Link(url), transfer.attempt, is_first=True)
        except (OSError, StorageError) as error:
            problem = transfer.problem or str(error).rstrip(".")
            message = f"Cannot download {public_part(url)}: {problem}."
            if not transfer.has_begun:
                raise StorageError(message) from None
            if check_seconds is None:
                raise DataError(f"{message} Nothing was kept.") from None
            raise DataError(
                f"{message} The copy in the cache may be outdated. To use it anyway, set "
                "dataset.trust_cache."
            ) from None
    return transfer.fingerprint


@dataclass
class _Transfer:
    """What has arrived of one version of the file. The first five fields are `download`'s."""

    url: str
    stream: IO[bytes]
    retrier: Retrier
    is_known: Callable[[str], object]
    check_seconds: float | None
    has_begun: bool = False
    fingerprint: str = ""
    problem: str = ""  # Why the latest attempt failed.
    _received: int = 0  # Bytes.
    _most_received: int = 0  # In any attempt.
    _length: int | None = None
    _version: str | None = None  # It vouches for the bytes, so the transfer can resume.
    _weak_version: str | None = None  # It only changes when the content does.

    def attempt(self) -> None:
        self.problem = ""
        try:
            self._resume_or_restart()
        except OSError as error:
            self.problem = str(error.strerror or error)
            if self.check_seconds is not None and not self.has_begun:
                raise StorageError(self.problem) from None  # The retrier does not try this again.
            raise

    def _resume_or_restart(self) -> None:
        if self._received and self._version:  # Without a version, the file may be another by now.
            headers = {"Range": f"bytes={self._received}-", "If-Range": self._version}
            with _final_reply(self.url, headers, _TIMEOUT_SECONDS) as reply:
                if reply.status not in (PARTIAL_CONTENT, PAST_THE_END):
                    return self._receive_from_start(reply)
                if length := self._length_if_continued_by(reply):
                    self._length = length
                    return self._receive(reply)
        seconds = None if self.has_begun else self.check_seconds
        with _final_reply(self.url, {}, seconds or _TIMEOUT_SECONDS) as reply:
            return self._receive_from_start(reply)

    def _length_if_continued_by(self, reply: Any) -> int | None:
        """Check a partial reply, since some servers obey Range and ignore If-Range."""
        stated = reply.headers.get("Content-Range", "")
        match = re.fullmatch(rf"bytes {self._received}-\d+/(\d+)", stated)
        if not match or _is_encoded(reply) or _version_of(reply) not in (None, self._version):
            return None
        return int(match[1]) if self._length in (None, int(match[1])) else None

    def _receive_from_start(self, reply: Any) -> None:
        self.has_begun, self._received, self.fingerprint = True, 0, ""
        self._length, self._version = reply.length_remaining, _version_of(reply)
        self._weak_version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        self.stream.seek(0)
        self.stream.truncate()
        self._receive(reply)

    def _receive(self, reply: Any) -> None:
        total = self._length - self._received if self._length else None
        with progress_bar("Downloading", total, "B") as bar:
            for chunk in reply.stream(_CHUNK_BYTES, decode_content=True):
                lacked_head = self._received < _FINGERPRINT_BYTES
                self._append(chunk)
                bar.update(len(chunk))
                if lacked_head and self._received >= _FINGERPRINT_BYTES:
                    self.fingerprint = self._new_fingerprint()
                    if self.fingerprint and self.is_known(self.fingerprint):
                        return
        if self._length and self._received < self._length and not _is_encoded(reply):
            raise failure(errno.EIO, "the transfer was cut short")
        self.fingerprint = self.fingerprint or self._new_fingerprint()

    def _append(self, chunk: bytes) -> None:
        try:
            self.stream.write(chunk)
            self.stream.flush()
        except OSError as error:  # A full disk must not be taken for a failure of the network.
            raise DataError(f"Cannot write {self.stream.name}: {error.strerror}.") from None
        self._received += len(chunk)
        if self._received > self._most_received:
            self._most_received = self._received
            self.retrier.restart_timeout()

    def _new_fingerprint(self) -> str:
        for version in (self._version, self._weak_version):
            # Many files share a date, so a date counts only together with a length.
            if version and (self._length or version.endswith('"')):
                facts = ascii((public_part(self.url), self._length, version)).encode()
                head = os.pread(self.stream.fileno(), _FINGERPRINT_BYTES, 0)
                return hashlib.sha256(facts + head).hexdigest()
        return ""


@contextmanager
def _final_reply(url: str, headers: dict[str, str], timeout: float) -> Iterator[Any]:
    """Follow redirects, with the cookies that shared links set as they redirect.

    Each host gets a separate client, since its proxy and its login may differ.
    """
    cookies = CookieJar()
    clients: dict[str, WebStore] = {}
    url = _web_address(url, url)
    for _ in range(_MOST_REDIRECTS):
        host = top_of(public_part(url))
        client = clients[host] = clients.get(host) or WebStore(url)
        request = Request(public_part(url), headers=headers)
        cookies.add_cookie_header(request)
        with client.reply(
            "GET", url, dict(request.header_items()), follows_redirects=False, seconds=timeout
        ) as reply:
            location = reply.get_redirect_location()
            if not location:
                yield reply
                return
            cookies.extract_cookies(reply, request)
        url = _web_address(url, quote(location, safe=string.punctuation, encoding="latin-1"))
    raise failure(errno.EACCES, "the server redirects too often")


def _web_address(base: str, link: str) -> str:
    with suppress(ValueError):
        address = urljoin(base, link)
        if is_http(address):
            return address
    raise failure(errno.EACCES, "it does not lead to a web address")


def _version_of(reply: Any) -> str | None:
    """Return the ETag, or else the date. A weak ETag does not vouch for the bytes."""
    if _is_encoded(reply):  # A range would count other bytes than those in our file.
        return None
    tag = reply.headers.get("ETag")
    version: str | None = reply.headers.get("Last-Modified")
    return tag if tag and not tag.startswith("W/") else version


def _is_encoded(reply: Any) -> bool:
    return bool(reply.headers.get("Content-Encoding", "identity").lower() != "identity")
