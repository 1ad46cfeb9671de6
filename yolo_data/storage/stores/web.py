"""The package's HTTP client, and a web server as a store whose folders are its index pages.

fsspec's own driver reports any failure as a missing file, and takes a whole file for the range that
it asked for. Either would lose data here without a word.
"""

from __future__ import annotations

import errno
import hashlib
import http.client
import importlib
import os
import re
import socket
import ssl
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from html.parser import HTMLParser
from typing import Any, Iterator
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests.utils
import urllib3

from yolo_data.errors import StorageError
from yolo_data.storage.paths import Link, top_of
from yolo_data.storage.retries import NoConnectionError
from yolo_data.storage.stores.protocol import (
    Entry,
    RefusalError,
    failure,
    failure_of_status,
    stamp_from_version,
)

CONNECTIONS = 128
_NOT_TLS = "WRONG_VERSION_NUMBER"  # OpenSSL's code for a reply that is not TLS.
_NO_CONNECTION = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "SSL_CERT_FILE")
_CONNECT_SECONDS, _SILENCE_SECONDS = 5, 15
_TIMEOUT = urllib3.Timeout(connect=_CONNECT_SECONDS, read=_SILENCE_SECONDS)
# Left alone, urllib3 would also sleep for as long as a Retry-After header says.
_ONLY_REDIRECTS = urllib3.Retry(
    total=None, connect=False, read=False, other=0, redirect=5, respect_retry_after_header=False
)
_MOST_SKIPPED_BYTES = _MOST_HASHED_BYTES = 2**24
PARTIAL_CONTENT = 206
PAST_THE_END = 416  # The status for a range that starts after a file's last byte.
_ASKED_RANGE = re.compile(r"bytes=(\d+)-(\d+)")
_SENT_RANGE = re.compile(r"bytes \d+-\d+/(\d+)")


class WebStore:
    """A Store for one host, which also makes the requests of downloads, S3 and the Hub.

    urllib3 deals with proxies, redirects and failures. While there are none, it is bypassed.

    `headers` go with each request. Without them, the login comes from `~/.netrc` or the URL.
    """

    def __init__(
        self,
        url: str,
        headers: dict[str, str] | None = None,
        certificates: Certificates | None = None,
    ) -> None:
        proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
        self._certificates = certificates or Certificates.from_environment()
        self._pool = _connection_pool(proxy, self._certificates)
        self._direct = None if proxy else _DirectClient(url, self._certificates)
        self._was_plain = False  # Whether urllib3's last read was one that `_direct` could make.
        if headers is None:
            login = requests.utils.get_netrc_auth(url) or requests.utils.get_auth_from_url(url)
            headers = _login_header(login, "basic_auth")
        self._headers = {"Accept-Encoding": "identity", "User-Agent": "yolo_data", **headers}

    def entries(self, folder: str) -> dict[str, Entry]:
        address = _address(folder) + "/"
        with self.reply("GET", address) as reply:
            is_page = "html" in reply.headers.get("Content-Type", "")
            page = bytes(reply.read()) if is_page else b""
        if is_page and not _marks_its_end(reply.headers) and b"</html>" not in page.lower():
            self._check_is_whole(address, page, 0, None)
        entries = {}
        for link in _Links(page.decode(errors="replace")).found:
            target = unquote(urljoin(address, link), errors="surrogateescape")
            if "?" in link or "#" in link or not target.startswith(folder + "/"):
                continue
            name = target[len(folder) + 1 :]
            if name.strip("./") and "/" not in name[:-1]:  # It lies directly in the folder.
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

    @contextmanager
    def reply(
        self,
        method: str,
        address: str,
        headers: dict[str, str] | None = None,
        *,
        follows_redirects: bool = True,
        seconds: float | None = None,
    ) -> Iterator[Any]:
        """Make one request, and give urllib3's reply. Any failure becomes an OSError.

        `seconds` replaces the usual timeouts for connecting and for each silence.
        """
        try:
            reply = self._pool.request(
                method,
                address,
                headers={**self._headers, **(headers or {})},
                timeout=seconds or _TIMEOUT,
                retries=_ONLY_REDIRECTS,
                redirect=follows_redirects,
                preload_content=False,
                enforce_content_length=True,
            )
            try:
                is_past_the_end = reply.status == PAST_THE_END and "Range" in (headers or {})
                is_redirect = not follows_redirects and reply.get_redirect_location()
                if reply.status >= 300 and not is_past_the_end and not is_redirect:
                    reason = f"the server answered {reply.status} {reply.reason}"
                    raise failure_of_status(reply.status, reason, reply.headers)
                yield reply
            except urllib3.exceptions.ProtocolError:
                raise _cut_short() from None
            finally:
                reply.close()  # A reply that was read to its end has given its connection back.
                reply.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise self._failure_of(error) from None

    def redirect_to_another_host(self, url: str) -> Link | None:
        address = _address(url)
        with self.reply("HEAD", address, follows_redirects=False) as reply:
            reply.read()
        target = urljoin(address, reply.get_redirect_location() or address)
        return None if top_of(target) == top_of(address) else Link(target)

    def _fetch(self, address: str, start: int, length: int | None) -> tuple[bytes, bool]:
        """Return some bytes, and whether the reply itself shows that none are missing."""
        wanted = _range_header(start, length)
        self._was_plain = False
        with self.reply("GET", address, wanted) as reply:
            is_redirected = bool(reply.retries.history)
            self._was_plain = (
                _is_plain(reply.status, reply.headers, bool(wanted)) and not is_redirected
            )
            if reply.status == PAST_THE_END:
                return b"", True
            if length is None or reply.status == PARTIAL_CONTENT:
                content = bytes(reply.read())
                if _is_short_of_its_range(len(content), wanted, reply.headers):
                    raise _cut_short()
            else:
                content = _part_of_whole_file(reply, start, length)
        is_measured = _marks_its_end(reply.headers) or _file_size_in(reply.headers) is not None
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

    def _failure_of(self, error: Exception) -> OSError:
        if no_connection := failure_to_connect(error):
            return no_connection
        cause = getattr(error, "reason", None) or error
        if isinstance(cause, urllib3.exceptions.SSLError):
            self._certificates.context()  # It raises if the fault lies with our certificates.
        reason = f"the request failed ({type(cause).__name__})"  # Its text has the whole address.
        return RefusalError(reason) if isinstance(error, ValueError) else failure(errno.EIO, reason)

    def _head(self, address: str) -> Any:
        with self.reply("HEAD", address) as reply:
            reply.read()
            return reply.headers


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found += [link for name, link in attrs if name == "href" and link]


