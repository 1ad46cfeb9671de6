"""Pixel caches change nothing but the amount of decoding."""

import errno
import os
import signal
import warnings

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.helpers import (
    assert_same,
    config,
    finish,
    joined,
    one_epoch,
    python,
    texture,
    write,
    write_dataset,
)
from yolo_data import DataWarning, Loader, open_index
from yolo_data.cli import main
from yolo_data.devices.backends import HostBackend
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels import disk_cache
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.pixels.pool import MemoryCache

SIZE = 32


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", 12, sides=(20, 60))


def two_epochs(data, cfg, device="cpu"):
    with Loader(data, cfg, device=device) as loader:
        return joined([*loader, *loader])


def pixel_file(cache):
    (file,) = cache.glob(disk_cache.PATTERN)
    return file


@pytest.mark.parametrize("kind", [True, "ram", "disk", "device"])
def test_a_cache_gives_the_same_batches_from_one_decode(data, device, decoded, kind):
    expected = two_epochs(data, config(SIZE, block_size=5), device)
    decoded.clear()
    cfg = config(SIZE, cache_data=kind, block_size=5)
    with Loader(data, cfg, device=device, num_workers=1) as loader:
        next(iter(loader))  # A pass that is broken off leaves a cache that is partly filled.
        assert_same(joined([*loader, *loader]), expected)
    assert sorted(decoded) == list(range(12))


@pytest.mark.parametrize("kind", ["ram", "disk", "device"])
def test_a_cache_that_does_not_fit_holds_what_fits_and_says_so(data, device, decoded, kind):
    expected = two_epochs(data, config(SIZE), device)
    decoded.clear()
    cfg = config(SIZE, {"dataset.cache_budget_gb": 12e-6}, cache_data=kind)
    with pytest.warns(DataWarning, match="holds 4 of 12 images.*cache_budget_gb"):
        loader = Loader(data, cfg, device=device, num_workers=1)
    with loader:
        assert_same(joined([*loader, *loader]), expected)
    assert [decoded.count(image) > 1 for image in range(12)] == [False] * 4 + [True] * 8


def test_a_host_cache_serves_a_renderer_elsewhere():
    cache = MemoryCache(np.array([3, 2, 4]), 2, HostBackend())
    images = [np.arange(size, dtype=np.uint8) + size for size in (3, 2, 4)]
    outs = [np.zeros_like(image) for image in images]
    assert not any(cache.load(*pair) for pair in enumerate(outs))
    for pair in enumerate(images):
        cache.save(*pair)
    assert [cache.load(*pair) for pair in enumerate(outs)] == [True, True, False]
    assert [out.tolist() for out in outs] == [[3, 4, 5], [2, 3], [0] * 4]


@pytest.mark.parametrize("kind", ["ram", "disk"])
def test_an_image_that_fails_is_not_cached_and_is_tried_again(data, kind):
    file = data / "images/0003.png"
    content = file.read_bytes()
    with Loader(data, config(SIZE, cache_data=kind), device="cpu") as loader:
        file.unlink()
        with pytest.warns(DataWarning, match="0003"):
            assert 3 not in joined(loader).classes()
        write(file, content)
        with warnings.catch_warnings():
            # Jobs overlap, so a batch with the image may come before one that still lacks it.
            warnings.filterwarnings("ignore", ".*0003.png cannot be decoded")
            for _ in range(60):  # Past all that was made ahead.
                list(loader)
        mended = joined(loader)
    with Loader(data, config(SIZE), device="cpu") as loader:
        loader.set_epoch(61)
        assert_same(mended, joined(loader))


def test_ranks_and_later_runs_share_one_file(data, cache, decoded):
    cfg = config(SIZE, {"dataset.mosaic": False}, cache_data="disk")
    ranks = [Loader(data, cfg, device="cpu", batch_size=6, rank=r, world_size=2) for r in (0, 1)]
    first = joined(batch for rank in ranks for batch in rank)
    for rank in ranks:
        rank.close()
    decoded.clear()
    assert_same(one_epoch(data, cfg), first)
    assert not decoded and disk_cache.contents_of(pixel_file(cache))[2:4] == (12, 12)


