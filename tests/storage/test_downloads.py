"""Downloads that are cut, and URLs that are signed afresh. The server is on loopback."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from tests.storage.archives import DATE, content_at, tar_of, unpack
from yolo_data import DataError
from yolo_data.cli import main
from yolo_data.storage.archives import download
from yolo_data.storage.retries import Retrier

CONTENT, OTHER = (np.random.default_rng(seed).bytes(1_500_000) for seed in range(2))


@pytest.fixture
def server(server):
    server.body = CONTENT
    return server


def fetched(server, tmp_path):
    download.download(server.url, tmp_path / "file", Retrier(1))
    return (tmp_path / "file").read_bytes()


@pytest.mark.parametrize(
    "headers",
    [{"ETag": '"1"'}, {"Last-Modified": DATE}, {"ETag": '"1"', "Transfer-Encoding": "chunked"}],
)
def test_a_download_resumes_for_as_long_as_it_advances(server, tmp_path, headers):
    server.headers, server.most_sent = headers, 200_000
    assert fetched(server, tmp_path) == CONTENT
    assert len(server.starts) > 7 and server.starts == sorted(set(server.starts))


@pytest.mark.parametrize(
    "change",
    [
        {"has_ranges": False},
        {"body": OTHER, "headers": {"ETag": '"2"'}},
        {"body": OTHER, "headers": {"ETag": '"2"'}, "ignores_if_range": True},
        {"body": OTHER[:1000], "headers": {"ETag": '"2"'}, "ignores_if_range": True},
        {"body": OTHER[:-1]},
    ],
)
def test_a_download_starts_again_if_it_cannot_resume(server, tmp_path, change):
    server.most_sent, server.changes = 200_000, {1: {"most_sent": None, **change}}
    assert fetched(server, tmp_path) == server.body


@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"1"'}, {"ETag": '"1"'}])
def test_a_download_that_gets_no_further_ends(server, tmp_path, clock, headers):
    server.headers, server.most_sent = headers, 200_000
    server.has_ranges = headers != {"ETag": '"1"'}
    with pytest.raises(DataError, match="cut short"):
        fetched(server, tmp_path)
    assert set(server.starts) == {0} and len(server.starts) > 3 and clock.now == pytest.approx(1)


class SharedLinkHandler(BaseHTTPRequestHandler):
    """`/link` sets a cookie and redirects to the server's `target`. `/file` needs that cookie."""

    def do_GET(self):
        self.server.seen.append((self.headers["Authorization"], self.headers["Cookie"]))
        if self.path == "/link":
            self.send_response(302)
            self.send_header("Set-Cookie", "pass=1")
            self.send_header("Location", self.server.target)
        else:
            self.send_response(200 if self.headers["Cookie"] else 403)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *arguments):
        pass


def test_a_redirect_keeps_its_cookie_but_a_login_stays_with_its_server(start_server, tmp_path):
    first, second = start_server(SharedLinkHandler), start_server(SharedLinkHandler)
    first.seen, second.seen = [], []
    first.url = first.url.replace("//", "//me:word@") + "/link"
    for first.target in ("/file", f"{second.url}/file"):
        assert fetched(first, tmp_path) == b"ok"
    assert {login for login, _ in first.seen} == {"Basic bWU6d29yZA=="}
    assert [login for login, _ in second.seen] == [None]


@pytest.mark.parametrize(
    ("target", "message"), [("/link", "redirects too often"), ("file:///a", "not lead to a web")]
)
def test_redirects_that_lead_to_no_file_are_refused(start_server, tmp_path, target, message):
    server = start_server(SharedLinkHandler)
    server.url, server.target, server.seen = f"{server.url}/link", target, []
    with pytest.raises(DataError, match=message):
        fetched(server, tmp_path)


@pytest.mark.parametrize("headers", [{}, {"Transfer-Encoding": "chunked"}])
def test_a_compressed_reply_is_expanded(server, tmp_path, headers):
    server.body, server.headers = gzip.compress(CONTENT), {"Content-Encoding": "gzip", **headers}
    assert fetched(server, tmp_path) == CONTENT


def test_a_chunked_reply_may_also_state_a_length(server, tmp_path):
    server.headers = {"Transfer-Encoding": "chunked"}
    assert fetched(server, tmp_path) == CONTENT and server.starts == [0]


@pytest.mark.parametrize("size", [10, len(CONTENT)])
@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": DATE}])
def test_a_freshly_signed_url_finds_the_same_folder(server, cache, capsys, headers, size):
    server.body, server.headers = tar_of({"a": CONTENT[:size]}), headers
    server.changes = {1: {"most_sent": 1_200_000}}  # Later requests cannot get all of it.
    urls = [f"{server.url}?key=secret{number}" for number in range(3)]
    urls.append(server.url.replace("//", "//user:secret@"))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda url: unpack(url, cache), urls))
    assert {unpack(url, cache) for url in urls} == {folder}
    assert server.starts == [0] * 8
    for path in cache.rglob("*"):
        assert b"secret" not in bytes(path) + (path.read_bytes() if path.is_file() else b"")
    assert main(["cache", "list"]) == 0 and "Found 1 caches" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and not Path(folder).exists()


@pytest.mark.parametrize(
    ("headers", "other_headers", "other"),
    [
        ({"ETag": '"1"'}, {"ETag": '"1"'}, OTHER),
        ({"ETag": '"1"'}, {"ETag": '"1"'}, CONTENT + OTHER),
        ({"ETag": '"1"'}, {"ETag": '"2"'}, CONTENT[:-1] + b"?"),
        ({}, {}, CONTENT[:-1] + b"?"),
    ],
    ids=["start", "length", "version", "no version"],
)
def test_queries_that_give_different_files_stay_apart(server, cache, headers, other_headers, other):
    first = {"body": tar_of({"a": CONTENT}), "headers": headers}
    second = {"body": tar_of({"a": other}), "headers": other_headers}
    server.changes = dict(enumerate([first, second] * 2))
    for _ in range(2):
        assert content_at(f"{server.url}?id=1", cache) == CONTENT
        assert content_at(f"{server.url}?id=2", cache) == other


def test_clearing_the_cache_forgets_which_urls_were_alike(server, cache):
    first, second = f"{server.url}?id=1", f"{server.url}?id=2"
    server.body = tar_of({"a": b"old"})
    assert unpack(first, cache) == unpack(second, cache)
    assert main(["cache", "clear"]) == 0
    server.changes = {2: {"body": tar_of({"a": b"new"})}, 3: {"body": server.body}}
    assert [content_at(url, cache) for url in (first, second)] == [b"new", b"old"]


@pytest.mark.parametrize(
    "url",
    ["http://host?to=a@b&key=secret", "http://me:se?cr#et@host", "http://me:a@secret@host#secret"],
)
def test_no_secret_is_public(url):
    assert download.public_part(url) == "http://host"