def _address(url: str) -> str:
    top = top_of(url)
    return url if isinstance(url, Link) else top + quote(url[len(top) :], errors="surrogateescape")


def _range_header(start: int, length: int | None) -> dict[str, str]:
    return {} if length is None else {"Range": f"bytes={start}-{start + length - 1}"}


def _part_of_whole_file(reply: Any, start: int, length: int) -> bytes:
    """Cut a range from the reply of a server that ignores ranges."""
    if start > _MOST_SKIPPED_BYTES:
        raise RefusalError("the server cannot send a part of a file")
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


def _is_plain(status: int, headers: Any, has_range: bool) -> bool:
    """Say whether a reply's body is just the bytes that were asked for."""
    expected = (PARTIAL_CONTENT, PAST_THE_END) if has_range else (200,)
    return status in expected and "Content-Encoding" not in headers and _marks_its_end(headers)


def _marks_its_end(headers: Any) -> bool:
    """Any other body ends with its connection, so that one which is cut looks whole."""
    return "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "").lower()


def _file_size_in(headers: Any) -> int | None:
    """Return the size of the whole file, if a partial reply states it."""
    sent = _SENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return int(sent[1]) if sent else None


def _is_short_of_its_range(count: int, request_headers: Any, reply_headers: Any) -> bool:
    """Say whether the file has more of the range than the `count` bytes that came."""
    asked = _ASKED_RANGE.fullmatch(request_headers.get("Range", ""))
    size = _file_size_in(reply_headers)
    if not asked or size is None:
        return False
    return int(asked[1]) + count < min(int(asked[2]) + 1, size)


