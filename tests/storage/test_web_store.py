"""A web server's files come the same, whether urllib3 or the direct client fetches them."""

import errno
import gzip
import ssl
import sys
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from tests.storage.stores import write_certificate
from yolo_data import DataError
from yolo_data.storage.files import Storage
from yolo_data.storage.paths import Link
from yolo_data.storage.stores import protocol
from yolo_data.storage.stores.web import WebStore

CONTENT = np.random.default_rng(0).bytes(5000)


class Seen(NamedTuple):
    path: str
    login: str
    port: int  # The client's, which tells its connections apart.


class Handler(BaseHTTPRequestHandler):
    """The last part of a path says how to answer."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.server.seen.append(
            Seen(self.path, self.headers["Authorization"], self.client_address[1])
        )
        name, status, body, headers = self.path.rpartition("/")[2], 200, CONTENT, {}
        if name.isdecimal():
            status, headers = int(name), {"Location": f"{self.server.elsewhere}/file"}
        elif name == "gzip":
            body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
        elif self.headers["Range"] and name != "whole":
            first, last = map(int, self.headers["Range"][len("bytes=") :].split("-"))
            part = body[first : last + 1]
            status, body = (206, part) if part else (416, b"It has no such range.")
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:100] if name == "cut" else body)
        self.close_connection = name in ("cut", "last")

    def log_message(self, *arguments):
        pass


class UnmeasuredHandler(Handler):
    """Its replies to GET have no Content-Length. The server's `cuts` are the lengths they get."""

    protocol_version = "HTTP/1.0"

    def do_GET(self):
        body, asked = self.server.content, self.headers["Range"]
        is_partial = asked and "ranges" in self.server.features
        self.send_response(206 if is_partial else 200)
        if is_partial:
            first, last = map(int, asked[len("bytes=") :].split("-"))
            size, body = len(body), body[first : last + 1]
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{size}")
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "text/plain")
        self.end_headers()
        self.wfile.write(body[: self.server.cuts.pop(0)] if self.server.cuts else body)

    def do_HEAD(self):
        self.send_response(200 if "head" in self.server.features else 403)
        if "size" in self.server.features:
            self.send_header("Content-Length", len(self.server.content))
        self.end_headers()


@pytest.fixture
def serve(start_server):
    def start(tls=None, handler=Handler):
        server = start_server(handler, tls)
        server.seen, server.elsewhere = [], ""
        return server

    return start


def warm_store(url):
    """Return a store that has gone over to the direct client."""
    store = WebStore(url)
    for _ in range(2):
        assert store.read(Link(f"{url}/file"), 0, None) == CONTENT
    return store


def test_plain_reads_share_one_connection_and_need_no_urllib3(serve):
    server, rng = serve(), np.random.default_rng(0)
    store = warm_store(server.url)
    store._pool = None
    for start, length in rng.integers(1, 6000, (40, 2)).tolist():
        assert store.read(f"{server.url}/a b é", start, length) == CONTENT[start : start + length]
    assert {seen.path for seen in server.seen[2:]} == {"/a%20b%20%C3%A9"}
    assert len({seen.port for seen in server.seen[1:]}) == 1


@pytest.mark.parametrize(
    ("name", "number"),
    [("404", errno.ENOENT), ("403", errno.EACCES), ("503", errno.EIO), ("cut", errno.EIO)],
)
def test_a_failure_keeps_its_meaning(serve, name, number):
    server = serve()
    store = warm_store(server.url)
    with pytest.raises(OSError) as raised:
        store.read(f"{server.url}/{name}", 0, None)
    assert raised.value.errno == number
    assert store.read(f"{server.url}/file", 0, None) == CONTENT


@pytest.mark.parametrize(("name", "length"), [("gzip", None), ("whole", 10), ("302", None)])
def test_a_server_whose_replies_are_not_plain_is_asked_twice_only_once(serve, name, length):
    server = serve()
    server.elsewhere, store = server.url, warm_store(server.url)
    for _ in range(3):
        assert store.read(f"{server.url}/{name}", 0, length) == CONTENT[:length]
    assert [seen.path for seen in server.seen].count(f"/{name}") == 4


def test_a_connection_that_the_server_has_dropped_costs_no_error(serve):
    server = serve()
    store = warm_store(server.url)
    for name in ("last", "file", "file"):
        assert store.read(f"{server.url}/{name}", 0, None) == CONTENT


def test_a_login_does_not_follow_a_redirect_to_another_server(serve):
    server, other = serve(), serve()
    server.elsewhere, url = other.url, server.url.replace("//", "//me:word@")
    assert warm_store(url).read(Link(f"{url}/302"), 0, None) == CONTENT
    assert {seen.login for seen in server.seen} == {"Basic bWU6d29yZA=="}
    assert [seen.login for seen in other.seen] == [None]


