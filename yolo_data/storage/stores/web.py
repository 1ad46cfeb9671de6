"""A web server, whose folders are its index pages.

fsspec's own driver reports any failure as a missing file, and takes a whole file for the range that
it asked for. Either would lose data here without a word.
"""

from __future__ import annotations

import errno
import hashlib
from contextlib import contextmanager
from html.parser import HTMLParser
from typing import Any, Iterator
from urllib.parse import quote, unquote, urljoin

import requests.utils
import urllib3

from yolo_data.storage.paths import Link, top_of
from yolo_data.storage.stores.direct import (
    CONNECT_SECONDS,
    PAST_THE_END,
    SILENCE_SECONDS,
    DirectClient,
    file_size_in,
    is_plain,
    is_short_of_its_range,
    marks_its_end,
)
from yolo_data.storage.stores.network import Certificates, connection_pool, login_header, proxy_for
from yolo_data.storage.stores.protocol import (
    Entry,
    failure,
    failure_of_status,
    failure_of_tls,
    stamp_from_version,
)

_TIMEOUT = urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENCE_SECONDS)
# Left alone, urllib3 would also sleep for as long as a Retry-After header says.
_ONLY_REDIRECTS = urllib3.Retry(
    total=None, connect=False, read=False, other=0, redirect=5, respect_retry_after_header=False
)
_MOST_SKIPPED_BYTES = _MOST_HASHED_BYTES = 2**24


