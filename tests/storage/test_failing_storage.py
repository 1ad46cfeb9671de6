"""Storage that fails for a while, or hangs."""

import builtins
import errno
import os
import random
import threading

import pytest

from tests.helpers import (
    assert_same,
    config,
    joined,
    loader_threads,
    one_epoch,
    texture,
    write,
    write_exact_dataset,
)
from tests.reading.container_writers import write_parquet, write_shards
from tests.service.serving import eventually
from tests.storage.stores import failing
from yolo_data import DataError, DataWarning, Loader, open_index
from yolo_data.pixels import file_reader as drive_reader

# The pauses of all threads add up on the tests' clock, so the usual timeout could pass by chance.
CFG = config(48, {"dataset.storage_timeout": 1e6}, block_size=8)
IMPATIENT = config(48, {"dataset.storage_timeout": 0.2}, block_size=8)
STALE = OSError(errno.ESTALE, "Stale file handle")


@pytest.fixture
def data(tmp_path):
    return write_exact_dataset(tmp_path / "data", 60)


def epochs(data, count=3, cfg=CFG, device="cpu"):
    with Loader(data, cfg, device=device) as loader:
        return joined(batch for _ in range(count) for batch in loader)


def break_the_drive(monkeypatch, folder, fail):
    """Call `fail(path)` before each of Python's system calls on a path in `folder`."""

    def broken(function):
        def call(path, *arguments, **keywords):
            if str(path).startswith(str(folder)):
                fail(str(path))
            return function(path, *arguments, **keywords)

        return call

    for owner, name in [(builtins, "open"), (os, "open"), (os, "stat"), (os, "scandir")]:
        monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)


@pytest.mark.parametrize("share", [0.02, 0.3])
@pytest.mark.parametrize("writer", [None, write_shards, write_parquet])
def test_batches_are_identical_through_failed_reads(data, tmp_path, driver, clock, writer, share):
    folder = writer(open_index(data), tmp_path / "other", 3) if writer else data
    driver.before = fail = failing(share, ConnectionResetError())
    assert_same(epochs(f"driver://local{folder}"), epochs(data))
    assert fail.count


def test_batches_are_identical_through_cut_replies_and_busy_servers(data, web, clock):
    rng = random.Random(0)
    web.fault = lambda path: rng.choices([None, "cut", 503, 429], [91, 3, 3, 3])[0]
    assert_same(epochs(f"{web.url}/data"), epochs(data))


@pytest.mark.gpu
def test_a_failed_read_does_not_move_an_image_to_the_host_decoder(data, driver):
    pytest.importorskip("nvidia.nvimgcodec")
    index = open_index(f"driver://local{data}").select(images=range(8))
    driver.before = fail = failing(0.5, STALE)
    with Loader(index, config(32), device="cuda") as loader:
        batches = joined(loader)
        assert loader.diagnostics().gpu_decoded_share == 1 and fail.count
    assert_same(batches, one_epoch(open_index(data).select(images=range(8)), config(32), "cuda"))


def test_a_run_outlives_an_outage_and_says_why_it_waits(data, tmp_path, clock, caplog):
    def come_back_once_that_is_said():
        with lock:
            if any("Still waiting" in text for text in caplog.messages) and not data.exists():
                (tmp_path / "away").rename(data)

    expected, lock = epochs(data), threading.Lock()
    clock.on_sleep = come_back_once_that_is_said
    with Loader(data, CFG, device="cpu") as loader:
        first = joined(loader)
        data.rename(tmp_path / "away")
        assert_same(joined([first, *loader, *loader]), expected)
    messages = [text for text in caplog.messages if text.startswith("Still waiting")]
    assert 1 <= len(messages) <= 1 + clock.now // 30
    assert all(".jpg after " in text and "its whole folder is missing" in text for text in messages)


def test_past_the_stated_time_the_error_names_the_file_and_the_state_holds(data, driver, clock):
    def fail(kind, path):
        if path.endswith(f"{late:04}.jpg"):
            raise STALE

    expected, batches = one_epoch(data, CFG), []
    late = expected.indices[40].item()
    with Loader(f"driver://local{data}", IMPATIENT, device="cpu") as loader:
        driver.before = fail
        with pytest.raises(DataError, match=rf"{late:04}.jpg after trying for 0.2 s: .*Stale file"):
            batches.extend(loader)
        driver.before = lambda kind, path: None
        loader.load_state_dict(loader.state_dict())
        assert batches
        assert_same(joined([*batches, *loader]), expected)
    assert not loader_threads()


