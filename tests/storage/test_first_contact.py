"""A server that was never reached is given up in seconds. One that has answered is waited for."""

import errno
import os
import socket

import pytest
import urllib3

from yolo_data import open_index
from yolo_data.errors import StorageError
from yolo_data.storage import stores
from yolo_data.storage.archives.download import download
from yolo_data.storage.files import Storage
from yolo_data.storage.retries import DEFAULT_SECONDS, NoConnectionError, Retrier
from yolo_data.storage.stores.web import failure_to_connect

PATHS = ["data.zip", "export?key=hush", "folder"]


@pytest.fixture(autouse=True)
def unknown_hosts(monkeypatch):
    """Stand in for the resolver. It knows only loopback, and not even that once it is in here."""

    def look_up(host, *arguments, **options):
        if host != "127.0.0.1" or host in unknown:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real_look_up(host, *arguments, **options)

    unknown, real_look_up = set(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(stores, "_stores", {})
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return unknown


@pytest.fixture
def closed_port():
    """A port that is bound, so that no other program takes it, but does not listen."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def assert_fails_soon(url, reason, clock):
    with pytest.raises(StorageError, match=reason) as caught:
        open_index(url)
    assert clock.now == pytest.approx(5)
    assert "hush" not in str(caught.value) and "storage_timeout" not in str(caught.value)


@pytest.mark.parametrize("path", PATHS)
def test_a_closed_port_fails_soon(closed_port, clock, path):
    assert_fails_soon(f"{closed_port}/{path}", "connection refused", clock)


@pytest.mark.parametrize("path", PATHS)
def test_a_mistyped_host_fails_soon(clock, path):
    assert_fails_soon(f"https://mistyped.invalid/{path}", "name was not found", clock)


@pytest.mark.parametrize("url", ["s3://bucket/data", "s3://bucket/data.zip"])
def test_a_closed_s3_endpoint_fails_soon(closed_port, clock, monkeypatch, url):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_port)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy-value")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    assert_fails_soon(url, f"Cannot reach .*{closed_port}", clock)


def test_a_refusal_that_follows_a_failed_connection_is_not_tried_again(tmp_path, driver, clock):
    def find_no_credentials(kind, path):
        raise PermissionError("no credentials") from ConnectionRefusedError(errno.ECONNREFUSED, "")

    driver.before = find_no_credentials
    with pytest.raises(StorageError, match="no credentials"):
        open_index(f"driver://local{tmp_path}")
    assert clock.now == 0


def test_a_tunnel_that_a_proxy_cannot_make_is_no_connection():
    error = urllib3.exceptions.ProxyError("Unable to connect", OSError("Tunnel connection failed"))
    assert isinstance(failure_to_connect(error), NoConnectionError)


def test_a_store_that_has_answered_is_waited_for(tmp_path, driver, clock, monkeypatch):
    def info_after_a_minute(self, path):
        if clock.now < 60:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return {"type": "file"}

    url = f"driver://local{tmp_path}"
    Storage().reach(url)
    monkeypatch.setattr(driver, "info", info_after_a_minute)
    Storage().reach(url)
    assert clock.now >= 60


def test_a_new_process_that_only_reads_waits_for_the_whole_timeout(closed_port, clock):
    with pytest.raises(StorageError, match="storage_timeout"):
        Storage().read(f"{closed_port}/a.jpg")
    assert clock.now == pytest.approx(DEFAULT_SECONDS)


def test_a_download_that_has_begun_outlasts_an_outage(server, clock, tmp_path, unknown_hosts):
    def lose_the_name_for_a_minute():
        server.most_sent = None
        if clock.now < 60:
            unknown_hosts.add("127.0.0.1")
        else:
            unknown_hosts.clear()

    server.body, server.most_sent = bytes(300_000), 200_000
    clock.on_sleep = lose_the_name_for_a_minute
    download(server.url, tmp_path / "file", Retrier())
    assert (tmp_path / "file").read_bytes() == server.body and clock.now >= 60