def test_a_proxy_is_never_bypassed(serve, monkeypatch):
    server, proxy = serve(), serve()
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)
    warm_store(server.url)
    assert not server.seen and [seen.path for seen in proxy.seen] == [f"{server.url}/file"] * 2


def test_both_clients_trust_only_the_chosen_certificates(serve, tmp_path, monkeypatch):
    server, certificate = tls_server(serve, tmp_path)
    address = f"{server.url}/file"
    wary = WebStore(address)
    assert wary._direct.get(address, {}) is None
    with pytest.raises(PermissionError, match="certificate is not trusted"):
        wary.read(address, 0, None)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert WebStore(address)._direct.get(address, {}) == CONTENT


def tls_server(serve, folder):
    certificate, key = write_certificate(folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return serve(tls), certificate


def test_a_folder_of_certificates_serves_both_clients(serve, tmp_path, monkeypatch):
    server, certificate = tls_server(serve, tmp_path / "certs")
    certificate.rename(tmp_path / "certs/b73728a5.0")  # OpenSSL's hash of the name CN=certs.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "certs"))
    assert warm_store(server.url)._direct.get(f"{server.url}/file", {}) == CONTENT


@pytest.mark.parametrize(("name", "cause"), [("lost.pem", "No such file"), ("key.pem", "PEM")])
def test_certificates_that_cannot_be_loaded_are_refused_at_once_and_only_for_https(
    serve, tmp_path, monkeypatch, name, cause
):
    server, _ = tls_server(serve, tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / name))
    with pytest.raises(DataError, match=f"^REQUESTS_CA_BUNDLE names .*{name}, .*: .*{cause}"):
        WebStore(server.url).read(f"{server.url}/file", 0, None)
    warm_store(serve().url)


@pytest.mark.parametrize(("scheme", "remedy"), [("socks5h", "install PySocks"), ("ftp", "Correct")])
def test_a_proxy_that_cannot_be_used_is_refused_at_once(serve, monkeypatch, scheme, remedy):
    server = serve()
    monkeypatch.setitem(sys.modules, "socks", None)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", server.url.replace("http://", f"{scheme}://me:hush@"))
    with pytest.raises(DataError, match=remedy) as caught:
        Storage().read(f"{server.url}/file")
    assert "hush" not in str(caught.value)


@pytest.fixture
def unmeasured(serve, clock):
    server = serve(handler=UnmeasuredHandler)
    server.content, server.cuts, server.features = CONTENT, [], "head"
    return server


@pytest.mark.parametrize("features", ["ranges head size", "head size", "ranges", "head", ""])
def test_a_cut_reply_without_a_length_is_tried_again(unmeasured, features):
    unmeasured.features = features
    for start, length in [(0, None), (0, 3000), (1000, 3000), (4000, 3000)] * 2:
        unmeasured.cuts = [0, 700, 700] if "size" in features else [0, 700, 800]
        expected = CONTENT[start:][:length]
        assert Storage().read(f"{unmeasured.url}/file", start, length) == expected


def test_a_cut_index_page_loses_no_files(unmeasured):
    unmeasured.content, unmeasured.cuts = b'<a href="a.jpg"></a><a href="b.jpg"></a>', [20]
    assert Storage().listing(f"{unmeasured.url}/images") == (["a.jpg", "b.jpg"], [])


@pytest.mark.parametrize("features", ["head size", "head"])
def test_an_edit_is_noticed_on_a_server_that_gives_no_etag_or_date(unmeasured, features):
    unmeasured.features, stamps = features, []
    for unmeasured.content in (b"0 .5 .5 .2 .2", b"0 .5 .5 .2 .2", b"1 .5 .5 .2 .2"):
        stamps.append(Storage().stamp_of(f"{unmeasured.url}/a.txt"))
    assert stamps[0] == stamps[1] != stamps[2] and stamps[0][0] == 13


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "70"}, 70),
        ({"Retry-After": "Thu, 01 Jan 1970 00:01:40 GMT"}, 60),
        ({"RateLimit": '"api";r=5;t=9, "resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=5;t=9', "Retry-After": "soon"}, None),
    ],
)
def test_a_rate_limit_lasts_as_long_as_the_reply_says(monkeypatch, headers, seconds):
    monkeypatch.setattr(protocol, "time", SimpleNamespace(time=lambda: 40))
    assert getattr(protocol.failure_of_status(429, "busy", headers), "seconds", None) == seconds
