"""Downloading one file over HTTP, and resuming when the transfer is cut."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import string
from contextlib import contextmanager, suppress
from http.cookiejar import CookieJar
from pathlib import Path
from typing import IO, Any, Callable, Generator, Iterator
from urllib.parse import quote, urljoin
from urllib.request import Request

from yolo_data.errors import DataError, StorageError
from yolo_data.storage.paths import Link, is_http, public_part, top_of
from yolo_data.storage.retries import Retrier, is_lasting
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
        transfer = _Transfer(url, stream, is_known, check_seconds or _TIMEOUT_SECONDS)
        try:
            if check_seconds is not None:
                transfer.begin()
            while not transfer.is_done:
                retrier.run(Link(url), transfer.advance)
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
        finally:
            transfer.close()
    return transfer.fingerprint


class _Transfer:
    """What has arrived of one version of the file."""

    def __init__(
        self, url: str, stream: IO[bytes], is_known: Callable[[str], object], first_timeout: float
    ) -> None:
        self._url, self._stream, self._is_known = url, stream, is_known
        self._timeout = first_timeout
        self.has_begun = self.is_done = False
        self.fingerprint = ""
        self.problem = ""  # Why the latest attempt failed.
        self._received = self._most_received = 0  # Bytes.
        self._length: int | None = None
        self._version: str | None = None  # It vouches for the bytes, so the transfer can resume.
        self._weak_version: str | None = None  # It only changes when the content does.
        self._attempt: Generator[None, None, None] | None = None

    def begin(self) -> None:
        """Make one attempt. An error that may pass is ignored once the file has begun to come."""
        try:
            self.advance()
        except OSError as error:
            if not self.has_begun or is_lasting(error):
                raise

    def advance(self) -> None:
        """Receive until more of the file is here than ever before, or raise OSError."""
        self._attempt = self._attempt or self._new_attempt()
        try:
            for _ in self._attempt:
                if self._received > self._most_received:
                    self._most_received = self._received
                    return
        except OSError as error:
            self._attempt, self.problem = None, str(error.strerror or error)
            raise
        self.is_done = True

    def close(self) -> None:
        if self._attempt:
            self._attempt.close()

    def _new_attempt(self) -> Generator[None, None, None]:
        """Resume, or else start again. Yield after each chunk."""
        if self._received and self._version:  # Without a version, the file may be another by now.
            headers = {"Range": f"bytes={self._received}-", "If-Range": self._version}
            with _final_reply(self._url, headers, self._timeout) as reply:
                if reply.status not in (PARTIAL_CONTENT, PAST_THE_END):
                    yield from self._receive_from_start(reply)
                    return
                if length := self._length_if_continued_by(reply):
                    self._length = length
                    yield from self._receive(reply)
                    return
        with _final_reply(self._url, {}, self._timeout) as reply:
            yield from self._receive_from_start(reply)

    def _length_if_continued_by(self, reply: Any) -> int | None:
        """Check a partial reply, since some servers obey Range and ignore If-Range."""
        stated = reply.headers.get("Content-Range", "")
        match = re.fullmatch(rf"bytes {self._received}-\d+/(\d+)", stated)
        if not match or _is_encoded(reply) or _version_of(reply) not in (None, self._version):
            return None
        return int(match[1]) if self._length in (None, int(match[1])) else None

    def _receive_from_start(self, reply: Any) -> Iterator[None]:
        self.has_begun, self._timeout = True, _TIMEOUT_SECONDS
        self._received, self.fingerprint = 0, ""
        self._length, self._version = reply.length_remaining, _version_of(reply)
        self._weak_version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        self._stream.seek(0)
        self._stream.truncate()
        yield from self._receive(reply)

    def _receive(self, reply: Any) -> Iterator[None]:
        total = self._length - self._received if self._length else None
        with progress_bar("Downloading", total, "B") as bar:
            for chunk in reply.stream(_CHUNK_BYTES, decode_content=True):
                lacked_head = self._received < _FINGERPRINT_BYTES
                self._append(chunk)
                bar.update(len(chunk))
                if lacked_head and self._received >= _FINGERPRINT_BYTES:
                    self.fingerprint = self._new_fingerprint()
                    if self.fingerprint and self._is_known(self.fingerprint):
                        return
                yield
        if self._length and self._received < self._length and not _is_encoded(reply):
            raise failure(errno.EIO, "the transfer was cut short")
        self.fingerprint = self.fingerprint or self._new_fingerprint()

    def _append(self, chunk: bytes) -> None:
        try:
            self._stream.write(chunk)
            self._stream.flush()
        except OSError as error:  # A full disk must not be taken for a failure of the network.
            raise DataError(f"Cannot write {self._stream.name}: {error.strerror}.") from None
        self._received += len(chunk)

    def _new_fingerprint(self) -> str:
        for version in (self._version, self._weak_version):
            # Many files share a date, so a date counts only together with a length.
            if version and (self._length or version.endswith('"')):
                facts = ascii((public_part(self._url), self._length, version)).encode()
                head = os.pread(self._stream.fileno(), _FINGERPRINT_BYTES, 0)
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
