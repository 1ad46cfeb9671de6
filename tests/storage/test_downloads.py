"""Downloads that are cut, and URLs that are signed afresh. The server is on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.storage.test_tars import tar_of
from yolo_data import DataError
from yolo_data.cli import main
from yolo_data.storage.archives import download, unpacked

CONTENT, OTHER = (np.random.default_rng(seed).bytes(1_500_000) for seed in range(2))
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        vars(server).update(server.changes.pop(len(server.starts), {}))
        body, start = server.body, 0
        is_same = self.headers["If-Range"] in server.headers.values() or server.ignores_if_range
        if self.headers["Range"] and is_same and server.has_ranges:
            start = int(self.headers["Range"][len("bytes=") : -1])
        server.starts.append(start)
        self.send_response(416 if start >= len(body) else 206 if start else 200)
        headers = {"Content-Length": max(len(body) - start, 0), **server.headers}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        sent = body[start:][: server.most_sent]
        if "Transfer-Encoding" in headers:
            pieces = [sent[at : at + 50_000] for at in range(0, len(sent), 50_000)]
            pieces += [b""] * (start + len(sent) == len(body))
            sent = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
        with suppress(ConnectionError):  # The client leaves once it knows the file.
            self.wfile.write(sent)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url = f"http://127.0.0.1:{running.server_port}/export"
        running.body, running.headers, running.most_sent = CONTENT, {"ETag": '"1"'}, None
        running.has_ranges, running.ignores_if_range = True, False
        running.starts, running.changes = [], {}  # Changes are by the number of the request.
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def fetched(server, tmp_path):
    download.download(server.url, tmp_path / "file")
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
def test_a_download_that_gets_no_further_ends(server, tmp_path, headers):
    server.headers, server.most_sent = headers, 200_000
    server.has_ranges = headers != {"ETag": '"1"'}
    with pytest.raises(DataError, match="cut short"):
        fetched(server, tmp_path)
    assert server.starts == [0] * 3


def test_a_chunked_reply_may_also_state_a_length(server, tmp_path):
    server.headers = {"Transfer-Encoding": "chunked"}
    assert fetched(server, tmp_path) == CONTENT and server.starts == [0]


def content_at(url, cache):
    return Path(unpacked(url, cache), "a").read_bytes()


@pytest.mark.parametrize("size", [10, len(CONTENT)])
@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": DATE}])
def test_a_freshly_signed_url_finds_the_same_folder(server, cache, capsys, headers, size):
    server.body, server.headers = tar_of({"a": CONTENT[:size]}), headers
    server.changes = {1: {"most_sent": 1_200_000}}  # Later requests cannot get all of it.
    urls = [f"{server.url}?key=secret{number}" for number in range(3)]
    urls.append(server.url.replace("//", "//user:secret@"))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda url: unpacked(url, cache), urls))
    assert {unpacked(url, cache) for url in urls} == {folder}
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
    assert unpacked(first, cache) == unpacked(second, cache)
    assert main(["cache", "clear"]) == 0
    server.changes = {2: {"body": tar_of({"a": b"new"})}, 3: {"body": server.body}}
    assert [content_at(url, cache) for url in (first, second)] == [b"new", b"old"]


@pytest.mark.parametrize(
    "url",
    ["http://host?to=a@b&key=secret", "http://me:se?cr#et@host", "http://me:a@secret@host#secret"],
)
def test_no_secret_is_public(url):
    assert download.public_part(url) == "http://host"
