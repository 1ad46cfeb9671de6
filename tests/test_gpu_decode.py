"""GPU decoding. Without a GPU it runs on nvImageCodec's CPU backend and Triton's interpreter."""

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.helpers import assert_same, config, joined, one_epoch, texture, write, write_dataset
from tests.test_images import FORMS, encoded
from yolo_data import DataWarning, Loader
from yolo_data.engine import assembly
from yolo_data.lanes import CudaLane, HostLane
from yolo_data.pixels import GpuDecoder, HostDecoder, gpu_decoder
from yolo_data.pixels.nvidia_codec import NvidiaCodec
from yolo_data.plan import epoch

pytest.importorskip("nvidia.nvimgcodec")
ON_HOST = {"dataset.gpu_decode": False}
TOLERANCE = 4  # Levels: the hybrid backend differs from OpenCV by 3, and a shrink rounds.


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("interpret_triton")  # For the decoder's kernel alone.
    monkeypatch.setattr(assembly, "_decodes_on", lambda device: True)
    return "cpu"


@pytest.fixture
def calls(monkeypatch):
    """The size of each group that the codec was given, and each image that the host decoded."""
    record = {"groups": [], "host": set()}
    decode_group, decode_one = NvidiaCodec.decode, HostDecoder.decode

    def by_codec(self, files):
        record["groups"].append(len(files))
        return decode_group(self, files)

    def by_host(self, image_id, data, out):
        record["host"].add(self.index.path(image_id).split("/")[-1])
        decode_one(self, image_id, data, out)

    monkeypatch.setattr(NvidiaCodec, "decode", by_codec)
    monkeypatch.setattr(HostDecoder, "decode", by_host)
    return record


def assert_close(batch, other):
    assert all(map(torch.equal, batch[1:], other[1:]))
    assert (batch.images.int() - other.images.int()).abs().max() <= TOLERANCE


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("size", [60, 23])
def test_every_orientation_and_size_matches_the_host(tmp_path, device, calls, channels, size):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        image = Image.fromarray(texture(38 + orientation, 23 * (1 + orientation % 2), orientation))
        write(tmp_path / f"{orientation}.jpg", encoded(image, "JPEG", exif=exif.tobytes()))
    keys = {"model.input_channels": channels}
    batch = one_epoch(tmp_path, config(size, keys), device, mode="test")
    assert calls["groups"] and not calls["host"]
    assert_close(batch, one_epoch(tmp_path, config(size, {**keys, **ON_HOST}), device, mode="test"))


def test_a_large_photograph_is_shrunk_as_opencv_would(tmp_path, device, calls):
    file = write(tmp_path / "a.jpg", texture(203, 151))
    batch = one_epoch(tmp_path, config(64), device, mode="test", batch_size=1)
    expected = cv2.resize(np.array(Image.open(file)), (64, 48), interpolation=cv2.INTER_AREA)
    actual = batch.images[0, :, 8:56].permute(1, 2, 0).numpy().astype(int)
    assert np.abs(actual - expected).max() <= TOLERANCE and not calls["host"]


def test_files_of_every_kind_in_one_batch(tmp_path, device, calls):
    image = Image.fromarray(texture(40, 30))
    for name, form in FORMS.items():
        write(tmp_path / name, form(image))
    whole = encoded(image, "JPEG")
    for name in ("cut.jpg", "gone.jpg", "junk.jpg", "resized.jpg"):
        write(tmp_path / name, whole)
    loaders = [
        Loader(tmp_path, config(40, keys), mode="test", device=device, batch_size=20)
        for keys in (None, ON_HOST)
    ]
    write(tmp_path / "cut.jpg", whole[:-300])
    write(tmp_path / "junk.jpg", whole[:2] + bytes(99) + whole[-2:])
    write(tmp_path / "resized.jpg", texture(400, 300))
    (tmp_path / "gone.jpg").unlink()
    with loaders[0], pytest.warns(DataWarning) as caught:
        batch = joined(loaders[0])
    assert len([warning for warning in caught if "cannot be decoded" in str(warning.message)]) == 4
    assert {"cut.jpg", "junk.jpg", "resized.jpg", "png.jpg", "no-end.jpg", "a.webp"} <= calls[
        "host"
    ]
    assert not {"progressive.jpg", "grey.jpg", "trailing.jpg"} & calls["host"]
    with loaders[1], pytest.warns(DataWarning):
        assert_close(batch, joined(loaders[1]))