def test_a_read_that_never_returns_is_named(data, clock, monkeypatch):
    monkeypatch.setattr("yolo_data.engine.prefetcher._STOP_SECONDS", 0.1)
    read, is_over = drive_reader._read_while_they_fit, threading.Event()

    def hang_at_image_7(request, first, buffer, offsets, *scratch):
        if 7 in request.image_ids:
            offsets[: request.image_ids.tolist().index(7) + 1] = 0  # Those before it are done.
            clock.now += 1
            is_over.wait()
        return read(request, first, buffer, offsets, *scratch)

    monkeypatch.setattr(drive_reader, "_read_while_they_fit", hang_at_image_7)
    with Loader(data, IMPATIENT, device="cpu", num_workers=1) as loader:  # noqa: SIM117
        with pytest.raises(DataError, match=r"0007\.jpg after .* it does not answer"):
            joined(loader)
    is_over.set()
    for thread in loader_threads():
        thread.join()


def test_a_scan_that_hangs_names_its_file(data, clock, monkeypatch, caplog):
    def hang(path):
        if path.endswith("0003.txt") and not caplog.messages:
            clock.now += 11
            eventually(lambda: caplog.messages)

    break_the_drive(monkeypatch, data, hang)
    assert len(open_index(data)) == 60 and "0003.txt" in caplog.messages[0]


def test_a_scan_loses_nothing_to_passing_errors(data, tmp_path, clock, monkeypatch):
    write(data / "images/train/0060.png", texture(20, 20))
    expected = open_index(data, cfg=config(cache_path=tmp_path / "other"))
    break_the_drive(monkeypatch, data, fail := failing(0.3, STALE))
    for _ in ("scanned", "cached"):
        index = open_index(data, cfg=CFG)
        assert (index.fingerprint, index.notes) == (expected.fingerprint, expected.notes)
    assert fail.count > 100


@pytest.mark.parametrize(
    "name", ["0003.jpg", "0003.txt", "classes.txt", "labels/train", "data.yaml", "data"]
)
def test_a_scan_that_storage_fails_is_an_error_and_is_not_cached(
    data, cache, clock, monkeypatch, name
):
    def fail(path):
        if path.endswith(name):
            raise STALE

    with monkeypatch.context() as patch, pytest.raises(DataError, match=f"{name} after trying"):
        break_the_drive(patch, data, fail)
        open_index(data, cfg=IMPATIENT)
    assert not list(cache.rglob("*.npy"))
    assert len(open_index(data)) == 60


def test_an_error_that_pillow_swallows_is_not_taken_for_damage(data, driver, clock):
    def fail(kind, path):
        if path.endswith(".png") and reads.setdefault(path, kind) is not None:
            reads[path] = None
        elif path.endswith(".png"):
            raise STALE

    reads = {}
    write(data / "images/train/large.png", texture(300, 300))  # Its tail takes a second read.
    driver.before = fail
    with pytest.raises(DataError, match=r"large\.png after trying"):
        open_index(f"driver://local{data}", cfg=IMPATIENT)


def test_an_image_that_was_refused_for_a_while_comes_back(data, monkeypatch):
    def refuse(function):
        def call(path, *arguments, **keywords):
            if str(path).endswith("0003.jpg"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, *arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", refuse(open)), patch.setattr(os, "open", refuse(os.open))
        assert len(open_index(data)) == len(open_index(data)) == 59
    assert len(open_index(data)) == 60


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_missing_file_is_not_waited_for_and_is_forgotten_once_back(data, driver, is_remote):
    files = sorted(data.glob("images/train/*"))
    with Loader(f"driver://local{data}" if is_remote else data, CFG, device="cpu") as loader:
        for epoch, lost in enumerate([files[:8], [], files[8:16]]):  # Eleven would be too many.
            contents = [(file, file.read_bytes(), file.unlink()) for file in lost]
            loader.set_epoch(10 * epoch)  # So that nothing was read ahead.
            if lost:
                with pytest.warns(DataWarning, match="No such file") as caught:
                    joined(loader)
                assert len(caught) == 8
            else:
                joined(loader)
            for file, content, _ in contents:
                write(file, content)