class _DirectClient:
    """Makes the common request with `http.client` alone, for a third of urllib3's processor time.

    It keeps connections to one host, without a proxy. Any thread may use it.
    """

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
                connection.sock.settimeout(_SILENCE_SECONDS)
            connection.request("GET", target, headers=headers)
            with connection.getresponse() as reply:
                if not _is_plain(reply.status, reply.headers, "Range" in headers):
                    return None
                body = reply.read()
            is_reusable = True
            if _is_short_of_its_range(len(body), headers, reply.headers):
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
            return http.client.HTTPSConnection(host, timeout=_CONNECT_SECONDS, context=self._tls)
        return http.client.HTTPConnection(host, timeout=_CONNECT_SECONDS)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._certificates.context()


def _close_all(connections: deque[http.client.HTTPConnection]) -> None:
    for connection in list(connections):
        connection.close()


@dataclass(frozen=True)
class Certificates:
    """The authorities to trust: a PEM file, or a folder that `openssl rehash` has prepared."""

    path: str = requests.utils.DEFAULT_CA_BUNDLE_PATH
    setting: str = "certifi"  # What chose the path, for a message.

    @classmethod
    def from_environment(cls) -> Certificates:
        for name in _CERTIFICATE_VARIABLES:
            if os.environ.get(name):
                return cls(os.environ[name], name)
        return cls()

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def context(self) -> ssl.SSLContext:
        """Raises StorageError if they cannot be loaded, since waiting does not cure that."""
        if self.is_folder:
            return ssl.create_default_context(capath=self.path)
        try:
            return ssl.create_default_context(cafile=self.path)
        except OSError as error:
            cause = "it is not in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise StorageError(
                f"{self.setting} names {self.path}, which gives no certificates: {cause}. "
                "Set it to a PEM file of the authorities that you trust."
            ) from None


def failure_to_connect(error: BaseException) -> OSError | None:
    """Find, among an error's causes, why no connection was made. Waiting cures no fault of TLS."""
    causes = [error]
    for cause in causes:  # The list grows as it is walked.
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RefusalError("the server's certificate is not trusted")
        if isinstance(cause, ssl.SSLError) and getattr(cause, "reason", "") == _NOT_TLS:
            return RefusalError("the server speaks plain HTTP, not HTTPS")
        if isinstance(cause, socket.gaierror):
            return NoConnectionError(errno.EIO, "the host's name was not found")
        if isinstance(cause, OSError) and cause.errno in _NO_CONNECTION:
            return NoConnectionError(errno.EIO, os.strerror(cause.errno).lower())
        for inner in (cause.__cause__, cause.__context__, *cause.args):
            if isinstance(inner, BaseException) and not any(inner is each for each in causes):
                causes.append(inner)
    if any(isinstance(cause, urllib3.exceptions.ProxyError) for cause in causes):
        return NoConnectionError(errno.EIO, "the proxy made no connection to the server")
    return None


def is_socks(proxy: str) -> bool:
    return proxy.lower().startswith("socks")


def _connection_pool(proxy: str | None, certificates: Certificates) -> urllib3.PoolManager:
    """Raises StorageError for a proxy that cannot be used. No message shows its password."""
    trust = "ca_cert_dir" if certificates.is_folder else "ca_certs"
    options: Any = {"maxsize": CONNECTIONS, trust: certificates.path}
    if not proxy:
        return urllib3.PoolManager(**options)
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    try:
        login = requests.utils.get_auth_from_url(proxy)
        if is_socks(proxy):
            return _socks_manager()(proxy, *login, **options)
        headers = _login_header(login, "proxy_basic_auth")
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    except StorageError:
        raise
    except ValueError:
        raise StorageError(
            "The proxy in https_proxy, http_proxy or all_proxy is not an HTTP or SOCKS address. "
            "Correct it, or name the store's host in no_proxy."
        ) from None


def _login_header(login: tuple[str, str] | None, kind: str) -> dict[str, str]:
    """`kind` is urllib3's keyword: `basic_auth` or `proxy_basic_auth`."""
    options: Any = {kind: ":".join(login)} if login and any(login) else {}
    return urllib3.make_headers(**options)


def _socks_manager() -> Any:
    try:
        importlib.import_module("socks")  # Without it, urllib3 would warn as well as raise.
    except ImportError:
        raise StorageError(
            "The environment names a SOCKS proxy, which needs PySocks. Install it with: "
            "pip install PySocks. Or name the store's host in no_proxy."
        ) from None
    from urllib3.contrib.socks import SOCKSProxyManager

    return SOCKSProxyManager
