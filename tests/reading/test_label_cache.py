"""The label cache's promises."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import ROW, config, texture, write, write_dataset
from yolo_data import DataWarning, open_index
from yolo_data.reading import label_cache
from yolo_data.reading.cache_file import FORMAT_VERSION


@pytest.fixture
def data(tmp_path):
    write(write_dataset(tmp_path / "data", 4) / "labels/0001.txt", ROW + "a header\n")
    return tmp_path / "data"


def content(index):
    images = [(index.path(i), index.boxes(i).tolist()) for i in range(len(index))]
    return images, index.image_wh.tolist(), index.names, index.notes


def test_a_second_run_scans_nothing_and_reports_the_same(data, cache, monkeypatch):
    files_before = sorted(data.rglob("*"))
    first = open_index(data)
    monkeypatch.setattr(label_cache, "scan", None)
    assert content(open_index(data)) == content(first) and first.notes
    (file,) = cache.glob("index/*")
    version = f'"version": {FORMAT_VERSION}'.encode()
    assert file.suffix == ".npy" and version in np.load(file, allow_pickle=False).tobytes()
    assert sorted(data.rglob("*")) == files_before


def edit_keeping_length_and_time(data):
    file = data / "labels/0001.txt"
    before = file.stat()
    write(file, file.read_text().replace("0.25", "0.35"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        edit_keeping_length_and_time,
        lambda data: write(data / "images/0002.png", texture(17, 19)),
        lambda data: write(data / "images/new.png", texture(17, 19)),
        lambda data: (data / "images/0000.png").unlink(),
        lambda data: (data / "labels/0000.txt").unlink(),
        lambda data: write(data / "labels/orphan.txt", ROW),
        lambda data: write(data / "classes.txt", "a\nb"),
    ],
)
def test_any_change_is_noticed_unless_the_cache_is_trusted(data, tmp_path, change):
    before = content(open_index(data))
    change(data)
    assert content(open_index(data, cfg=config(keys={"dataset.trust_cache": True}))) == before
    uncached = content(open_index(data, cfg=config(cache_path=tmp_path / "new/cache")))
    assert content(open_index(data)) == uncached != before
    assert list((tmp_path / "new/cache").rglob("*.npy"))


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-9], lambda old: old[:-1] + b"\x07", lambda old: old[::-1]],
)
def test_a_damaged_cache_is_rebuilt(data, cache, damage):
    expected = content(open_index(data))
    (file,) = cache.glob("index/*")
    whole = file.read_bytes()
    write(file, damage(whole))
    assert content(open_index(data)) == expected and file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_warns(data, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_DATA_CACHE", str(write(tmp_path / "a file", "")))
    with pytest.warns(DataWarning, match="Cannot write the label cache"):
        assert len(open_index(data)) == 4


def test_ranks_may_race(data, cache):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: content(open_index(data)), range(6)))
    assert results == [results[0]] * 6
    assert len(list((cache / "index").iterdir())) == 1
