import threading
from contextlib import ExitStack
from http.server import ThreadingHTTPServer

import pytest

from tests.storage.archives import DownloadHandler
from tests.storage.stores import driver, minio, s3, web  # noqa: F401
from yolo_data.storage import retries, stores


class Clock:
    """Stands in for the module `time`. Its `sleep` returns at once, and moves it on."""

    def __init__(self):
        self.now, self.on_sleep = 0.0, lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()


@pytest.fixture
def clock(monkeypatch):
    """Retries and renewals of credentials take no real time."""
    clock = Clock()
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(stores, "time", clock)
    return clock


@pytest.fixture
def start_server(monkeypatch):
    """Give a function that starts a server on loopback, which ends with the test."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(handler, tls=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        server.block_on_close, server.handle_error = False, lambda *arguments: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def server(start_server, clock):
    """Serves its `body` at any path."""
    server = start_server(DownloadHandler)
    server.url += "/export"
    server.body, server.headers, server.most_sent = b"", {"ETag": '"1"'}, None
    server.has_ranges, server.ignores_if_range = True, False
    server.starts, server.changes = [], {}  # Changes are by the number of the request.
    return server
