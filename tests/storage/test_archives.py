"""Archives, from a server on loopback and from disk."""

import gc
import io
import os
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest import mock

import pytest

from tests.helpers import texture, write
from tests.reading import writers as formats
from tests.reading.writers import SPLITS, assert_holds
from tests.storage.archives import versions_in
from yolo_data import DataError, open_index
from yolo_data.cli import main
from yolo_data.storage.archives import download, opening
from yolo_data.support import limits


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script: one action for each request, and then the last one again."""

    def do_GET(self):
        self.server.requests += 1
        action, *later = self.server.script
        self.server.script = later or [action]
        if action == "stall":
            self.server.is_done.wait()
            return
        body = self.server.body
        self.send_response({"whole": 200, "cut": 200, "cut unseen": 200}.get(action, action))
        self.send_header("Location", "/moved")
        self.send_header("ETag", f'W/"{len(body)}"')
        if action != "cut unseen":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if "cut" in str(action) else body)

    def log_message(self, *arguments):
        pass


def packed(tmp_path, kind):
    formats.ultralytics(tmp_path / "source/pets")
    write(tmp_path / "source/__MACOSX/._pets", "")
    return Path(shutil.make_archive(str(tmp_path / "pets"), kind, tmp_path / "source"))


@pytest.fixture
def server(tmp_path, start_server, clock):
    server = start_server(Handler)
    server.url += "/export?key=secret"
    server.body, server.script = packed(tmp_path, "zip").read_bytes(), ["whole"]
    server.requests, server.is_done = 0, threading.Event()
    yield server
    server.is_done.set()


@pytest.mark.parametrize("script", [["whole"], [302, "whole"], ["cut", 503, "whole"]])
def test_ranks_unpack_once_through_redirects_and_passing_faults(server, cache, monkeypatch, script):
    server.script, unpack = script, mock.Mock(wraps=opening.unpack)
    monkeypatch.setattr(opening, "unpack", unpack)
    with ThreadPoolExecutor(4) as pool:
        indexes = list(pool.map(lambda split: open_index(server.url, split), [*SPLITS] * 2))
    for index, items in zip(indexes, [*SPLITS.values()] * 2):
        assert_holds(index, items)
    assert unpack.call_count == 1 and len(versions_in(cache)) == 1
    del indexes, index
    gc.collect()
    assert main(["cache", "clear"]) == 0 and not versions_in(cache)


@pytest.mark.parametrize(
    ("action", "message", "is_tried_again"),
    [
        (404, "the server answered 404", False),
        ("cut", "cut short", True),
        ("cut unseen", "not a whole zip or tar archive", False),
        ("stall", "ReadTimeout", True),
    ],
)
def test_a_failed_download_leaves_nothing(
    server, cache, monkeypatch, action, message, is_tried_again
):
    server.script = [action]
    with monkeypatch.context() as patch, pytest.raises(DataError, match=message) as caught:
        if action == "stall":  # This server never answers, however long the timeout is.
            patch.setattr(download, "_TIMEOUT_SECONDS", 0.2)
        open_index(server.url, cfg={"dataset.storage_timeout": 0.05})
    assert "secret" not in str(caught.value)
    assert (server.requests > 1) == is_tried_again and not versions_in(cache)
    server.script = ["whole"]
    assert_holds(open_index(server.url), SPLITS["train"])


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_on_disk_is_read_whole_or_not_at_all(tmp_path, kind):
    archive = packed(tmp_path, kind)
    assert_holds(open_index(archive), SPLITS["train"])
    write(archive, archive.read_bytes()[: 512 * 6])
    with pytest.raises(DataError, match="not a whole zip or tar"):
        open_index(archive)


def tar_of(*members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, kind, link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, link
            tar.addfile(info)
    return stream.getvalue()


def zip_of(name, content=b""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, content)
    return stream.getvalue()


ESCAPES = {
    "zip, up": lambda outside: zip_of("../../../outside/x"),
    "zip, backslashes": lambda outside: zip_of("a\\..\\..\\..\\..\\outside\\x"),
    "tar, absolute": lambda outside: tar_of((f"{outside}/x", tarfile.REGTYPE, "")),
    "symbolic link": lambda outside: tar_of(("a", tarfile.SYMTYPE, str(outside))),
    "through a link": lambda outside: tar_of(
        ("a", tarfile.SYMTYPE, str(outside)), ("a/x", tarfile.REGTYPE, "")
    ),
    "chain of links": lambda outside: tar_of(
        ("a", tarfile.SYMTYPE, "."), ("b", tarfile.SYMTYPE, "a/..")
    ),
    "hard link": lambda outside: tar_of(("a", tarfile.LNKTYPE, "../../../outside/x")),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_an_archive_that_tries_to_leave_its_folder_is_refused(server, cache, escape):
    outside = cache / "outside"
    outside.mkdir()
    server.body = ESCAPES[escape](outside)
    with pytest.raises(DataError, match=r"its folder|through the link"):
        open_index(server.url)
    assert not list(outside.iterdir()) and not versions_in(cache)


def test_a_zip_from_macos_keeps_its_accents(tmp_path):
    image = write(tmp_path / "a.jpg", texture(20, 20)).read_bytes()
    archive = write(
        tmp_path / "a.zip", zip_of("QQ.jpg", image).replace(b"QQ.jpg", "é.jpg".encode())
    )
    assert open_index(archive).path(0).endswith("/é.jpg")


def test_links_that_stay_inside_are_kept(tmp_path):
    formats.ultralytics(tmp_path / "pets")
    image, label = tmp_path / "pets/images/val/v 3.v1.jpg", tmp_path / "pets/labels/val/v 3.v1.txt"
    image.rename(tmp_path / "pets/store")
    image.symlink_to("../../store")
    os.link(label, tmp_path / "pets/a copy")
    assert_holds(
        open_index(shutil.make_archive(str(tmp_path / "a"), "tar", tmp_path / "pets"), "val"),
        SPLITS["val"],
    )


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_unpacks_too_far_is_refused(tmp_path, cache, monkeypatch, kind):
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", 1000)
    write(tmp_path / "source/zeros", bytes(3_000_000))
    with pytest.raises(DataError, match="would unpack to more than"):
        open_index(shutil.make_archive(str(tmp_path / "a"), kind, tmp_path / "source"))
    assert not versions_in(cache)