def test_a_cut_file_is_caught_wherever_it_is_cut():
    thumbnail = encoded(Image.fromarray(texture(16, 16)), "JPEG")
    whole = encoded(Image.fromarray(texture(40, 30)), "JPEG", exif=b"Exif\0\0" + thumbnail)
    scan_start = whole.rindex(b"\xff\xda") + 2
    assert not any(gpu_decoder.is_whole_jpeg(whole[:end]) for end in range(scan_start, len(whole)))
    assert gpu_decoder.is_whole_jpeg(whole) and gpu_decoder.is_whole_jpeg(whole + b"\0\0")


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("cache_data", [False, "device"])
def test_groups_are_bounded_and_slots_are_reused_safely(
    tmp_path, device, calls, monkeypatch, threads, cache_data
):
    monkeypatch.setattr(epoch, "MAX_BLOCK", 8)
    monkeypatch.setattr(GpuDecoder, "group_size", 5)
    data, keys = write_dataset(tmp_path, 40, (20, 32), ".jpg"), {"dataset.color": False}
    cfg = config(32, keys, cache_data=cache_data)
    batch = one_epoch(data, cfg, device, num_workers=threads, batch_size=2)
    assert max(calls["groups"]) == 5 and not calls["host"]
    assert_close(batch, one_epoch(data, config(32, {**keys, **ON_HOST}), device))


def test_a_group_is_bounded_in_bytes_and_a_giant_goes_to_the_host(
    tmp_path, device, calls, monkeypatch
):
    monkeypatch.setattr(gpu_decoder, "_GROUP_BYTES", 3 * 20 * 20 * 3)
    for number, side in enumerate([20] * 7 + [40]):
        write(tmp_path / f"{number}.jpg", texture(side, side))
    one_epoch(tmp_path, config(20), device, mode="test")
    assert max(calls["groups"]) == 3 and calls["host"] == {"7.jpg"}


def test_the_codecs_memory_is_kept_until_the_lane_has_been_waited_for(
    tmp_path, device, monkeypatch
):
    events, decode = [], NvidiaCodec.decode

    class Owner(list):
        def __del__(self):
            events.append("freed")

    def tracked(self, files):
        return [image._replace(owner=Owner([image.owner])) for image in decode(self, files)]

    monkeypatch.setattr(NvidiaCodec, "decode", tracked)
    lane = CudaLane if device == "cuda" else HostLane
    wait = lane.wait
    monkeypatch.setattr(lane, "wait", lambda self: (wait(self), events.append("waited")))
    write(tmp_path / "a.jpg", texture(20, 20))
    one_epoch(tmp_path, config(20), device, mode="test", num_workers=1)
    assert events[:2] == ["waited", "freed"] and events[-1] == "freed"


def test_a_codec_that_fails_leaves_its_group_to_the_host(tmp_path, device, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("out of memory")

    data = write_dataset(tmp_path, 4, suffix=".jpg")
    monkeypatch.setattr(NvidiaCodec, "decode", fail)
    with pytest.warns(DataWarning, match="out of memory"):
        batch = one_epoch(data, config(), device)
    assert_same(batch, one_epoch(data, config(keys=ON_HOST), device))


def test_a_disk_cache_uses_the_host_decoder_within_its_tolerance(tmp_path, device, calls):
    write(tmp_path / "a.jpg", cv2.resize(texture(32, 24), (96, 72), interpolation=cv2.INTER_CUBIC))
    cached, direct = (
        one_epoch(
            tmp_path,
            config(32, {"dataset.test.cache_data": kind}),
            device,
            mode="test",
            batch_size=1,
        )
        for kind in ("disk", False)
    )
    assert calls["host"] and calls["groups"]
    assert (cached.images.float() - direct.images).abs().mean() < 2


def test_a_library_that_does_not_start_leaves_the_host_decoder(tmp_path, device, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("the driver is too old")

    data = write_dataset(tmp_path, 4, suffix=".jpg")
    monkeypatch.setattr(NvidiaCodec, "__init__", refuse)
    with pytest.warns(DataWarning, match="too old"):
        assert_same(
            one_epoch(data, config(), device), one_epoch(data, config(keys=ON_HOST), device)
        )


@pytest.mark.real_gpu
def test_memory_is_flat_over_half_a_million_images(tmp_path):
    used = []
    with Loader(write_dataset(tmp_path, 1000, suffix=".jpg"), config(128), batch_size=50) as loader:
        for _ in range(10):
            assert sum(len(batch.indices) for _ in range(50) for batch in loader) == 50_000
            free, total = torch.cuda.mem_get_info()
            used.append((total - free, psutil.Process().memory_info().rss))
    assert (np.ptp(used[2:], axis=0) < 200e6).all()
