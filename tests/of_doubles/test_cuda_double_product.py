"""Faults that are planted in the product are caught by the CUDA double, on any of its threads."""

import re
from contextlib import contextmanager

import pytest
import torch

from tests.helpers import config, one_epoch, write_dataset
from tests.service.serving import serving
from yolo_data import Loader
from yolo_data.devices.backends import CudaBackend
from yolo_data.pixels import nvidia_codec, pool
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.service import RemoteLoader, clients

CFG = config(32)


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    """The host decodes these, so no wait for the codec happens to hide a fault."""
    return write_dataset(tmp_path_factory.mktemp("pngs"), 16)


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    pytest.importorskip("nvidia.nvimgcodec")
    return write_dataset(tmp_path_factory.mktemp("jpegs"), 16, suffix=".jpg")


def consume(loader):
    """Use batches as training does, with no wait on the host."""
    with loader:
        for batch in loader:
            batch.images.sum()


def assert_caught(double, pattern):
    double.finish()
    faults = double.take_faults()
    assert any(re.match(pattern, fault) for fault in faults), faults


def without_wait_event(backend, batch, event):
    for tensor in batch:
        tensor.record_stream(torch.cuda.current_stream(backend.device))
    return batch


def without_record_stream(backend, batch, event):
    torch.cuda.current_stream(backend.device).wait_event(event)
    return batch


BACKEND_FAULTS = {
    "no wait_event": ("hand_over", without_wait_event, "Race.* yolo_data/"),
    "no record_stream": ("hand_over", without_record_stream, "Early free.*no record_stream"),
    "an empty event": ("record_event", lambda backend: torch.cuda.Event(), "Race.* yolo_data/"),
    "the default stream": ("bind_thread", lambda backend: None, "(Race|Early free).* yolo_data/"),
}


@pytest.mark.parametrize("name", BACKEND_FAULTS)
def test_a_broken_backend_is_caught(pngs, cuda_double, monkeypatch, name):
    method, replacement, pattern = BACKEND_FAULTS[name]
    consume(Loader(pngs, CFG, device="cuda"))
    assert not cuda_double.faults
    monkeypatch.setattr(CudaBackend, method, replacement)
    consume(Loader(pngs, CFG, device="cuda"))
    assert_caught(cuda_double, pattern)


@pytest.mark.parametrize("name", BACKEND_FAULTS)
def test_a_remote_loaders_broken_backend_is_caught(pngs, cuda_double, monkeypatch, name):
    pytest.importorskip("pyarrow.flight")
    method, replacement, pattern = BACKEND_FAULTS[name]
    monkeypatch.setattr(CudaBackend, method, replacement)
    with serving(pngs, CFG) as address, torch.cuda.stream(torch.cuda.Stream()):
        consume(RemoteLoader(address, device="cuda"))
    assert_caught(cuda_double, pattern)


def test_threads_that_stay_on_the_first_device_are_caught(pngs, cuda_double, monkeypatch):
    def adopt_only_the_stream(backend):
        adopt(backend)
        torch.cuda.set_device(0)

    adopt = CudaBackend.bind_thread
    monkeypatch.setattr(CudaBackend, "bind_thread", adopt_only_the_stream)
    consume(Loader(pngs, CFG, device="cuda:1"))
    assert_caught(
        cuda_double, r"Wrong device: yolo_data/render/gpu\w*.py:\d+ .* cuda:1 on .* cuda:0"
    )


def test_a_staging_buffer_that_is_used_again_is_caught(pngs, cuda_double, monkeypatch):
    buffer = torch.empty(2**20, dtype=torch.uint8, pin_memory=True)

    @contextmanager
    def writing(backend, target):
        staging = buffer[: target.nbytes].view(target.dtype).view(target.shape)
        yield staging.numpy()
        target.copy_(staging, non_blocking=True)

    monkeypatch.setattr(CudaBackend, "writing", writing)
    consume(Loader(pngs, CFG, device="cuda", num_workers=1))
    assert_caught(cuda_double, "No host wait: pinned memory is changed while yolo_data/")


def test_an_address_outside_the_pool_is_caught(pngs, cuda_double, monkeypatch):
    def misplaced(places, slots, addresses):
        return lease(places, slots, addresses + 2**40 * (addresses != 0))

    lease = pool.Lease
    monkeypatch.setattr(pool, "Lease", misplaced)
    with pytest.raises(Exception, match="illegal memory access"):
        consume(Loader(pngs, CFG, device="cuda"))
    assert_caught(cuda_double, "CUDA error: an illegal .* at yolo_data/render/")


def test_decoding_over_the_last_group_without_a_wait_is_caught(jpegs, cuda_double, monkeypatch):
    monkeypatch.setattr(GpuDecoder, "group_size", 2)
    loader = Loader(jpegs, CFG, device="cuda", num_workers=1)
    loader._stages.gpu_decoder._is_intact[:] = True  # The first look at a file also waits.
    monkeypatch.setattr(CudaBackend, "wait", lambda backend: None)
    consume(loader)
    assert_caught(cuda_double, "Race: yolo_data/pixels/nvidia_codec.* writes .*gpu_decoder.* reads")


def test_reading_the_codecs_images_without_a_wait_is_caught(jpegs, cuda_double, monkeypatch):
    monkeypatch.setattr(nvidia_codec, "sleep_until_done", lambda stream: None)
    one_epoch(jpegs, CFG, "cuda", num_workers=1)
    assert_caught(cuda_double, "Race: yolo_data/pixels/.* reads .* yolo_data/pixels/.* writes")


def test_a_codec_with_a_stream_of_another_device_is_caught(jpegs, cuda_double, monkeypatch):
    one_epoch(jpegs, CFG, "cuda:1")  # The backend's own stream now exists, and is right.
    stream = torch.cuda.Stream
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority=0: stream(0))
    one_epoch(jpegs, CFG, "cuda:1")
    assert_caught(cuda_double, "Wrong device: yolo_data/pixels/nvidia_codec.py")


def test_an_early_read_on_a_thread_of_grpcs_is_caught(pngs, cuda_double, monkeypatch):
    pytest.importorskip("pyarrow.flight")
    monkeypatch.setattr(clients, "_on_host", lambda each: each.to("cpu", non_blocking=True).numpy())
    with serving(pngs, CFG, "cuda") as address:
        consume(RemoteLoader(address, device="cpu"))
    assert_caught(cuda_double, "No host wait: yolo_data/service/clients.py")
