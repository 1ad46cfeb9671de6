"""The label cache: it spares work, alone and among a host's ranks, and is never stale."""

import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import ROW, config, texture, write, write_dataset, write_exact_dataset
from tests.reading import writers as formats
from yolo_data import DataError, DataWarning, open_index
from yolo_data.reading import label_cache
from yolo_data.reading.label_cache import FORMAT_VERSION
from yolo_data.storage import array_files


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


def outcome(data, split, cfg=None):
    try:
        index = open_index(data, split, cfg)
    except DataError as error:
        return str(error)
    return index.paths(), index.fingerprint, index.names, index.notes, index.parts[0].role


@pytest.mark.parametrize("writer", formats.WRITERS)
def test_a_second_start_works_out_no_layout(tmp_path, monkeypatch, writer):
    writer(tmp_path)
    expected = [outcome(tmp_path, split) for split in ("train", "val")]
    monkeypatch.setattr(label_cache, "find_source", None)
    assert [outcome(tmp_path, split) for split in ("train", "val")] == expected


@pytest.mark.parametrize("writer", formats.ONE_OF_EACH)
def test_after_any_change_a_start_gives_what_a_new_scan_does(tmp_path, writer):
    writer(data := tmp_path / "data")
    rng = np.random.default_rng(0)
    changes = [
        lambda file: file.unlink(),
        lambda file: write(file, file.read_bytes().replace(b"1", b"2")),
        lambda file: shutil.copyfile(file, file.with_name(f"new{file.name}")),
        lambda file: write(file.with_name("classes.txt"), "a\nb\nc\nd"),
        lambda file: write(file.parent / "more/a.png", texture(20, 20)),
    ]
    shutil.copytree(data, tmp_path / "clean")
    for trial in range(10):
        outcome(data, "train")
        changes[trial % 5](rng.choice(sorted(path for path in data.rglob("*") if path.is_file())))
        fresh = config(cache_path=tmp_path / f"cache{trial}")
        assert outcome(data, "train") == outcome(data, "train", fresh)
        shutil.rmtree(data), shutil.copytree(tmp_path / "clean", data)


def test_the_working_folder_counts_only_if_a_path_depends_on_it(tmp_path, monkeypatch):
    manifest = write(tmp_path / "configs/pets.yaml", "path: pets\ntrain: images/train\nnc: 3")
    for count in (2, 3):
        monkeypatch.chdir(write_exact_dataset(tmp_path / f"{count}/pets", count).parent)
        assert len(open_index(manifest)) == count
    inner_manifest = write(tmp_path / "2/pets/data.yaml", "train: images/train\nnc: 3")
    open_index(inner_manifest)
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(label_cache, "find_source", None)
    assert len(open_index(inner_manifest)) == 2


def test_ranks_scan_once_and_map_one_file(tmp_path, monkeypatch):
    data, scans, scan = write_exact_dataset(tmp_path / "data", 20), [], label_cache.scan
    monkeypatch.setattr(label_cache, "scan", lambda *arguments: scans.append(1) or scan(*arguments))
    monkeypatch.setattr(array_files, "_LEAST_MAPPED_BYTES", 0)
    with ThreadPoolExecutor(8) as pool:
        indexes = list(pool.map(open_index, [data] * 8))
    assert len(scans) == 1 and len({index.fingerprint for index in indexes}) == 1
    for index in indexes:
        owner = index.box_rows.base.base
        assert isinstance(getattr(owner, "obj", owner), mmap.mmap) and index.box_rows.flags.aligned
    before = indexes[0].boxes(0)
    write(data / "labels/train/0000.txt", ROW)
    assert (open_index(data).boxes(0) != before).any() and (indexes[0].boxes(0) == before).all()


def test_a_damaged_journal_is_made_again(tmp_path, cache):
    data = write_exact_dataset(tmp_path / "data", 3)
    expected = outcome(data, "train")
    (file,) = cache.glob("journals/*")
    for content in (b"", file.read_bytes()[:-70], file.read_bytes().replace(b"train", b"brain")):
        write(file, content)
        assert outcome(data, "train") == expected and file.read_bytes() != content


@pytest.mark.parametrize("pattern", [label_cache.PATTERN, label_cache.JOURNAL_PATTERN])
def test_a_cache_of_an_unknown_version_is_rebuilt(data, cache, pattern):
    expected = content(open_index(data))
    (file,) = cache.glob(pattern)
    header, arrays = array_files.load(file)
    array_files.save(file, {**header, "version": FORMAT_VERSION + 1, "names": ["?"]}, arrays)
    assert content(open_index(data)) == expected
    assert array_files.header_of(file)["version"] == FORMAT_VERSION


def test_a_change_beside_a_split_needs_discovery_but_no_scan(data, monkeypatch):
    before = open_index(data)
    write(data / "more/a.png", texture(20, 20))
    monkeypatch.setattr(label_cache, "scan", None)
    after = open_index(data)
    assert after.fingerprint == before.fingerprint and len(after.notes) == len(before.notes) + 1


def test_a_trusted_cache_still_follows_the_manifest_to_another_folder(tmp_path):
    trusting = config(keys={"dataset.trust_cache": True})
    for count in (2, 3):
        write_exact_dataset(tmp_path / f"set{count}", count)
    for count in (2, 3, 2):
        manifest = write(tmp_path / "data.yaml", f"train: set{count}/images/train\nnc: 3")
        assert len(open_index(manifest, cfg=trusting)) == count
