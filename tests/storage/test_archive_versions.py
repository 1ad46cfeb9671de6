"""Archives that change, servers that go away, and clearing what was unpacked."""

import gc
import os
import pickle
import shutil
import threading
from pathlib import Path

import pytest

from tests.helpers import config, one_epoch, write, write_dataset
from tests.storage.archives import DATE, content_at, tar_of, unpack, versions_in
from yolo_data import DataError, Loader, open_index
from yolo_data.cli import main
from yolo_data.errors import StorageError
from yolo_data.export import export
from yolo_data.storage import locks
from yolo_data.storage.archives import is_archive, opening
from yolo_data.storage.files import Storage


def zipped(tmp_path, count):
    write_dataset(tmp_path / "source", count, sides=(20, 30))
    return Path(shutil.make_archive(str(tmp_path / "data"), "zip", tmp_path / "source"))


def is_whole(index):
    return all(map(os.path.exists, index.paths()))


@pytest.mark.parametrize(
    "headers",
    [
        [{"ETag": '"1"'}, {"ETag": '"2"'}],
        [{"ETag": 'W/"1"'}, {"ETag": 'W/"2"'}],
        [{"Last-Modified": DATE}, {"Last-Modified": DATE.replace("2024", "2023")}],
        [{}, {}],
    ],
)
def test_a_changed_archive_replaces_the_old_one_and_no_other_is_unpacked(server, cache, headers):
    for content, its_headers in zip((b"old", b"new"), headers):
        # Only the end differs, far beyond what a check reads.
        server.body, server.headers = tar_of({"b": bytes(2**21), "a": content}), its_headers
        assert content_at(server.url, cache) == content
        (folder,) = versions_in(cache)
        mark = write(folder / "mark", "")
        if its_headers:
            server.most_sent = 2**20 + 2**17
        assert content_at(server.url, cache) == content and mark.exists()
        server.most_sent = None


def test_the_server_is_asked_once_for_each_open_unless_the_cache_is_trusted(server, tmp_path):
    server.body, url = zipped(tmp_path, 4).read_bytes(), f"{server.url}.zip"
    opens = [
        lambda: open_index(url),
        lambda: Loader(url, config(32)).close(),
        lambda: main(["check", url, "--html", str(tmp_path / "page.html")]),
        lambda: main(["export", url, "--out", str(tmp_path / "out")]),
    ]
    for count, opened in enumerate(opens, 1):
        opened()
        assert len(server.starts) == count
    server.body, server.headers = zipped(tmp_path, 5).read_bytes(), {"ETag": '"2"'}
    assert len(open_index(url, cfg={"dataset.trust_cache": True})) == 4 and len(server.starts) == 4
    assert len(open_index(url)) == 5