class WebStore:
    """urllib3 deals with proxies, redirects and failures. While there are none, it is bypassed.

    `headers` go with each request. Without them, the login comes from `~/.netrc` or the URL.
    """

    def __init__(
        self,
        url: str,
        headers: dict[str, str] | None = None,
        certificates: Certificates | None = None,
    ) -> None:
        proxy, self._certificates = proxy_for(url), certificates or Certificates.from_environment()
        self._pool = connection_pool(proxy, self._certificates)
        self._direct = None if proxy else DirectClient(url, self._certificates)
        self._was_plain = False  # Whether urllib3's last read was one that `_direct` could make.
        if headers is None:
            login = requests.utils.get_netrc_auth(url) or requests.utils.get_auth_from_url(url)
            headers = login_header(login, "basic_auth")
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "yolo_data", **headers}

    def entries(self, folder: str) -> dict[str, Entry]:
        address = _address(folder) + "/"
        with self._reply("GET", address) as reply:
            is_page = "html" in reply.headers.get("Content-Type", "")
            page = bytes(reply.read()) if is_page else b""
        if is_page and not marks_its_end(reply.headers) and b"</html>" not in page.lower():
            self._check_is_whole(address, page, 0, None)
        entries = {}
        for link in _Links(page.decode(errors="replace")).found:
            target = unquote(urljoin(address, link), errors="surrogateescape")
            name = target[len(folder) + 1 :] if target.startswith(folder + "/") else ""
            if "?" not in link and "#" not in link and name.strip("./") and "/" not in name[:-1]:
                entries[name.rstrip("/")] = Entry(is_folder=name.endswith("/"))
        if not entries:
            raise failure(errno.ENOENT, "the server lists no files there")
        return entries

    def entry(self, url: str) -> Entry:
        address = _address(url)
        headers = self._head(address)
        if "html" in headers.get("Content-Type", "") and not address.endswith(".html"):
            return Entry(is_folder=True)
        size, version = _size_in(headers), headers.get("ETag") or headers.get("Last-Modified")
        if (size is None or not version) and (size or 0) < _MOST_HASHED_BYTES:
            # Only its content can tell whether a label was edited since the last scan.
            content = self.read(url, 0, _MOST_HASHED_BYTES)
            if len(content) < _MOST_HASHED_BYTES:
                size, version = len(content), version or hashlib.sha256(content).hexdigest()
        return Entry(False, stamp_from_version(size or 0, version))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        address = _address(url)
        if self._direct and self._was_plain:
            body = self._direct.get(address, {**self._headers, **_range_header(start, length)})
            if body is not None:
                return body
        content, is_surely_whole = self._fetch(address, start, length)
        if not is_surely_whole:
            self._check_is_whole(address, content, start, length)
        return content

    def redirect_to_another_host(self, url: str) -> Link | None:
        address = _address(url)
        with self._reply("HEAD", address, follows_redirects=False) as reply:
            reply.read()
        target = urljoin(address, reply.get_redirect_location() or address)
        return None if top_of(target) == top_of(address) else Link(target)

    def _fetch(self, address: str, start: int, length: int | None) -> tuple[bytes, bool]:
        """Return some bytes, and whether the reply itself shows that none are missing."""
        wanted, self._was_plain = _range_header(start, length), False
        with self._reply("GET", address, wanted) as reply:
            is_redirected = bool(reply.retries.history)
            self._was_plain = (
                is_plain(reply.status, reply.headers, bool(wanted)) and not is_redirected
            )
            if reply.status == PAST_THE_END:
                return b"", True
            if length is None or reply.status == 206:
                content = bytes(reply.read())
                if is_short_of_its_range(len(content), wanted, reply.headers):
                    raise _cut_short()
            else:
                content = _part_of_whole_file(reply, start, length)
        is_measured = marks_its_end(reply.headers) or file_size_in(reply.headers) is not None
        return content, is_measured or len(content) == length

    def _check_is_whole(self, address: str, content: bytes, start: int, length: int | None) -> None:
        """Compare with the file's size. If the server states none, a second reply must agree."""
        try:
            size = _size_in(self._head(address))
        except (PermissionError, FileNotFoundError):  # A signed link allows only GET.
            size = None
        if size is None:
            ends_before_the_range = start > 0 and not content
            again, _ = self._fetch(address, start, length)
            is_cut = ends_before_the_range or again != content
        else:
            is_cut = start + len(content) < size
        if is_cut:
            raise _cut_short()

    def _head(self, address: str) -> Any:
        with self._reply("HEAD", address) as reply:
            reply.read()
            return reply.headers

    @contextmanager
    def _reply(
        self, method: str, address: str, headers: Any = (), follows_redirects: bool = True
    ) -> Iterator[Any]:
        try:
            reply = self._pool.request(
                method,
                address,
                headers={**self._headers, **dict(headers)},
                timeout=_TIMEOUT,
                retries=_ONLY_REDIRECTS,
                redirect=follows_redirects,
                preload_content=False,
                enforce_content_length=True,
            )
            try:
                lowest_failure = 300 if follows_redirects else 400
                if reply.status >= lowest_failure and reply.status != PAST_THE_END:
                    reason = f"the server answered {reply.status} {reply.reason}"
                    raise failure_of_status(reply.status, reason, reply.headers)
                yield reply
            finally:
                reply.close()  # A reply that was read to its end has given its connection back.
                reply.release_conn()
        except urllib3.exceptions.HTTPError as error:  # Its text would repeat the whole address.
            if lasting := failure_of_tls(str(error)):
                raise lasting from None
            cause = getattr(error, "reason", None) or error
            if isinstance(cause, urllib3.exceptions.SSLError):
                self._certificates.context()  # It raises if the fault lies with them.
            number = errno.EACCES if isinstance(error, ValueError) else errno.EIO
            raise failure(number, f"the request failed ({type(cause).__name__})") from None


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [link for name, link in attrs if (tag, name) == ("a", "href") and link]


def _address(url: str) -> str:
    top = top_of(url)
    return url if isinstance(url, Link) else top + quote(url[len(top) :], errors="surrogateescape")


def _range_header(start: int, length: int | None) -> dict[str, str]:
    return {} if length is None else {"Range": f"bytes={start}-{start + length - 1}"}


def _part_of_whole_file(reply: Any, start: int, length: int) -> bytes:
    """Cut a range from the reply of a server that ignores ranges."""
    if start > _MOST_SKIPPED_BYTES:
        raise failure(errno.EACCES, "the server cannot send a part of a file")
    content = bytes(reply.read(start + length))
    if len(content) < start + length and reply.length_remaining:
        raise _cut_short()
    return content[start:]


def _size_in(headers: Any) -> int | None:
    """The length of a compressed reply is not that of its file."""
    stated = headers.get("Content-Length", "")
    return int(stated) if stated.isdecimal() and "Content-Encoding" not in headers else None


def _cut_short() -> OSError:
    return failure(errno.EIO, "the transfer was cut short")
