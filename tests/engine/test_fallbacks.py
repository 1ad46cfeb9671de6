"""A GPU on which the kernel cannot run still gets its batches, drawn on the CPU."""

import sys
import threading
import warnings

import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset
from tests.service.serving import assert_same_batches, local_batches, serving
from yolo_data import Batch, DataError, DataWarning, Loader
from yolo_data.service import RemoteLoader

CFG = config(48)
FALLBACKS = {
    "compute capability 7.0, and the kernel needs 7.5": ("capability", (7, 0)),
    "Triton does not start .*gcc": ("triton_starts", False),
    "does not compile": ("triton_compiles", False),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 14, suffix=".jpg")


@pytest.fixture
def mps(monkeypatch):
    """Record the thread and device of each copy, and leave the batch where it is."""

    def to(batch, device):
        copies.append((threading.current_thread().name, str(device)))
        return batch

    copies = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(Batch, "to", to)
    return copies


@pytest.mark.parametrize("device", ["auto", "cuda:1"])
@pytest.mark.parametrize("reason", FALLBACKS)
def test_the_cpus_batches_arrive_on_the_device_with_one_warning(data, cuda_double, device, reason):
    setattr(cuda_double, *FALLBACKS[reason])
    with pytest.warns(DataWarning, match=f"drawn on the CPU.*{reason}") as caught:
        batches = local_batches(data, CFG, 2, device)
    assert len(caught) == 1 and not cuda_double.launches
    assert {str(part.device) for batch in batches for part in batch} == {
        device.replace("auto", "cuda:0")
    }
    assert_same(joined(batches), joined(local_batches(data, CFG, 2, "cpu")))
    assert "pageable upload" not in {copy.name for copy in cuda_double.copies}


def test_a_training_and_a_validation_loader_say_it_once(data, cuda_double, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", "Train and val")
        for mode in ("train", "test"):
            one_epoch(data, CFG, "cuda", mode=mode)
    assert ["Triton 3 is not installed" in str(each.message) for each in caught] == [True]


@pytest.mark.filterwarnings("ignore::yolo_data.DataWarning")
@pytest.mark.parametrize("cache_data", ["ram", "disk", "device"])
@pytest.mark.parametrize(("precision", "dtype"), [("half", torch.half), ("single", torch.float)])
def test_floats_and_caches_work_too(data, cuda_double, cache_data, precision, dtype):
    cuda_double.capability = (7, 0)
    cfg = config(48, {"model.uint_io": False, "model.precision": precision}, cache_data=cache_data)
    images = joined(local_batches(data, cfg, 2, "cuda")).images
    levels = joined(local_batches(data, CFG, 2, "cpu")).images
    assert torch.equal(images, (levels / 255).to(dtype))


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_server_draws_on_the_cpu(data, cuda_double, reason):
    pytest.importorskip("pyarrow.flight")
    setattr(cuda_double, *FALLBACKS[reason])
    with pytest.warns(DataWarning, match=reason), serving(data, CFG, "cuda") as address:  # noqa: SIM117
        with RemoteLoader(address, device="cpu") as loader:
            batches = list(loader)
    assert_same_batches(batches, local_batches(data, CFG))


def test_auto_leaves_a_gpu_that_torch_cannot_use(data, cuda_double):
    cuda_double.total_memory = 0
    with pytest.warns(DataWarning, match="torch cannot use the GPU"), Loader(data, CFG) as loader:
        assert next(iter(loader)).images.device == loader.device == torch.device("cpu")


def test_apples_gpu_is_given_each_batch_by_the_callers_thread(data, mps):
    cfg = config(48, {"model.uint_io": False})
    with pytest.warns(DataWarning, match="copied to mps:0"):
        loader = Loader(data, cfg, device="mps")
    with loader:
        images = torch.cat([batch.images for batch in loader])
    assert mps == [("MainThread", "mps:0")] * 4 and loader.device.type == "mps"
    assert torch.equal(images, (one_epoch(data, CFG).images / 255).half())


def test_a_remote_loader_copies_to_apples_gpu(data, mps):
    pytest.importorskip("pyarrow.flight")
    with serving(data, CFG) as address, RemoteLoader(address, device="mps") as loader:
        batches = list(loader)
    assert mps == [("MainThread", "mps:0")] * 4
    assert_same_batches(batches, local_batches(data, CFG))


def test_apples_gpu_is_refused_where_there_is_none(data, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(DataError, match="'mps', since torch finds no such GPU"):
        Loader(data, CFG, device="mps")
