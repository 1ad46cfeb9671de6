"""The range of deep images: found from the train split, or taken from each image."""

import io
import json
import logging
import shutil
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROW, assert_same, config, one_epoch, texture, write
from tests.service.serving import serving
from yolo_data import DataError, Dataset, DataWarning, Loader, from_records, mix, open_index
from yolo_data.cli import main
from yolo_data.export import export
from yolo_data.reading import bands

tifffile = pytest.importorskip("tifffile")
KEY = "dataset.value_range"


def scene(low, high, seed=0, dtype=np.uint16):
    """Return a textured 48x48 image that holds both ends, and nothing outside them."""
    grey = texture(48, 48, seed)[..., 0].astype(float)
    grey = ((grey - 40) / 170).clip(0, 1)
    values = low + (high - low) * grey
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def write_split(folder, images, split="train", **options):
    for number, pixels in enumerate(images):
        write(folder / f"labels/{split}/{number:03}.txt", ROW)
        tifffile.imwrite(write(folder / f"images/{split}/{number:03}.tif", b""), pixels, **options)
    return folder


def thermal(folder, low=8000):
    """Val's values are narrower than train's, so a range of its own would show."""
    write_split(folder, [scene(low + 20 * n, low + 200 + 20 * n, n) for n in range(6)])
    return write_split(folder, [scene(low + 100, low + 200, n + 9) for n in range(2)], "val")


def range_of(data, keys=None, mode="test"):
    with Loader(data, config(48, keys), mode=mode, device="cpu") as loader:
        return loader.cfg.dataset.value_range


def greys(data, keys=None):
    return one_epoch(data, config(48, keys), mode="test", batch_size=1).images[:, 0].numpy()


def stretched(values, low, high):
    return ((values.astype(float) - low) * 255 / (high - low)).clip(0, 255)


def record(image, **fields):
    return {"image": image, "boxes": [[4, 4, 30, 30]], "classes": [0], **fields}


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (np.uint16, 8000, 8300, [8000, 8300]),
        (np.uint16, 0, 4095, [0, 4095]),
        (np.uint16, 300, 3900, [0, 4095]),
        (np.uint16, 9000, 60000, "type"),
        (np.int16, -1000, 3000, [-1000, 3000]),
        (np.int8, -100, 100, [-100, 100]),
        (np.uint32, 70_000, 90_000, [70_000, 90_000]),
        (np.float32, 0, 255, [0, 255]),
        (np.float32, 0.125, 0.875, "type"),
        (np.float32, 0.25, 0.375, [0.25, 0.375]),
        (np.float64, -20.5, 35.5, [-20.5, 35.5]),
    ],
)
def test_the_range_holds_the_values_where_the_type_would_lose_them(
    tmp_path, dtype, low, high, expected
):
    pixels = scene(low, high, dtype=dtype)
    assert range_of(write_split(tmp_path, [pixels], "")) == expected
    ends = (0, 65535 if dtype == np.uint16 else 1) if expected == "type" else expected
    assert np.abs(greys(tmp_path)[0] - stretched(pixels, *ends)).max() < 1.01


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jp2"])
@pytest.mark.parametrize("bands", [1, 3])
def test_every_deep_format_is_measured(tmp_path, suffix, bands):
    pixels = np.dstack([scene(8000, 8300, n) for n in range(bands)])
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels, lossless)
    assert np.abs(greys(tmp_path)[0] - stretched(pixels[..., -1], 8000, 8300)).max() < 2


def test_every_way_to_a_split_gives_the_range_of_train(tmp_path, caplog):
    data = thermal(tmp_path / "data")
    train, val = (open_index(data, split) for split in ("train", "val"))
    packed = export({"train": train, "val": val}, tmp_path / "packed", "shards")
    variants = [data, data / "images/val", packed, val, val.tiles(32), train.select(images=[0])]
    variants += [*train.split(0.5), val.select(fraction=0.5), mix([val, train.select(images=[1])])]
    with caplog.at_level(logging.INFO):
        assert [range_of(opened) for opened in variants] == [[8000, 8300]] * len(variants)
    assert "dataset.value_range is [8000, 8300], which holds the values of the train" in caplog.text
    for keys in ({"dataset.val_fraction": 0.5}, {"dataset.fraction": 0.2}):
        assert range_of(data, keys) == range_of(data, keys, "train") == [8000, 8300]
    assert np.abs(greys(data)[0] - stretched(scene(8100, 8200, 9), 8000, 8300)).max() < 0.51


def test_a_train_split_that_cannot_be_read_is_refused_with_the_key(tmp_path):
    data = write(thermal(tmp_path) / "data.yaml", "{train: images/train, val: images/val, nc: 1}")
    for image in (tmp_path / "images/train").iterdir():
        image.unlink()
    with pytest.raises(DataError, match=f"set {KEY} to the range of the training.*No images"):
        range_of(data)
    assert range_of(data, {KEY: [1, 9000]}) == [1, 9000]


