"""Other users cannot read the caches, unless their owner has opened them."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.helpers import config, one_epoch, write_dataset
from yolo_data import open_index
from yolo_data.cli.options import outside_dataset
from yolo_data.storage.cache_folder import written_once


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def is_private(folder):
    return stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_every_kind_of_cache_is_private_in_an_open_folder(tmp_path, cache):
    cache.chmod(0o755)
    data = write_dataset(tmp_path / "data", 4)
    archive = shutil.make_archive(str(tmp_path / "data"), "zip", data)
    one_epoch(archive, config(32, cache_data="disk"))
    written_once("made/once", lambda folder: (folder / "file").touch())
    outside_dataset(data / "plots", Path("plots", "batch.png"), [data]).touch()
    files = [file.relative_to(cache) for file in cache.rglob("*") if file.is_file()]
    files = [file for file in files if file.parts[0] != "locks"]  # A lock holds only a time.
    assert {"archives", "index", "made", "pixels", "plots"} <= {file.parts[0] for file in files}
    for file in files:
        assert any(is_private(cache / folder) for folder in file.parents), file


def test_only_a_folder_that_was_named_stays_open(tmp_path, cache, monkeypatch):
    data, default = write_dataset(tmp_path / "data", 2), tmp_path / "user" / "yolo_data"
    (cache / "index").mkdir(0o755)
    open_index(data)
    assert not is_private(cache / "index")
    (default / "index").mkdir(0o755, parents=True)
    monkeypatch.delenv("YOLO_DATA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(default.parent))
    open_index(data)
    assert is_private(default)
