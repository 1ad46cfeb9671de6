"""The loader's threads: how far they run ahead, how they fail and how they end."""

import gc
import signal
import threading
import tracemalloc

import pytest
import torch

from tests.helpers import (
    assert_same,
    config,
    finish,
    joined,
    loader_threads,
    one_epoch,
    python,
    write_dataset,
)
from yolo_data import DataError, Loader
from yolo_data.engine.prefetcher import Prefetcher
from yolo_data.engine.schedule import Schedule
from yolo_data.order.share import Position
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.read_ahead import ReadAhead
from yolo_data.render import CpuRenderer


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 20)


@pytest.fixture(autouse=True)
def no_earlier_loader():
    if loader_threads():
        gc.collect()


def worker_threads():
    """Leave out the threads that read ahead, which start if a busy machine makes reads slow."""
    return [thread for thread in loader_threads() if "read" not in thread.name]


def test_close_ends_the_threads_and_any_pass(data):
    loader = Loader(data, config(), num_workers=3)
    batches = iter(loader)
    next(batches)
    assert len(worker_threads()) == 3
    loader.close()
    loader.close()
    assert not loader_threads()
    for closed in (batches, loader):
        with pytest.raises(DataError, match="closed"):
            list(closed)


def test_a_caller_who_waits_gets_no_later_batch_when_the_threads_stop(data, monkeypatch):
    next_result = Prefetcher._next_result

    def after_a_discarded_batch(prefetcher):
        next_result(prefetcher)  # As if a stopping thread had taken it from the queue.
        later = next_result(prefetcher)
        prefetcher.stop()
        return later

    monkeypatch.setattr(Prefetcher, "_next_result", after_a_discarded_batch)
    with Loader(data, config()) as loader, pytest.raises(DataError, match="closed"):
        next(iter(loader))


def test_close_frees_the_batches_that_were_made_ahead(data):
    tracemalloc.start()
    try:
        with Loader(data, config(256, cache_data="ram"), device="cpu") as loader:
            before = tracemalloc.take_snapshot()
            list(loader)
        grown = tracemalloc.take_snapshot().compare_to(before, "filename")
    finally:
        tracemalloc.stop()
    assert sum(line.size_diff for line in grown) < 256 * 256 * 3


def test_break_and_an_exception_end_the_threads(data):
    loader = Loader(data, config())
    for _ in loader:
        break
    assert not loader_threads()
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert not loader_threads()


def test_dropping_a_loader_ends_its_threads(data):
    loader = Loader(data, config())
    list(loader)
    assert loader_threads()
    del loader
    assert not loader_threads()


def test_close_from_another_thread_wakes_a_waiting_caller(data, monkeypatch):
    loader = Loader(data, config(), num_workers=1)
    closer, is_stopping = threading.Thread(target=loader.close), threading.Event()
    stop_reading = ReadAhead.stop

    def decode_until_closed(self, image_id, data, out):
        if closer.ident is None:
            closer.start()
        is_stopping.wait()

    def note_stopping(self):
        stop_reading(self)
        is_stopping.set()

    monkeypatch.setattr(HostDecoder, "decode", decode_until_closed)
    monkeypatch.setattr(ReadAhead, "stop", note_stopping)
    with pytest.raises(DataError, match="closed"):
        list(loader)
    closer.join()


def test_the_next_epoch_is_made_ahead_by_the_same_threads(data):
    with Loader(data, config()) as loader:
        list(loader)
        threads = worker_threads()
        loader.set_epoch(1)
        list(loader)
        assert threads and worker_threads() == threads


@pytest.mark.parametrize(
    ("cache", "workers", "expected"), [(False, None, 3), ("ram", None, 2), (False, 2, 2)]
)
def test_only_a_loader_that_decodes_has_a_thread_to_spare(
    data, monkeypatch, cache, workers, expected
):
    monkeypatch.setattr("yolo_data.support.parallel.usable_cores", lambda: 2)
    with Loader(data, config(cache_data=cache), device="cpu", num_workers=workers) as loader:
        list(loader)
        assert len(worker_threads()) == expected


