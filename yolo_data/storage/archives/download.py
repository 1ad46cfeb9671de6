"""Fetching one file over HTTP."""

from __future__ import annotations

import hashlib
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import requests

from yolo_data.errors import DataError, StorageError
from yolo_data.storage.paths import public_part
from yolo_data.storage.stores.protocol import is_busy
from yolo_data.support.log import progress_bar

_TIMEOUT_SECONDS = 30  # For connecting, and for each silence.
_PAUSES = (1.0, 4.0)  # Before the second attempt, and the third. Progress starts the count again.
_PARTIAL_CONTENT, _BAD_RANGE = 206, 416
_CHUNK_BYTES = 2**16  # A cut loses the chunk that it falls in.
_FINGERPRINT_BYTES = 2**20


def download(
    url: str,
    file: Path,
    is_known: Callable[[str], object] = lambda fingerprint: False,
    check_seconds: float | None = None,
) -> str | None:
    """Fetch a file, but stop early if `is_known` accepts its fingerprint.

    Return the fingerprint, which is the same however the URL is signed. It is None if the server
    says too little to tell one file from another.

    If the server never begins to send the file, the error is a StorageError. A caller that has a
    copy gives `check_seconds`. Such a server then gets one attempt, with that timeout.
    """
    transfer = _Transfer(url, file, is_known)
    pauses, furthest = list(_PAUSES), 0
    while True:
        try:
            is_check = check_seconds is not None and not transfer.has_begun
            transfer.attempt(check_seconds if is_check else _TIMEOUT_SECONDS)
            return transfer.fingerprint
        except requests.HTTPError as error:
            problem = f"the server answered {error.response.status_code} {error.response.reason}"
            may_pass = is_busy(error.response.status_code)
        except requests.exceptions.ChunkedEncodingError:
            problem, may_pass = "the transfer was cut short", True
        except requests.RequestException as error:  # Its text would repeat the whole URL.
            problem = f"the request failed ({type(error).__name__})"
            may_pass = isinstance(error, (requests.ConnectionError, requests.Timeout))
        if transfer.resumes_at > furthest:
            pauses, furthest = list(_PAUSES), transfer.resumes_at
        message = f"Cannot download {public_part(url)}: {problem}."
        is_last = not pauses or not may_pass
        if not transfer.has_begun and (is_last or is_check):
            raise StorageError(message)
        if is_last and check_seconds is not None:
            raise DataError(
                f"{message} The copy in the cache may be outdated. To use it anyway, set "
                "dataset.trust_cache."
            )
        if is_last:
            raise DataError(f"{message} Nothing was kept.")
        time.sleep(pauses.pop(0))


@dataclass
class _Transfer:
    """What has arrived of one version of the file."""

    url: str
    file: Path
    is_known: Callable[[str], object]
    has_begun: bool = False
    received: int = 0
    length: int | None = None
    version: str | None = None  # It vouches for the bytes, so the transfer can resume.
    weak_version: str | None = None  # It only changes when the content does.
    fingerprint: str | None = None

    @property
    def resumes_at(self) -> int:
        """Without a version, the rest could belong to another file."""
        return self.received if self.version else 0

    def attempt(self, timeout: float | None) -> None:
        start, headers = self.resumes_at, {"Accept-Encoding": "identity"}
        if start:
            headers.update({"Range": f"bytes={start}-", "If-Range": str(self.version)})
        with requests.get(self.url, headers=headers, stream=True, timeout=timeout) as response:
            if not start or response.status_code not in (_PARTIAL_CONTENT, _BAD_RANGE):
                response.raise_for_status()
                self.has_begun, self.received, self.fingerprint = True, 0, None
                stated = response.headers
                self.weak_version = stated.get("ETag") or stated.get("Last-Modified")
                self.length, self.version = _length_of(response), _version_of(response)
                return self._receive(response)
            if length := self._length_if_continued_by(response):
                self.length = length
                return self._receive(response)
        self.version = None
        return self.attempt(timeout)  # From the start.

    def _length_if_continued_by(self, response: requests.Response) -> int | None:
        """Check a partial reply, since some servers obey Range and ignore If-Range."""
        stated = response.headers.get("Content-Range", "")
        match = re.fullmatch(rf"bytes {self.received}-\d+/(\d+)", stated)
        if not match or _is_encoded(response) or _version_of(response) not in (None, self.version):
            return None
        return int(match[1]) if self.length in (None, int(match[1])) else None

    def _receive(self, response: requests.Response) -> None:
        start = self.received
        with open(self.file, "ab" if start else "wb") as stream, progress_bar(
            "Downloading", self.length and self.length - start, "B"
        ) as bar:
            for chunk in response.iter_content(_CHUNK_BYTES):
                self.received += stream.write(chunk)
                bar.update(len(chunk))
                if self.received - len(chunk) < _FINGERPRINT_BYTES <= self.received:
                    stream.flush()
                    self.fingerprint = self._fingerprint()
                    if self.fingerprint and self.is_known(self.fingerprint):
                        return
        arrived = response.raw.tell() if _is_encoded(response) else self.received
        if self.length is not None and arrived < self.length:  # urllib3 1 does not check.
            raise requests.exceptions.ChunkedEncodingError
        self.fingerprint = self.fingerprint or self._fingerprint()

    def _fingerprint(self) -> str | None:
        # Many files share a date, so a date counts only together with a length.
        versions = filter(None, (self.version, self.weak_version))
        version = next((each for each in versions if self.length or each.endswith('"')), None)
        if version is None:
            return None
        facts = ascii((public_part(self.url), self.length, version)).encode()
        with open(self.file, "rb") as stream:
            return hashlib.sha256(facts + stream.read(_FINGERPRINT_BYTES)).hexdigest()


def _length_of(response: requests.Response) -> int | None:
    """HTTP says to ignore the stated length of a chunked reply."""
    stated = response.headers.get("Content-Length", "")
    return int(stated) if stated.isdecimal() and not response.raw.chunked else None


def _version_of(response: requests.Response) -> str | None:
    """Return the ETag, or else the date. A weak ETag does not vouch for the bytes."""
    if _is_encoded(response):  # A range would count other bytes than those in our file.
        return None
    tag = response.headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified")


def _is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity").lower() != "identity"
