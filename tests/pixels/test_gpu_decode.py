"""GPU decoding. Without a GPU it runs on nvImageCodec's CPU backend and Triton's interpreter."""

import threading

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.helpers import (
    assert_same,
    config,
    joined,
    loader_threads,
    one_epoch,
    texture,
    write,
    write_dataset,
)
from tests.imaging.encoding import FORMS, KINDS, encoded, losses, photograph
from yolo_data import DataWarning, Loader
from yolo_data.engine import assembly
from yolo_data.engine.problems import ProblemReporter
from yolo_data.pixels import gpu_decoder, nvidia_codec
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.jpeg_checks import whole_jpegs
from yolo_data.pixels.nvidia_codec import NvidiaCodec, Staging

pytest.importorskip("nvidia.nvimgcodec")
ON_HOST = {"dataset.gpu_decode": False}
TOLERANCE = 4  # Levels: the hybrid backend differs from OpenCV by 3, and a shrink rounds.


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("interpret_triton")  # For the decoder's kernel alone.
    monkeypatch.setattr(assembly, "_is_on_gpu", lambda backend: True)
    monkeypatch.setattr(assembly, "decoder_trial", lambda *_: [])  # It is slow to interpret.
    return "cpu"


@pytest.fixture
def calls(monkeypatch):
    """The size of each group that the codec was given, and each image that the host decoded."""
    record = {"groups": [], "host": set()}
    decode_group, decode_one = NvidiaCodec.decode, HostDecoder.decode

    def by_codec(self, files, targets):
        if threading.current_thread() in loader_threads():  # And not a new codec's trial.
            record["groups"].append(len(files))
        return decode_group(self, files, targets)

    def by_host(self, image_id, data, out):
        if threading.current_thread() in loader_threads():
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