def test_batches_ahead_counts_the_spare_thread(data, monkeypatch):
    monkeypatch.setattr("yolo_data.support.parallel.usable_cores", lambda: 16)
    batches_ahead = {}
    for workers in (None, 16, 17):
        with Loader(data, config(), device="cpu", num_workers=workers) as loader:
            batches_ahead[workers] = loader.diagnostics().batches_ahead
    assert batches_ahead[None] == batches_ahead[17] > batches_ahead[16]


@pytest.mark.parametrize("mosaic", [True, False])
def test_work_stops_a_few_batches_ahead_of_the_caller(data, mosaic):
    delivered = []
    loader = Loader(data, config(keys={"dataset.mosaic": mosaic}), device="cpu")
    schedule = Schedule(
        loader._stages,
        loader._stages.planner.blocks(loader._stages.share, Position(0, 0), None),
        threads=2,
        deliver=delivered.append,
    )
    for taken in range(12):
        while task := schedule.next_task(taken):
            task.finish(task.work())
        # Two jobs of 32 samples are rendered ahead, and the job that reaches that far is finished.
        assert 64 <= (len(delivered) - taken) * loader.batch_size < 96
    schedule.reads.stop()  # On a busy machine the drive may look slow, and get threads.
    for thread in schedule.reads.threads:
        thread.join()
    assert_same(
        joined(delivery.batch for delivery in delivered), joined([*loader, *loader, *loader]), 56
    )


def test_an_error_while_decoding_reaches_the_caller_with_the_file_name(data, monkeypatch):
    decode = HostDecoder.decode

    def fail_on_one(self, image_id, data, out):
        if image_id == 13:
            raise MemoryError
        decode(self, image_id, data, out)

    with Loader(data, config()) as loader:
        with monkeypatch.context() as patch, pytest.raises(DataError, match=r"0013\.png.*Memory"):
            patch.setattr(HostDecoder, "decode", fail_on_one)
            list(loader)
        assert not loader_threads()
        assert_same(joined(loader), one_epoch(data, config(), "auto"))


def test_an_error_while_rendering_reaches_the_caller(data, monkeypatch):
    monkeypatch.setattr(CpuRenderer, "_render", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        one_epoch(data, config())
    assert not loader_threads()


PROLOGUE = """
import os, sys
from yolo_data import Loader
loader = Loader(sys.argv[1], batch_size=2, device="cpu")
"""


@pytest.mark.slow
def test_exit_without_close_and_a_fork_do_not_hang(data):
    program = """
batches = iter(loader)
next(batches)
list(loader)
if os.fork() == 0:
    sys.exit(len(list(loader)))
print(os.WEXITSTATUS(os.wait()[1]))
"""
    status, output, errors = finish(python("-c", PROLOGUE + program, data))
    assert (status, output) == (0, "10\n"), errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_ctrl_c_ends_the_program(data):
    program = """
list(loader)
print("running", flush=True)
while True:
    list(loader)
"""
    process = python(
        "-c",
        PROLOGUE + program,
        data,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
    )
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    status, _, errors = finish(process)
    assert status == -signal.SIGINT and errors.rstrip().endswith("KeyboardInterrupt")


@pytest.mark.gpu
def test_batches_stay_right_while_the_callers_stream_is_busy(data, double_if_needed):
    side = 8 if double_if_needed else 8192  # The double sees a race without any delay.
    with Loader(data, config(256), device="cuda") as loader:
        expected = [int(batch.images.sum()) for _ in range(10) for batch in loader]
        loader.set_epoch(0)
        with torch.cuda.stream(torch.cuda.Stream()):
            sums, load = [], torch.rand(side, side, device="cuda")
            for batch in (batch for _ in range(10) for batch in loader):
                load @ load  # The sum below runs long after the batch has been let go.
                sums.append(batch.images.sum())
            assert torch.stack(sums).tolist() == expected
