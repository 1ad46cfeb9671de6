"""The memory that a loader holds: its bound, giving it back, and the error when there is none."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch

from tests.helpers import (
    assert_same,
    config,
    joined,
    loader_threads,
    one_epoch,
    write,
    write_dataset,
)
from tests.service.serving import assert_same_batches, eventually, local_batches, serving
from yolo_data import DataError, Loader
from yolo_data.devices.backends import HostBackend
from yolo_data.devices.memory import SpareBuffers
from yolo_data.engine import prefetcher
from yolo_data.pixels.file_reader import FileReader
from yolo_data.service import RemoteLoader

NOTHING = 512  # Torch's smallest allocation, which an empty cache takes.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 60, (20, 40), ".jpg")


def consume(loader):
    return sum(len(batch.indices) for batch in loader)


def test_a_smaller_block_takes_a_smaller_pool(data, monkeypatch):
    sizes, allocate = [], HostBackend.allocate
    monkeypatch.setattr(
        HostBackend, "allocate", lambda backend, n: sizes.append(n) or allocate(backend, n)
    )
    largest = []
    for block_size in (512, 8):
        sizes.clear()
        one_epoch(data, config(32, block_size=block_size), num_workers=1)
        largest.append(max(sizes))
    assert largest[1] < largest[0] / 2


def test_a_smaller_block_takes_less_memory_for_decoding(data, cuda_double):
    pytest.importorskip("nvidia.nvimgcodec")
    loaders = (Loader(data, config(32, block_size=n), device="cuda") for n in (512, 8))
    usual, small = (loader._stages.gpu_decoder.staging_bytes for loader in loaders)
    assert small < usual / 20


def test_large_files_are_read_one_at_a_time_and_their_buffers_are_not_kept(tmp_path, monkeypatch):
    for number in range(3):
        write(tmp_path / f"{number}.bmp", np.full((2400, 2400, 3), number, np.uint8))
    lengths, read = [], FileReader.read
    monkeypatch.setattr(
        FileReader,
        "read",
        lambda r, ids, retrier: lengths.append(len(ids)) or read(r, ids, retrier),
    )
    with Loader(tmp_path, config(32), mode="test", device="cpu", num_workers=1) as loader:
        assert joined(loader).images[:3, 0, 0, 0].tolist() == [0, 1, 2]
        assert max(lengths) == 1 and not loader._stages.reader._buffers


def test_the_block_size_is_part_of_a_state_where_it_changes_the_samples(data):
    def state(mode, **train):
        with Loader(data, config(32, **train), mode=mode, device="cpu") as loader:
            return loader.state_dict()

    assert state("test", block_size=8) == state("test")
    assert_same(*(one_epoch(data, config(32, block_size=n), mode="test") for n in (8, 512)))
    with Loader(data, config(32, block_size=8), device="cpu") as loader:
        loader.load_state_dict(state("train", block_size=8))
        with pytest.raises(DataError, match="block_size was None and is 8"):
            loader.load_state_dict(state("train"))


def test_servers_share_out_blocks_of_the_recipes_size(data):
    pytest.importorskip("pyarrow.flight")
    cfg = config(32, block_size=12)
    with serving(data, cfg) as address, RemoteLoader([address] * 2, device="cpu") as loader:
        assert_same_batches(loader, local_batches(data, cfg))


def test_a_validation_loader_holds_no_gpu_memory_between_passes(data, cuda_double):
    with Loader(data, config(32), mode="test", device="cuda") as loader:
        for _ in range(2):
            assert consume(loader) == 60
            assert torch.cuda.memory_allocated() <= NOTHING < torch.cuda.max_memory_allocated()
            assert not loader_threads()


def test_a_training_loader_gives_its_pool_back_after_a_while(data, cuda_double, monkeypatch):
    expected = joined(local_batches(data, config(32), 3, "cuda"))
    with Loader(data, config(32), device="cuda") as loader:
        first = joined(loader)
        assert torch.cuda.memory_allocated() > NOTHING and loader_threads()
        monkeypatch.setattr(prefetcher, "_PAUSE_SECONDS", 0)
        second = joined(loader)
        eventually(lambda: torch.cuda.memory_allocated() <= NOTHING and not loader_threads())
        assert_same(joined([first, second, *loader]), expected)


@pytest.mark.gpu
def test_a_pass_may_begin_just_as_a_pause_runs_out(data, monkeypatch):
    cfg = config(16, {"dataset.gpu_decode": False})
    expected = joined(local_batches(data, cfg, 12, "cuda", batch_size=30))
    with Loader(data, cfg, device="cuda", batch_size=30) as loader:
        epochs = []
        for number in range(12):
            monkeypatch.setattr(prefetcher, "_PAUSE_SECONDS", number * 1e-4)
            epochs.append(joined(loader))
    assert_same(joined(epochs), expected)
    assert not loader_threads()  # Also those that were at work when a pause ran out.


def test_a_full_device_cache_frees_the_memory_for_decoding(data, cuda_double):
    pytest.importorskip("nvidia.nvimgcodec")
    with Loader(data, config(32, cache_data="device"), device="cuda") as loader:
        staging_bytes = loader._stages.gpu_decoder.staging_bytes
        consume(loader)
        sizes = {allocation.size for allocation in list(cuda_double.memories[0].allocations)}
    assert torch.cuda.max_memory_allocated() > staging_bytes and staging_bytes not in sizes


@pytest.mark.parametrize(
    ("room", "message"),
    [
        (1e5, r"a pool of \d+ decoded images, .* 0\.00\d+ GB.*dataset.train.block_size"),
        (1.5e6, "decoding JPEGs.*dataset.gpu_decode"),
        (2e7, "another batch, which would take 0.0503 GB.*batch size"),
    ],
)
def test_a_full_gpu_is_named_with_the_size_and_the_keys(data, cuda_double, room, message):
    pytest.importorskip("nvidia.nvimgcodec")
    with Loader(data, config(2048), device="cuda") as loader:
        torch.cuda.empty_cache()
        cuda_double.total_memory = room
        with pytest.raises(DataError, match=f"no room on cuda:0 for {message}") as caught:
            consume(loader)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), torch.cuda.OutOfMemoryError)


def test_a_cache_whose_budget_is_too_large_names_the_budget(data, cuda_double):
    cuda_double.total_memory = 50_000
    keys = {"dataset.cache_budget_gb": 1, "dataset.gpu_decode": False}
    with pytest.raises(DataError, match=r"the pixel cache.*dataset\.cache_budget_gb"):
        Loader(data, config(32, keys, cache_data="device"), device="cuda")


def test_a_full_host_names_the_block_size_too(data, monkeypatch):
    def refuse(backend, byte_count):
        if byte_count > 1000:
            raise MemoryError
        return allocate(backend, byte_count)

    allocate = HostBackend.allocate
    monkeypatch.setattr(HostBackend, "allocate", refuse)
    with Loader(data, config(32), device="cpu") as loader:  # noqa: SIM117
        with pytest.raises(MemoryError, match=r"no room on cpu .*dataset\.train\.block_size"):
            consume(loader)


def test_no_python_code_runs_when_a_batch_dies():
    """Python swallows a Ctrl-C that lands in a finalizer."""
    spares, events = SpareBuffers((4,), np.uint8, 2), []
    tensor = spares.tensor()
    address, view = tensor.data_ptr(), tensor[1:]
    del tensor
    other = spares.tensor()
    gc.collect()  # So that no other object's finalizer is seen.
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del view
    sys.setprofile(None)
    assert "call" not in events
    assert spares.tensor().data_ptr() == address != other.data_ptr()


def test_buffers_that_come_back_after_the_memory_is_freed_are_dropped(monkeypatch):
    spares, buffers = SpareBuffers((4,), np.uint8, 3), [np.zeros(4, np.uint8) for _ in range(3)]
    alive = [weakref.ref(buffer) for buffer in buffers]
    with monkeypatch.context() as patch:
        patch.setattr("yolo_data.devices.memory.aligned_empty", lambda *_: buffers.pop(0))
        tensors = [spares.tensor() for _ in range(3)]
    del tensors[0]
    assert alive[0]() is not None
    spares.free_memory()
    del tensors[0]
    assert [buffer() is not None for buffer in alive] == [False, False, True]
