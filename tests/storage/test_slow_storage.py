"""Slow storage is read ahead on many threads, within a budget of memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import (
    assert_same,
    config,
    joined,
    loader_threads,
    one_epoch,
    write_exact_dataset,
)
from tests.reading.container_writers import write_parquet, write_shards
from tests.service.serving import eventually
from yolo_data import Loader, open_index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.pixels import file_reader as drive_reader
from yolo_data.pixels import read_ahead

CFG = config(48, block_size=8)


@pytest.fixture
def data(tmp_path):
    return write_exact_dataset(tmp_path / "data", 60)


def test_reads_overlap_stay_within_their_budget_and_happen_once(data, driver, monkeypatch):
    reads, most_bytes, together = [], [0], threading.Barrier(6)
    fetch, run = ImageBytes.fetch, read_ahead.ReadAhead._run

    def spied_fetch(self, image_ids, storage):
        reads.extend(image_ids)
        if len(reads) <= together.parties:
            together.wait()  # Until six are in progress at once.
        return fetch(self, image_ids, storage)

    def spied_run(self, request):
        most_bytes.append(self._byte_count)
        run(self, request)

    index = open_index(f"driver://local{data}")
    budget = 7 * int(index.spans[:, 2].max())
    monkeypatch.setattr(read_ahead, "_BYTES_AHEAD", budget)
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 2 * budget)
    monkeypatch.setattr(ImageBytes, "fetch", spied_fetch)
    monkeypatch.setattr(read_ahead.ReadAhead, "_run", spied_run)
    batches = one_epoch(index, CFG, num_workers=1)
    assert budget / 2 < max(most_bytes) <= 2 * budget
    assert len(set(reads[:60])) > 50 and len(reads) < 60 + 60  # The others are the next epoch's.
    assert_same(batches, one_epoch(data, CFG))


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_announcing_reading_and_dropping_gives_the_right_bytes(
    data, tmp_path, driver, monkeypatch, seed
):
    rng, plain = np.random.default_rng(seed), open_index(data)
    folder = [data, write_shards(plain, tmp_path / "a"), write_parquet(plain, tmp_path / "b")][
        seed % 3
    ]
    monkeypatch.setattr(read_ahead, "_BYTES_AHEAD", int(rng.integers(1, 60_000)))
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 70_000)
    reader = drive_reader.FileReader(open_index(f"driver://local{folder}"))
    reads = read_ahead.ReadAhead(reader, lambda image_id: image_id % 5 == 0, 1, 10)
    for block in range(25):
        reads.expect(rng.permutation(60)[: rng.integers(1, 30)], block)
        image_ids = rng.integers(60, size=rng.integers(20))
        files, failures = reads.read(image_ids, reader)
        expected = [ImageBytes(plain).read(image_id) for image_id in image_ids]
        assert [file.tobytes() for file in files.each()] == expected and not failures
        reads.drop_before(block - int(rng.integers(3)))
    reads.drop_before(25)
    reads.stop()
    for thread in reads.threads:
        thread.join()
    assert not reads._byte_count and not reads._by_image


def test_dropping_a_block_spares_a_request_that_a_thread_waits_for(data, tmp_path, driver):
    folder = write_shards(open_index(data), tmp_path / "shards")
    reader = drive_reader.FileReader(open_index(f"driver://local{folder}"))
    reads = read_ahead.ReadAhead(reader, lambda image_id: False, 1, 10)
    start_threads, reads._start_threads = reads._start_threads, lambda: None
    reads.expect(np.arange(3), 0)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(reads.read, np.arange(1), reader)
        eventually(lambda: 0 not in reads._by_image)
        reads.drop_before(1), start_threads(), reads._wake_ups.put(None)
        try:
            assert result.result()[0].each()[0].tobytes() == reader.images.read(0)
        finally:
            reads.stop()
    reads.threads[0].join()


def test_only_a_slow_drive_gets_threads_for_reading(data, monkeypatch):
    def run(wait):
        monkeypatch.setattr(
            drive_reader, "_read_files", lambda *a: (*read(*a)[:2], wait * len(a[0].image_ids))
        )
        with Loader(data, CFG, device="cpu") as loader:
            return joined(loader), sum("read" in thread.name for thread in loader_threads())

    read = drive_reader._read_files
    (expected, none), (batches, many) = run(0.0), run(0.02)
    assert none == 0 < many  # How many depends on when the loader notices.
    assert_same(batches, expected)


def test_a_slow_drive_has_many_reads_in_progress_at_once(data, monkeypatch):
    reader = drive_reader.FileReader(open_index(data))
    reads, together = (
        read_ahead.ReadAhead(reader, lambda image_id: False, 1, 10),
        threading.Barrier(20),
    )
    reader.is_slow = True

    def fetched(image_ids):
        together.wait()
        return [reader.images.read(image_id) for image_id in image_ids]

    monkeypatch.setattr(reads, "_fetch_images", fetched)
    try:
        files, _ = reads.read(np.arange(20), reader)
    finally:
        reads.stop()
    assert files.each()[7].tobytes() == reader.images.read(7)
    for thread in reads.threads:
        thread.join()