def test_a_dataset_shows_the_range_in_a_copy_of_its_config(tmp_path):
    cfg = config(48)
    cfg.freeze()
    assert Dataset(thermal(tmp_path), cfg, "train").cfg.dataset.value_range == [8000, 8300]
    assert cfg.dataset.value_range == []


def test_a_mix_has_one_range_even_if_a_dataset_has_no_val(tmp_path):
    both = [thermal(tmp_path / "a"), thermal(tmp_path / "b", low=8200)]
    assert range_of(mix([open_index(data, "val") for data in both])) == [8000, 8500]
    shutil.rmtree(tmp_path / "b/images/val"), shutil.rmtree(tmp_path / "b/labels/val")
    with pytest.warns(DataWarning, match="left out of the mix"):
        assert range_of(both) == range_of(both, mode="train") == [8000, 8500]


@pytest.mark.parametrize("states_size", [False, True])
def test_both_sides_of_records_share_a_range(tmp_path, states_size):
    files = sorted((thermal(tmp_path) / "images/train").iterdir())
    size = {"size": (48, 48)} if states_size else {}
    train, val = from_records([record(file, **size) for file in files], ["a"]).split(0.5)
    assert range_of(train, mode="train") == range_of(val) == [8000, 8300]


def test_every_interface_finds_the_same_pixels(tmp_path, poptorch, capsys):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.ipu import IpuLoader
    from yolo_data.service import RemoteLoader

    data, floats = thermal(tmp_path), {"model.uint_io": False, "model.precision": "single"}
    for given, same in (([], [8000, 8300]), ("image", "image")):
        cfg = config(48, {**floats, KEY: given})
        expected = one_epoch(data, config(48, {**floats, KEY: same}), mode="test").images[:2]
        assert torch.equal(Dataset(data, cfg, "test")[1][0], expected[1])
        with serving(data, cfg) as address, RemoteLoader(address, mode="test") as remote:
            assert torch.equal(next(iter(remote)).images[:2], expected)
        with IpuLoader(data, cfg, mode="test", asynchronous=False) as loader:
            assert torch.equal(next(iter(loader)).images[:2], expected)
            assert loader.cfg.dataset.value_range == same
    lone = config(48, {"dataset.test.image": str(data / "images/val/000.tif")})
    assert len(Dataset(None, lone, "test_inference")[0][0].unique()) > 90
    assert main(["check", str(data), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["splits"]
    assert found["train"]["suggested_value_range"] == [8000, 8300]


def test_a_state_holds_the_range_and_type_resumes_a_run_without_one(tmp_path):
    data = thermal(tmp_path)
    with Loader(data, config(48)) as found, Loader(data, config(48, {KEY: "type"})) as earlier:
        assert found.state_dict()["run"]["value_range"] == [8000, 8300]
        assert "value_range" not in earlier.state_dict()["run"]
        with pytest.raises(DataError, match=r"set dataset\.value_range to type"):
            found.load_state_dict(earlier.state_dict())
        with Loader(data, found.cfg) as copy:
            copy.load_state_dict(found.state_dict())
    assert np.array_equal(greys(data, {KEY: "type"})[0], scene(8100, 8200, 9) >> 8)


@pytest.mark.parametrize("cache", ["ram", "disk"])
def test_val_s_cache_follows_a_change_of_train(tmp_path, cache):
    data, keys = thermal(tmp_path), {"dataset.test.cache_data": cache}
    with Loader(data, config(48, keys), mode="test", device="cpu") as holder:
        list(holder)
        write_split(data, [scene(8000, 8600)])
        assert np.array_equal(greys(data, keys), greys(data, {KEY: [8000, 8600]}))
        assert np.array_equal(greys(data, {**keys, KEY: "image"}), greys(data, {KEY: "image"}))


def test_only_the_first_scan_of_deep_images_decodes_any(tmp_path, monkeypatch):
    decoded = []
    decode = bands.raw_pixels
    monkeypatch.setattr(bands, "raw_pixels", lambda data: decoded.append(1) or decode(data))
    ordinary = write_split(tmp_path / "ordinary", [texture(48, 48)], "")
    assert range_of(ordinary) == [] and not decoded
    deep = write_split(tmp_path / "deep", [scene(8000, 8300)] * 70, "")
    assert range_of(deep) == range_of(deep) == [8000, 8300] and len(decoded) <= 64


def test_a_hot_pixel_a_rare_fire_and_a_second_camera(tmp_path):
    images = [scene(8000 + n % 2 * 100, 8200 + n % 2 * 100, n) for n in range(128)]
    for pixels in images:
        pixels[5, 5] = 60_000
    images[0][:20] = 40_000
    assert range_of(write_split(tmp_path, images, "")) == [8000, 8300]


def test_images_that_share_no_range_are_refused_and_image_stretches_each(tmp_path):
    images = [scene(low, low + 300, low) for low in (2000, 9000, 20_000)]
    write_split(tmp_path, images, "")
    with pytest.raises(DataError, match=r"000\.tif has values from 2000 to 2300.*range to image"):
        range_of(tmp_path)
    for actual, pixels in zip(greys(tmp_path, {KEY: "image"}), images):
        assert np.abs(actual - stretched(pixels, *np.percentile(pixels, [0.1, 99.9]))).max() < 0.51


def test_a_band_that_8_bits_would_flatten_is_refused(tmp_path):
    pixels = np.dstack([scene(0, 4095), scene(9000, 9200)])
    write_split(tmp_path, [pixels], "", photometric="minisblack", planarconfig="contig")
    keys = {"model.input_channels": 2}
    with pytest.raises(DataError, match=r"band 2 of .*000\.tif would keep 6 of 256.*uint_io"):
        range_of(tmp_path, keys)
    assert range_of(tmp_path, {**keys, "model.uint_io": False}) == [0, 9200]


def test_tiles_share_the_percentiles_of_their_image(tmp_path):
    pixels = np.hstack([scene(8000, 8100), scene(8200, 8300)])
    keys = {KEY: "image", "dataset.tile_size": 48, "dataset.tile_overlap": 0}
    tiles = greys(write_split(tmp_path, [pixels], ""), keys)
    assert np.abs(np.hstack(tiles) - stretched(pixels, 8000, 8300)).max() < 0.51


@pytest.mark.parametrize("given", [[], "image", [8000, 8300]])
@pytest.mark.parametrize(
    ("dtype", "mark"),
    [(np.uint16, 60_000), (np.int16, -1), (np.float32, 99999.9), (np.float32, np.nan)],
)
def test_missing_data_is_black_and_is_not_measured(tmp_path, dtype, mark, given):
    pixels = scene(8000, 8300, dtype=dtype)
    expected = stretched(pixels, 8000, 8300)
    pixels[:30], expected[:30] = mark, 0
    write_split(tmp_path, [pixels], "", extratags=[(42113, "s", 0, str(mark), True)])
    assert np.abs(greys(tmp_path, {KEY: given})[0] - expected).max() < 0.51


def test_a_border_of_zeros_is_no_value_but_a_dark_ground_is(tmp_path):
    bordered, marks = scene(280, 310, dtype=np.float32), np.zeros((48, 48), np.uint16)
    bordered[:20], marks[:9], marks[9:20] = 0, 1000, 2000
    assert range_of(write_split(tmp_path / "a", [bordered], "")) == [280, 310]
    assert range_of(write_split(tmp_path / "b", [marks], "")) == [0, 2000]
    assert range_of(write_split(tmp_path / "c", [np.full((48, 48), 900, "u2")], "")) == "type"


def test_8_bit_images_beside_deep_ones_keep_their_pixels(tmp_path):
    write(tmp_path / "a.jpg", texture(200, 200))
    alone = greys(tmp_path)[0]
    Image.fromarray(scene(0, 1023)).save(tmp_path / "b.png")
    assert np.array_equal(greys(tmp_path)[0], alone) and greys(tmp_path)[1].max() == 255
    (tmp_path / "b.png").unlink()
    tifffile.imwrite(tmp_path / "b.tif", scene(20, 40, dtype=np.float32))
    with pytest.raises(DataError, match=r"spoil the 8-bit ones, such as .*a\.jpg.*value_range"):
        range_of(tmp_path)


@pytest.mark.gpu
def test_a_gpu_decodes_the_jpegs_and_leaves_deep_images_to_the_host(tmp_path):
    write(tmp_path / "a.jpg", texture(48, 48))
    Image.fromarray(scene(0, 1023)).save(tmp_path / "b.png")
    actual = one_epoch(tmp_path, config(48), "cuda", mode="test", batch_size=1).images[:, 0]
    assert np.abs(actual.numpy() - 1.0 * greys(tmp_path)).max() <= 4


def test_a_val_that_lies_outside_the_range_of_train_is_told(tmp_path):
    data = write_split(thermal(tmp_path), [scene(9000, 9100)] * 2, "val")
    with pytest.warns(DataWarning, match="9000 to 9100 are clipped to the range from 8000 to 8300"):
        assert range_of(data) == [8000, 8300]


def test_a_missing_extra_is_named_and_its_scan_is_not_kept(tmp_path, monkeypatch):
    data = write_split(tmp_path, [scene(20, 40, dtype=np.float32)], "")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tifffile", None)
        assert len(open_index(data)) == 1
        with pytest.raises(ImportError, match=r"yolo_data\[tiff\]"):
            range_of(data)
    assert range_of(data) == [20, 40]


def test_a_white_lowest_value_gives_the_same_picture():
    def loaded(pixels, photometric):
        file = io.BytesIO()
        tifffile.imwrite(file, pixels, photometric=photometric)
        return one_epoch(from_records([record(file.getvalue())], ["a"]), config(48), mode="test")

    assert_same(loaded(scene(0, 4095), "minisblack"), loaded(4095 - scene(0, 4095), "miniswhite"))