def test_an_image_that_is_turned_during_a_run_is_not_cached_wrongly(data):
    image, exif = Image.open(data / "images/0005.png").copy(), Image.Exif()
    exif[274] = 3
    loader = Loader(data, config(SIZE, cache_data="disk"))
    with loader, pytest.warns(DataWarning, match="0005.png.*has changed"):
        image.save(data / "images/0005.png", exif=exif.tobytes())
        list(loader)
    assert_same(one_epoch(data, config(SIZE, cache_data="disk")), one_epoch(data, config(SIZE)))


def repaint_one(data):
    file = data / "images/0005.png"
    write(file, texture(*Image.open(file).size, seed=99))


@pytest.mark.parametrize(
    ("change", "decoded_again"),
    [(repaint_one, {5}), (lambda data: (data / "images/0000.png").unlink(), set(range(11)))],
)
def test_the_disk_cache_notices_changed_images(data, cache, decoded, change, decoded_again):
    one_epoch(data, config(SIZE, cache_data="disk"))
    change(data)
    expected = one_epoch(data, config(SIZE))
    decoded.clear()
    assert_same(one_epoch(data, config(SIZE, cache_data="disk")), expected)
    assert set(decoded) == decoded_again and pixel_file(cache)


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: old[:-5000],
        lambda old: old[:-9000] + bytes(9000),
        lambda old: old[::-1],
    ],
)
def test_a_damaged_disk_cache_mends_itself(data, cache, damage):
    expected = one_epoch(data, config(SIZE, cache_data="disk"))
    whole = pixel_file(cache).read_bytes()
    write(pixel_file(cache), damage(whole))
    assert_same(one_epoch(data, config(SIZE, cache_data="disk")), expected)
    assert pixel_file(cache).read_bytes() == whole


def disk_cache_of(data, cache):
    """Return a full cache, and each image's flat pixels."""
    decoder = HostDecoder(open_index(data), DecodedForm(OutputSize(SIZE, SIZE), 3))
    store = disk_cache.DiskCache(disk_cache.cache_file(cache, decoder), decoder)
    images = [np.empty(size, np.uint8) for size in decoder.stored_bytes]
    for image_id, image in enumerate(images):
        decoder.decode(image_id, decoder.read(image_id), image)
        store.save(image_id, image)
    return store, images


def test_any_changed_bit_of_an_image_that_was_read_before_is_a_miss(data, cache):
    store, (*_, last) = disk_cache_of(data, cache)
    out, whole = np.empty_like(last), store.file.read_bytes()
    for from_end in (*range(1, 20), len(last)):
        for bit in (1, 128):
            assert store.load(11, out) and np.array_equal(out, last)
            damaged = bytearray(whole)
            damaged[-from_end] ^= bit
            write(store.file, damaged)
            assert not store.load(11, out) and not store.load(11, out)
            store.save(11, last)


