"""What the loaders do only on CUDA: choosing a device, its memory, and the service's copies."""

import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset
from tests.service.serving import assert_same_batches, local_batches, serving
from yolo_data import DataError, DataWarning, Loader
from yolo_data.detect.yolov4.runners import TorchRunner
from yolo_data.service import RemoteLoader

pytestmark = pytest.mark.gpu
CFG = config(32)


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("pngs"), 14)


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("jpegs"), 14, suffix=".jpg")


@pytest.fixture(params=[0, 1])
def gpu(request):
    if request.param >= torch.cuda.device_count():
        pytest.skip("needs two CUDA devices")
    return torch.device("cuda", request.param)


@pytest.mark.parametrize("cache_data", [False, "ram", "disk", "device"])
def test_any_device_and_cache_gives_the_same_epochs(pngs, gpu, cache_data):
    batches = local_batches(pngs, config(32, cache_data=cache_data), 2, gpu)
    assert {tensor.device for batch in batches for tensor in batch} == {gpu}
    assert_same(joined(batches), joined(local_batches(pngs, CFG, 2, "cuda")))
    assert torch.cuda.current_device() == 0


def test_a_loader_on_the_second_device_leaves_the_first_alone(jpegs, cuda_double):
    batch = one_epoch(jpegs, CFG, "cuda:1")
    assert torch.cuda.max_memory_allocated(0) == 0 < torch.cuda.max_memory_allocated(1)
    assert_same(batch, one_epoch(jpegs, CFG, "cuda:0"))


def test_auto_is_the_current_device(pngs, gpu):
    with torch.cuda.device(gpu), Loader(pngs, CFG) as loader:
        assert next(iter(loader)).images.device == loader.device == gpu


def test_a_device_that_is_not_there_is_refused(pngs):
    count = torch.cuda.device_count()
    with pytest.raises(DataError, match=f"finds only {count} GPU"):
        Loader(pngs, CFG, device=f"cuda:{count}")


def test_a_group_with_no_whole_jpeg_goes_to_the_host(tmp_path):
    file = write_dataset(tmp_path, 1, suffix=".jpg") / "images/0000.jpg"
    file.write_bytes(file.read_bytes()[:-2])
    on_host = config(32, {"dataset.gpu_decode": False})
    assert_same(one_epoch(tmp_path, CFG, "cuda"), one_epoch(tmp_path, on_host, "cuda"))


def test_a_full_gpu_is_not_taken_for_a_kernel_that_does_not_compile(pngs, cuda_double):
    cuda_double.total_memory = 0
    with pytest.raises(DataError, match=r"^CUDA out of memory\. There is no room on cuda:0 for a"):
        Loader(pngs, CFG, device="cuda")


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("accelerate.utils.memory", "should_reduce_batch_size"),
        ("lightning.pytorch.utilities.memory", "is_oom_error"),
    ],
)
def test_trainers_recognise_a_full_gpu(pngs, cuda_double, module, function):
    is_out_of_memory = getattr(pytest.importorskip(module), function)
    with Loader(pngs, CFG, device="cuda") as loader, pytest.raises(DataError) as caught:
        cuda_double.total_memory = 0
        next(iter(loader))
    assert is_out_of_memory(caught.value)


def test_the_caller_never_waits_for_the_device(jpegs, cuda_double):
    with Loader(jpegs, CFG, device="cuda") as loader:
        cuda_double.syncs.clear()
        sums = [batch.images.sum() for _ in range(3) for batch in loader]
        assert len(sums) == 12 and "MainThread" not in {sync.thread for sync in cuda_double.syncs}
    assert "pageable upload" not in {copy.name for copy in cuda_double.copies}


def test_each_kernel_is_compiled_once(jpegs, cuda_double):
    local_batches(jpegs, CFG, 3, "cuda")
    launched = {launch.name for launch in cuda_double.launches}
    assert launched and sorted(each.name for each in cuda_double.compilations) == sorted(launched)


def test_every_form_of_a_recipe_is_compiled_before_the_threads_start(jpegs, cuda_double):
    local_batches(jpegs, config(32, {"training.epochs": 2}, mixup=0.5, close_mosaic=1), 3, "cuda")
    assert [each.thread for each in cuda_double.compilations] == ["MainThread"] * 3


def test_closing_a_loader_frees_the_devices_memory(jpegs, cuda_double):
    with Loader(jpegs, config(32, cache_data="device"), device="cuda") as loader:
        joined(loader)
        assert torch.cuda.memory_allocated() > 0
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info() == (cuda_double.total_memory,) * 2


def test_a_device_cache_takes_a_share_of_what_is_free(pngs, cuda_double):
    total, cuda_double.total_memory = cuda_double.total_memory, 50_000
    with pytest.warns(DataWarning, match=r"device cache holds \d+ of 14"):
        loader = Loader(pngs, config(32, cache_data="device"), device="cuda")
    assert 0 < torch.cuda.memory_allocated() < 25_000
    cuda_double.total_memory = total
    with loader:
        assert_same(joined(loader), one_epoch(pngs, CFG, "cuda"))


def test_a_model_that_does_not_fit_is_reported(cuda_double):
    runner = TorchRunner(torch.nn.Conv2d(3, 64, 1), "single", torch.device("cuda"))
    cuda_double.total_memory = 200_000
    with pytest.raises(DataError, match="smaller batch"):
        runner(torch.zeros(2, 3, 32, 32, device="cuda"))


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize(("suffix", "cache_data"), [(".png", False), (".jpg", "device")])
def test_the_real_kernels_stay_inside_their_memory(
    tmp_path, cuda_double, channels, suffix, cache_data
):
    data = write_dataset(tmp_path, 4, (9, 40), suffix)
    keys = {"model.input_channels": channels, "dataset.color": False}
    cfg = config(21, keys, cache_data=cache_data, degrees=30, mixup=0.5, cutout=0.5)
    by_stand_ins = one_epoch(data, cfg, "cuda:1")
    cuda_double.interprets = True
    by_kernels = one_epoch(data, cfg, "cuda:1")
    assert ((by_kernels.images.int() - by_stand_ins.images.int()).abs() > 2).float().mean() < 0.002


@pytest.mark.parametrize("precision", [None, "half", "single"])
def test_a_remote_loader_copies_to_its_device(pngs, gpu, precision):
    pytest.importorskip("pyarrow.flight")
    keys = {"model.uint_io": False, "model.precision": precision} if precision else {}
    with serving(pngs, config(32, keys)) as address, RemoteLoader(address, device=gpu) as loader:
        batches = list(loader)
    assert {tensor.device for batch in batches for tensor in batch} == {gpu}
    batch, expected = joined(batches), one_epoch(pngs, CFG)
    assert all(map(torch.equal, batch[1:], expected[1:]))
    dtype = {"half": torch.float16, "single": torch.float32}.get(precision)
    images = (expected.images / 255).to(dtype) if dtype else expected.images
    torch.testing.assert_close(batch.images, images)


@pytest.mark.parametrize("client", ["cpu", "cuda"])
def test_a_server_draws_on_its_device(jpegs, gpu, client):
    pytest.importorskip("pyarrow.flight")
    with serving(jpegs, CFG, str(gpu)) as address, RemoteLoader(address, device=client) as loader:
        batches = [batch for _ in range(2) for batch in loader]
    assert_same_batches(batches, [each.to(client) for each in local_batches(jpegs, CFG, 2, gpu)])