def write_losses(folder):
    """Write four sound files, and some that have lost data. Return the names of those."""
    damaged = {}
    for kind in KINDS:
        whole = photograph(kind, (64, 48))
        without_middle, cut = next(losses(whole)), whole[: len(whole) * 2 // 3] + whole[-2:]
        damaged.update({f"{kind}-middle.jpg": without_middle, f"{kind}-cut.jpg": cut})
    whole = photograph("restarts", (64, 48))
    damaged["one-restart.jpg"] = (
        whole[: whole.index(b"\xff\xd0")] + whole[whole.index(b"\xff\xd1") :]
    )
    for name, content in damaged.items():
        write(folder / name, content)
    for number in range(4):
        write(folder / f"{number}.jpg", texture(32, 16, number))
    return set(damaged)


@pytest.fixture
def checked(monkeypatch):
    """The length of each file that the host was asked to judge."""
    lengths, decode_jpeg = [], gpu_decoder.decode_jpeg

    def spied(data, *arguments, **options):
        if threading.current_thread() in loader_threads():
            lengths.append(len(data))
        return decode_jpeg(data, *arguments, **options)

    monkeypatch.setattr(gpu_decoder, "decode_jpeg", spied)
    return lengths


def test_a_jpeg_that_lacks_data_goes_to_the_host(
    tmp_path, cuda_double, calls, checked, monkeypatch
):
    damaged = write_losses(tmp_path)
    monkeypatch.setattr(ProblemReporter, "report", lambda *_: None)  # It would stop at so many.
    batch = one_epoch(tmp_path, config(16), "cuda", mode="test", batch_size=len(damaged) + 4)
    assert calls["host"] == damaged
    assert (batch.images.flatten(1) == 114).all(1).sum() == len(damaged)
    assert set(checked) <= {(tmp_path / name).stat().st_size for name in damaged}


def test_each_file_is_checked_once_if_no_loss_shows(tmp_path, cuda_double, checked, monkeypatch):
    monkeypatch.setattr(Staging, "end_in_repeats", lambda _, found, *__: np.zeros(len(found), bool))
    with Loader(write_dataset(tmp_path, 4, suffix=".jpg"), config(16), mode="test") as loader:
        assert len([*loader, *loader]) == 2
    assert len(checked) == 4


def is_whole_jpeg(data, wh=(40, 30)):
    content = np.frombuffer(data, np.uint8).copy()
    return whole_jpegs(content, np.array([0, len(data)]), np.array([wh]))[0]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_file_is_caught_wherever_it_is_cut(progressive):
    thumbnail = encoded(Image.fromarray(texture(16, 16)), "JPEG")
    options = {"exif": b"Exif\0\0" + thumbnail, "progressive": progressive}
    whole = encoded(Image.fromarray(texture(40, 30)), "JPEG", **options)
    for filling in (b"", bytes(99)):
        assert not any(is_whole_jpeg(whole[:end] + filling) for end in range(len(whole)))
    assert is_whole_jpeg(whole) and is_whole_jpeg(whole + b"\0\0")
    assert not is_whole_jpeg(whole, (30, 40)) and not is_whole_jpeg(whole, (16, 16))


@pytest.mark.parametrize("seed", range(4))
def test_images_of_any_mix_of_sizes_share_the_staging_memory(
    tmp_path, device, calls, monkeypatch, seed
):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(GpuDecoder, "group_size", 4)
    for number in range(12):
        wh = rng.integers(11, rng.choice([14, 30, 120]), 2).tolist()
        write(tmp_path / f"{number}.{rng.choice(['jpg', 'JPEG'])}", texture(*wh, number))
    keys = {"model.input_channels": 3 if seed % 2 else 1}
    batch = one_epoch(tmp_path, config(41, keys), device, mode="test")
    assert not calls["host"]
    assert_close(batch, one_epoch(tmp_path, config(41, {**keys, **ON_HOST}), device, mode="test"))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("cache_data", [False, "device"])
def test_groups_are_bounded_and_slots_are_reused_safely(
    tmp_path, device, calls, monkeypatch, threads, cache_data
):
    monkeypatch.setattr(GpuDecoder, "group_size", 5)
    data, keys = write_dataset(tmp_path, 40, (20, 32), ".jpg"), {"dataset.color": False}
    cfg = config(32, keys, cache_data=cache_data, block_size=8)
    batch = one_epoch(data, cfg, device, num_workers=threads, batch_size=2)
    assert max(calls["groups"]) == 5 and not calls["host"]
    assert_close(batch, one_epoch(data, config(32, {**keys, **ON_HOST}, block_size=8), device))


def test_a_group_is_bounded_in_bytes_and_a_giant_goes_to_the_host(
    tmp_path, device, calls, monkeypatch
):
    monkeypatch.setattr(gpu_decoder, "_GROUP_BYTES", 3 * 32 * 32 * 3 + 1000)
    monkeypatch.setattr(assembly, "decoder_trial", lambda *_: [])  # Its pictures would be giants.
    for number, side in enumerate([30] * 7 + [60]):
        write(tmp_path / f"{number}.jpg", texture(side, side))
    one_epoch(tmp_path, config(20), device, mode="test", batch_size=8)
    assert max(calls["groups"]) == 3 and calls["host"] == {"7.jpg"}


def fail(codec, files, targets):
    raise RuntimeError("out of memory\nand a page of detail")


def give_nothing(codec, files, targets):
    return np.zeros(len(files), bool)


@pytest.mark.parametrize(("decode", "reason"), [(fail, "of memory"), (give_nothing, "no image")])
def test_a_codec_that_fails_leaves_its_groups_to_the_host_and_warns_once(
    tmp_path, device, monkeypatch, decode, reason
):
    data = write_dataset(tmp_path, 4, suffix=".jpg")
    with Loader(data, config(), device=device) as loader, pytest.warns(DataWarning) as caught:
        monkeypatch.setattr(NvidiaCodec, "decode", decode)
        batch = joined([*loader, *loader, *loader])
    (message,) = (str(warning.message) for warning in caught)
    assert reason in message and "\n" not in message
    assert_same(batch, one_epoch(data, config(keys=ON_HOST), device), 4)


def test_one_odd_file_goes_to_the_host_with_no_warning(tmp_path, device, calls, monkeypatch):
    def refuse_the_largest(codec, files, targets):
        return decode(codec, files, targets) & [len(file) != largest for file in files]

    data = write_dataset(tmp_path, 12, (20, 32), ".jpg")
    file = max((data / "images").iterdir(), key=lambda file: file.stat().st_size)
    decode, largest = NvidiaCodec.decode, file.stat().st_size
    monkeypatch.setattr(NvidiaCodec, "decode", refuse_the_largest)
    one_epoch(data, config(32), device, mode="test", batch_size=12)
    assert calls["host"] == {file.name}


@pytest.mark.gpu
def test_a_codec_that_writes_elsewhere_is_not_used(tmp_path, monkeypatch):
    def elsewhere(codec, memory):  # As if the library kept to buffers of its own.
        return target(codec, torch.empty_like(memory.zero_()))

    data, target = write_dataset(tmp_path, 4, suffix=".jpg"), NvidiaCodec.target
    monkeypatch.setattr(NvidiaCodec, "target", elsewhere)
    monkeypatch.setattr(NvidiaCodec, "decode", lambda _, files, __: np.ones(len(files), bool))
    with pytest.warns(DataWarning, match="decodes a .* wrongly"):
        batch = one_epoch(data, config(), "cuda")
    assert_same(batch, one_epoch(data, config(keys=ON_HOST), "cuda"))


def test_a_library_without_nvjpeg_is_named_with_its_build(tmp_path, cuda_double, monkeypatch):
    cuda_double.codec_decodes = False
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    data = write_dataset(tmp_path, 4, suffix=".jpg")
    with pytest.warns(DataWarning, match=r"no JPEG.*yolo_data\[gpu-cu12\]"):
        batch = one_epoch(data, config(), "cuda")
    assert_same(batch, one_epoch(data, config(keys=ON_HOST), "cuda"))


def test_no_group_is_larger_than_a_codecs_first(tmp_path, cuda_double, calls):
    data = write_dataset(tmp_path, 300, (11, 14), ".jpg")
    with Loader(data, config(16), device="cuda", batch_size=11, num_workers=1) as loader:
        loader.load_state_dict({**loader.state_dict(), "step": len(loader) - 1})
        assert len([*loader, *loader]) == 29
    assert max(calls["groups"]) == GpuDecoder.group_size and not cuda_double.past_the_engine


@pytest.mark.parametrize(
    ("workers", "cores", "each"), [(1, 16, 2), (4, 16, 2), (16, 16, 8), (2, 2, 1), (16, 4, 3)]
)
def test_the_codecs_threads_grow_with_the_workers_and_leave_a_core(
    tmp_path, cuda_double, monkeypatch, workers, cores, each
):
    monkeypatch.setattr(nvidia_codec, "usable_cores", lambda: cores)
    Loader(write_dataset(tmp_path, 1, suffix=".jpg"), config(), num_workers=workers).close()
    assert cuda_double.decoder_threads == [each, each]


def test_memory_is_wrapped_for_the_library_only_once(tmp_path, device, monkeypatch):
    wrapped, target = [], NvidiaCodec.target
    monkeypatch.setattr(GpuDecoder, "group_size", 2)
    with Loader(write_dataset(tmp_path, 4, (11, 14), ".jpg"), config(12), device=device) as loader:
        monkeypatch.setattr(
            NvidiaCodec, "target", lambda c, m: wrapped.append(m.data_ptr()) or target(c, m)
        )
        assert len([batch for _ in range(6) for batch in loader]) == 6
    assert 0 < len(wrapped) == len(set(wrapped))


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
def test_memory_is_flat_over_a_hundred_thousand_images(tmp_path):
    used = []  # Of this process alone, since other tests may share the GPU.
    with Loader(write_dataset(tmp_path, 1000, suffix=".jpg"), config(128), batch_size=50) as loader:
        for _ in range(10):
            assert sum(len(batch.indices) for _ in range(10) for batch in loader) == 10_000
            used.append((torch.cuda.memory_reserved(), psutil.Process().memory_info().rss))
    assert (np.ptp(used[2:], axis=0) < 100e6).all()
