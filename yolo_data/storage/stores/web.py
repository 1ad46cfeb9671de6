"""A web server, whose folders are its index pages.

fsspec's own driver reports any failure as a missing file, and takes a whole file for the range that
it asked for. Either would lose data here without a word.
"""

from __future__ import annotations

import errno
import os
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
    is_plain,
)
from yolo_data.storage.stores.protocol import (
    Entry,
    failure,
    failure_of_status,
    failure_of_tls,
    stamp_from_version,
)

CONNECTIONS = 128
_TIMEOUT = urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENCE_SECONDS)
_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=5)
_MOST_SKIPPED_BYTES = 2**24
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "SSL_CERT_FILE")


class WebStore:
    """urllib3 deals with proxies, redirects and failures. While there are none, it is bypassed."""

    def __init__(self, url: str, uses_netrc: bool = True) -> None:
        bundle = next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)
        options: Any = {
            "maxsize": CONNECTIONS,
            "ca_certs": bundle or requests.utils.DEFAULT_CA_BUNDLE_PATH,
        }
        self._pool = urllib3.PoolManager(**options)
        self._direct: DirectClient | None = DirectClient(url, options["ca_certs"])
        self._was_plain = False  # Whether urllib3's last read was one that `_direct` could make.
        if proxy := requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url)):
            login = _login(requests.utils.get_auth_from_url(proxy), "proxy_basic_auth")
            proxy = requests.utils.prepend_scheme_if_needed(proxy, "http")
            self._pool = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
            self._direct = None
        in_netrc = requests.utils.get_netrc_auth(url) if uses_netrc else None
        login = _login(in_netrc or requests.utils.get_auth_from_url(url), "basic_auth")
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "yolo_data", **login}

    def entries(self, folder: str) -> dict[str, Entry]:
        address = _address(folder) + "/"
        with self._reply("GET", address) as reply:
            is_page = "html" in reply.headers.get("Content-Type", "")
            page = reply.read().decode(errors="replace") if is_page else ""
        entries = {}
        for link in _Links(page).found:
            target = unquote(urljoin(address, link), errors="surrogateescape")
            name = target[len(folder) + 1 :] if target.startswith(folder + "/") else ""
            if "?" not in link and "#" not in link and name.strip("./") and "/" not in name[:-1]:
                entries[name.rstrip("/")] = Entry(is_folder=name.endswith("/"))
        if not entries:
            raise failure(errno.ENOENT, "the server lists no files there")
        return entries

    def entry(self, url: str) -> Entry:
        address = _address(url)
        with self._reply("HEAD", address) as reply:
            reply.read()
            if "html" in reply.headers.get("Content-Type", "") and not address.endswith(".html"):
                return Entry(is_folder=True)
            size = reply.headers.get("Content-Length", "")
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        return Entry(False, stamp_from_version(int(size) if size.isdecimal() else 0, version))

    def read(self, url: str, start: int, length: int | None) -> bytes:
        wanted = {} if length is None else {"Range": f"bytes={start}-{start + length - 1}"}
        address = _address(url)
        if self._direct and self._was_plain:
            body = self._direct.get(address, {**self._headers, **wanted})
            if body is not None:
                return body
        self._was_plain = False
        with self._reply("GET", address, wanted) as reply:
            is_redirected = bool(reply.retries.history)
            self._was_plain = (
                is_plain(reply.status, reply.headers, bool(wanted)) and not is_redirected
            )
            if reply.status == PAST_THE_END:
                return b""
            if length is None or reply.status == 206:
                return bytes(reply.read())
            if start > _MOST_SKIPPED_BYTES:
                raise failure(errno.EACCES, "the server cannot send a part of a file")
            content = bytes(reply.read(start + length))
            if len(content) < start + length and reply.length_remaining:
                raise failure(errno.EIO, "the transfer was cut short")
            return content[start:]

    @contextmanager
    def _reply(self, method: str, address: str, headers: Any = ()) -> Iterator[Any]:
        try:
            reply = self._pool.request(
                method,
                address,
                headers={**self._headers, **dict(headers)},
                timeout=_TIMEOUT,
                retries=_ONLY_REDIRECTS,
                preload_content=False,
                enforce_content_length=True,
            )
            try:
                if reply.status >= 300 and reply.status != PAST_THE_END:
                    reason = f"the server answered {reply.status} {reply.reason}"
                    raise failure_of_status(reply.status, reason)
                yield reply
            finally:
                reply.close()  # A reply that was read to its end has given its connection back.
                reply.release_conn()
        except urllib3.exceptions.HTTPError as error:  # Its text would repeat the whole address.
            if lasting := failure_of_tls(str(error)):
                raise lasting from None
            kind = type(getattr(error, "reason", None) or error).__name__
            number = errno.EACCES if isinstance(error, ValueError) else errno.EIO
            raise failure(number, f"the request failed ({kind})") from None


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


def _login(pair: tuple[str, str] | None, kind: str) -> dict[str, str]:
    options: Any = {kind: ":".join(pair)} if pair and any(pair) else {}
    return urllib3.make_headers(**options)