def test_ranks_that_waited_for_a_check_share_its_answer(server, cache, monkeypatch):
    server.body, all_wait = tar_of({"a": b"1"}), threading.Barrier(3)

    def after_all_have_come(*arguments, **options):
        all_wait.wait()
        return locks.exclusive(*arguments, **options)

    monkeypatch.setattr(opening, "exclusive", after_all_have_come)
    ranks = [threading.Thread(target=unpack, args=(server.url, cache)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert len(server.starts) == len(versions_in(cache)) == 1


def test_the_kept_copy_serves_if_the_server_sends_a_page_in_its_place(server, cache, caplog):
    server.body = tar_of({"a": b"old"})
    content_at(server.url, cache)
    server.body, server.headers = b"\n<html>Please sign in</html>", {"ETag": '"2"'}
    assert content_at(server.url, cache) == b"old" and "sent a page" in caplog.text
    server.body, server.headers = tar_of({"<b>": b"", "a": b"new"}), {"ETag": '"3"'}
    assert content_at(server.url, cache) == b"new"


def test_the_kept_copy_serves_if_the_server_is_gone_but_not_if_it_has_another(
    server, cache, caplog
):
    signed = server.url + "?id=1&X-Amz-Date={0}&X-Amz-Signature=secret{0}"
    for number, content in enumerate((b"old", b"new")):
        server.body, server.headers = tar_of({"a": content}), {"ETag": f'"{number}"'}
        assert content_at(signed.format(number), cache) == content
    assert len(versions_in(cache)) == 1
    server.headers, server.most_sent, server.has_ranges = {"ETag": '"2"'}, 100, False
    with pytest.raises(DataError, match=r"cut short.*dataset\.trust_cache"):
        unpack(signed.format(2), cache)
    server.shutdown()
    server.server_close()
    assert content_at(signed.format(3), cache) == b"new"
    assert "in the cache is used instead" in caplog.text and "secret" not in caplog.text
    with pytest.raises(DataError, match="Cannot download"):
        unpack(signed.format(3).replace("id=1", "id=2"), cache)
    for path in cache.rglob("*"):
        assert b"secret" not in bytes(path) + (path.read_bytes() if path.is_file() else b"")


def test_an_archive_in_a_store_is_replaced_and_outlives_an_outage(tmp_path, cache, monkeypatch):
    drive = pytest.importorskip("fsspec").filesystem("memory")
    url = f"memory://{tmp_path.name}/a.tar"
    for content in (b"old", b"new" * 9000):
        drive.pipe(url, tar_of({"a": content}))
        assert content_at(url, cache) == content and len(versions_in(cache)) == 1
    drive.rm(url)

    def unreachable(storage, path):
        raise StorageError("The store does not answer.")

    monkeypatch.setattr(Storage, "reach", unreachable)
    assert is_archive(url, cache, Storage()) and content_at(url, cache) == content


def test_a_local_archive_is_seen_to_change_even_at_the_same_size_and_time(tmp_path, cache):
    for content in (b"old", b"new"):
        archive = write(tmp_path / "a.tar", tar_of({"a": content}))
        os.utime(archive, (0, 0))
        assert content_at(str(archive), cache) == content and len(versions_in(cache)) == 1


def test_a_version_stays_while_it_is_read_and_then_goes_with_its_caches(tmp_path, cache, capsys):
    old = open_index(zipped(tmp_path, 4))
    one_epoch(old, config(32, cache_data="disk"))
    old = pickle.loads(pickle.dumps(old.select(fraction=0.5)))  # As another process gets it.
    gc.collect()
    archive = zipped(tmp_path, 5)
    assert len(open_index(archive)) == 5 and is_whole(old)
    assert list(cache.glob("pixels/*"))
    del old
    gc.collect()
    new = open_index(archive)
    assert len(versions_in(cache)) == 1 and not list(cache.glob("pixels/*"))
    assert len(list(cache.glob("index/*"))) == 1
    assert main(["cache", "clear"]) == 0 and is_whole(new)
    assert "a run is using it" in capsys.readouterr().out


def test_clearing_removes_every_version_and_nothing_else(tmp_path, cache):
    other = open_index(shutil.copy(zipped(tmp_path, 1), tmp_path / "other.zip")).paths()
    indexes = [open_index(zipped(tmp_path, count)) for count in (2, 3, 4)]
    assert len(versions_in(cache)) == 4
    del indexes
    gc.collect()
    (tmp_path / "data.zip").unlink()
    assert main(["cache", "clear", str(tmp_path / "data.zip")]) == 0
    assert (cache / "archives").stat().st_mode & 0o077 == 0  # Other users cannot read them.
    assert list(map(str, cache.rglob("*.png"))) == other
    names = ("archives/photos.v2.zip", "archives/a.v1/b", "synthetic/cars.v2/a", "index/my.v1.npy")
    names += ("index/face.v2.npy", "journals/2024-05-01.v2.docx", "pixels/1.v1.pixels")
    names += ("synthetic/2024.v1/data.yaml", "synthetic/cars-2024-05-01.v2/a")
    mine = [write(cache / name, "") for name in names]
    my_lock = write(cache / "locks/my.database.lock", "")
    assert main(["cache", "clear"]) == 0
    files = [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert sorted(files) == sorted(mine) and list(cache.glob("locks/*")) == [my_lock]


def test_an_interrupted_clear_leaves_no_half_dataset(tmp_path, monkeypatch):
    archive = zipped(tmp_path, 3)
    open_index(archive)

    def interrupted(folder, ignore_errors=False):
        if not ignore_errors:
            next(folder.rglob("*.png")).unlink()
            raise KeyboardInterrupt

    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", interrupted)
        assert main(["cache", "clear"]) == 130
    assert len(open_index(archive)) == 3


def test_a_read_only_cache_serves_only_the_current_version(server, tmp_path, cache, monkeypatch):
    server.body = tar_of({"a": b"old"})
    archives = [server.url, str(write(tmp_path / "a.tar", server.body))]
    folders = [unpack(archive, cache) for archive in archives]

    def read_only(*arguments, **options):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(opening, "exclusive", read_only)
    assert [unpack(archive, cache) for archive in archives] == folders
    server.body = tar_of({"a": b"new"})
    write(tmp_path / "a.tar", server.body)
    for archive in archives:
        with pytest.raises(DataError, match="Read-only"):
            unpack(archive, cache)


def test_links_that_an_earlier_release_exported_survive_until_forced(tmp_path, cache, capsys):
    zipped(tmp_path, 2)
    folder = shutil.copytree(tmp_path / "source", cache / "archives" / f"{'0' * 24}.v1")
    linked = shutil.copytree(folder, tmp_path / "linked", copy_function=os.symlink)
    assert len(open_index(zipped(tmp_path, 3))) == 3
    gc.collect()
    assert main(["cache", "clear"]) == 0 and versions_in(cache) == [folder]
    assert "exports that were made then link" in capsys.readouterr().out
    again = export(open_index(linked), tmp_path / "again")
    assert main(["cache", "clear", "--force"]) == 0 and not versions_in(cache)
    assert len(open_index(again)) == 2


def test_an_export_of_an_archive_outlives_any_cache_folder(tmp_path):
    index = open_index(zipped(tmp_path, 2), cfg={"dataset.train.cache_path": str(tmp_path / "c")})
    out = export(index, tmp_path / "out")
    shutil.rmtree(tmp_path / "c")
    assert len(open_index(out)) == 2
