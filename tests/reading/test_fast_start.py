"""A start on a dataset that has not changed, alone and among a host's ranks."""

import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import ROW, config, texture, write, write_exact_dataset
from tests.reading import writers as formats
from yolo_data import DataError, open_index
from yolo_data.reading import label_cache, stamps
from yolo_data.storage import array_files, files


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
    own = write(tmp_path / "2/pets/data.yaml", "train: images/train\nnc: 3")
    open_index(own)
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(label_cache, "find_source", None)
    assert len(open_index(own)) == 2


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs Linux")
def test_the_compiled_stamps_are_those_of_python(tmp_path, monkeypatch):
    paths = [str(write(tmp_path / f"{'é' * (n % 40)}{n}", ROW * n)) for n in range(200)]
    paths[::50] = [str(tmp_path), "/no/such", os.fsdecode(b"/\xff"), paths[1] + "/below"]
    os.utime(paths[2], ns=(1, 4_000_000_000_999_999_999))
    monkeypatch.setattr(stamps, "_LEAST_COMPILED_BYTES", 0)
    monkeypatch.setattr(stamps, "_CHUNK_BYTES", 4096)
    found = stamps.Stamps(stamps.pack_paths(paths), files.Storage())
    assert found.values.tolist() == [list(files.Storage().stamp_of(path)) for path in paths]
    assert found.files.are_unchanged(files.Storage())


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