def test_a_disk_cache_that_is_damaged_during_a_run_mends_itself(data, cache):
    keys = {"dataset.test.cache_data": "disk"}
    with Loader(data, config(SIZE, keys), mode="test", device="cpu") as loader:
        expected, _ = joined(loader), joined(loader)
        whole = pixel_file(cache).read_bytes()
        with open(pixel_file(cache), "r+b") as file:
            file.seek(len(whole) // 2)
            file.write(bytes(len(whole) // 4))
        for _ in range(30):  # Past all that was made ahead.
            assert_same(joined(loader), expected)
    assert pixel_file(cache).read_bytes() == whole
    assert str(pixel_file(cache)) not in [file.path for file in psutil.Process().open_files()]


def mount_read_only(folder, monkeypatch):
    """Permissions would not stop root."""

    def opened(path, flags, *arguments, **options):
        if str(path).startswith(str(folder)) and flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return really_opened(path, flags, *arguments, **options)

    really_opened = os.open
    monkeypatch.setattr(os, "open", opened)


def test_a_disk_cache_is_read_on_a_read_only_mount(data, cache, decoded, monkeypatch):
    cfg = config(SIZE, {"dataset.cache_budget_gb": 1e-9}, cache_data="disk")  # It needs no room.
    build = [
        "cache",
        "build",
        "--mode",
        "train",
        "--data",
        str(data),
        "model.image_size",
        str(SIZE),
    ]
    expected = one_epoch(data, config(SIZE, cache_data="disk"))
    whole = pixel_file(cache).read_bytes()
    mount_read_only(cache / "pixels", monkeypatch)
    decoded.clear()
    assert_same(one_epoch(data, cfg), expected)
    assert main(build) == 0 and not decoded

    repaint_one(data)
    with pytest.warns(DataWarning, match="cannot be written, and holds 11 of 12"):
        batch = one_epoch(data, cfg)
    assert set(decoded) == {5} and pixel_file(cache).read_bytes() == whole
    assert_same(batch, one_epoch(data, config(SIZE)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        assert main(build) == 1


def test_a_full_disk_warns_once_and_a_later_run_goes_on(data, cache, decoded, monkeypatch):
    expected, pwrite, room = one_epoch(data, config(SIZE)), os.pwrite, [15_000]

    def filling(number, content, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = pwrite(number, content[: room[0]], offset)
        room[0] -= written
        return written

    with monkeypatch.context() as patch, pytest.warns(DataWarning, match="No space") as caught:
        warnings.filterwarnings("ignore", "About .* of the objects")  # The images are tiny.
        patch.setattr(os, "pwrite", filling)
        assert_same(one_epoch(data, config(SIZE, cache_data="disk"), num_workers=1), expected)
    held = disk_cache.contents_of(pixel_file(cache)).held
    decoded.clear()
    assert_same(one_epoch(data, config(SIZE, cache_data="disk")), expected)
    assert len(caught) == 1 and 0 < held == 12 - len(set(decoded))


KILLED_BUILD = """
import itertools, os, signal, sys
from yolo_data.cli import main
pwrite, calls = os.pwrite, itertools.count()

def dying(number, content, offset):
    if next(calls) == 9:
        pwrite(number, content[:20], offset)
        os.kill(os.getpid(), signal.SIGKILL)
    return pwrite(number, content, offset)

os.pwrite = dying
import yolo_data.support.parallel
yolo_data.support.parallel.usable_cores = lambda: 1  # So the order is fixed.
main(["cache", "build", "--data", *sys.argv[1:]])
"""


def test_a_build_that_is_killed_keeps_what_it_finished(data, decoded):
    status, _, errors = finish(python("-c", KILLED_BUILD, data, "model.image_size", SIZE))
    assert status == -signal.SIGKILL, errors
    cached = one_epoch(data, config(SIZE, cache_data="disk"))
    assert set(decoded) == set(range(4, 12))
    assert_same(cached, one_epoch(data, config(SIZE)))


def test_a_disk_cache_that_cannot_be_made_only_warns(data, cache):
    write(cache / "pixels", "not a folder")
    with pytest.warns(DataWarning, match="Cannot use the pixel cache"):
        assert_same(one_epoch(data, config(SIZE, cache_data="disk")), one_epoch(data, config(SIZE)))


def test_the_command_builds_lists_and_clears(data, tmp_path, cache, decoded, capsys):
    other = write_dataset(tmp_path / "other", 2)
    for dataset in (data, other):
        assert main(["cache", "build", "--data", str(dataset), "model.image_size", str(SIZE)]) == 0
    decoded.clear()
    one_epoch(data, config(SIZE, cache_data="disk"))
    assert not decoded
    mine = [write(cache / "pixels/mine.txt", ""), write(cache / "index/mine.npy", "")]
    write(cache / f"pixels/{'0' * 16}-{'0' * 16}.v1.pixels", "junk")
    capsys.readouterr()
    assert main(["cache", "clear", "--data", str(other)]) == main(["cache", "list"]) == 0
    removed, found = capsys.readouterr().out.split("Removed 4 caches")
    assert "2 of 2 images" in removed and "12 of 12 images at 32 px" in found
    assert "unreadable" in found and "Found 5 caches" in found
    assert main(["cache", "clear"]) == 0
    assert sorted(filter(os.path.isfile, cache.rglob("*"))) == sorted(mine)
    assert main(["cache", "build"]) == 1
