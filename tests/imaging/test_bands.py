"""Images of 16 bits or floats, and of 1 to 16 bands."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROW, assert_same, config, one_epoch, texture, write
from tests.service.serving import assert_same_batches, local_batches, serving
from yolo_data import DataError, Dataset, DataWarning, Loader, from_records, open_index
from yolo_data.cli import main
from yolo_data.export import export

tifffile = pytest.importorskip("tifffile")
FLOATS = {"model.uint_io": False, "model.precision": "single"}
TWELVE_BITS = {**FLOATS, "dataset.value_range": [0, 4095]}


def bands(count, width=48, height=40, seed=0):
    """Return 12-bit values, of which the lowest bits are noise."""
    coarse = np.dstack([texture(width, height, seed + n) for n in range(6)])[..., :count]
    noise = np.random.default_rng(seed).integers(0, 16, coarse.shape)
    return (16 * coarse.astype(int) + noise).astype(np.uint16)


def write_tiff(folder, pixels, layout="contig", name="a", **options):
    write(folder / f"labels/{name}.txt", ROW)
    file = write(folder / f"images/{name}.tif", b"")
    planes = pixels.transpose(2, 0, 1)
    options.setdefault("photometric", "minisblack")
    if layout == "pages" or len(planes) == 1:
        tifffile.imwrite(file, planes[0] if len(planes) == 1 else planes, **options)
    else:
        tifffile.imwrite(
            file, pixels if layout == "contig" else planes, planarconfig=layout, **options
        )
    return folder


def loaded(data, count, keys=(), device="cpu"):
    """Return the (H, W, C) part of the one sample that shows a 48x40 image."""
    cfg = config(48, {"model.input_channels": count, **dict(keys)})
    image = one_epoch(data, cfg, device, mode="test", batch_size=1).images[0]
    return image[:, 4:44].permute(1, 2, 0).numpy().astype(float)


@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 16])
def test_twelve_bits_arrive_in_floats_in_their_order(tmp_path, layout, count):
    pixels = bands(count)
    write_tiff(tmp_path, pixels, layout)
    assert np.abs(loaded(tmp_path, count, TWELVE_BITS) * 4095 - pixels).max() < 0.01
    levels = loaded(tmp_path, count, {"dataset.value_range": [0, 4095]})
    assert np.abs(levels - pixels * (255 / 4095)).max() <= 0.501


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 16)},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"bigtiff": True, "byteorder": ">"},
        {"bitspersample": 12},
        {"photometric": "rgb", "extrasamples": [0, 0]},
    ],
    ids=str,
)
def test_tiffs_as_other_programs_write_them(tmp_path, options):
    try:
        write_tiff(tmp_path, bands(5), **options)
    except (NotImplementedError, ValueError):
        pytest.skip("this tifffile cannot write it")
    assert np.abs(loaded(tmp_path, 5, TWELVE_BITS) * 4095 - bands(5)).max() < 0.01


def test_overviews_are_no_pages_and_the_orientation_is_applied(tmp_path):
    pixels = bands(4)
    with tifffile.TiffWriter(write(tmp_path / "a.tif", b"")) as file:
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        file.write(np.rot90(pixels), extratags=[(274, "H", 1, 6, True)], **options)
        file.write(pixels[::2, ::2], subfiletype=1, **options)
    assert np.abs(loaded(tmp_path, 4, TWELVE_BITS) * 4095 - pixels).max() < 0.01
    notes = open_index(tmp_path, "test", {"model.input_channels": 4, **TWELVE_BITS}).notes
    assert [note.kind.name for note in notes] == ["NO_LABEL_FILE"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int32])
def test_other_numbers_are_mapped_and_clipped(tmp_path, dtype):
    pixels = (bands(2).astype(float) - 2000).astype(dtype)
    pixels[0, :2, 0] = (np.nan, -3e38) if dtype in (np.float32, np.float64) else -9999
    actual = loaded(
        write_tiff(tmp_path, pixels), 2, {**FLOATS, "dataset.value_range": [-999.5, 1000]}
    )
    expected = np.nan_to_num((pixels.astype(float) + 999.5) / 1999.5).clip(0, 1)
    assert np.abs(actual - expected).max() < 1e-5


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_png_of_16_bits_keeps_them(tmp_path, count):
    pixels = bands(count)
    cv2.imwrite(str(tmp_path / "a.png"), pixels[..., [2, 1, 0, 3][:count]] if count > 1 else pixels)
    assert np.abs(loaded(tmp_path, count, TWELVE_BITS) * 4095 - pixels).max() < 0.01
    as_rgb = np.broadcast_to(pixels[..., :3], (40, 48, 3))
    assert np.abs(loaded(tmp_path, 3, TWELVE_BITS) * 4095 - as_rgb).max() < 0.01
    as_grey = as_rgb @ [[0.299], [0.587], [0.114]]
    assert np.abs(loaded(tmp_path, 1, TWELVE_BITS) * 4095 - as_grey).max() < 0.1


@pytest.mark.parametrize("source", ["png", "webp", "tif", "array", "grey with alpha"])
def test_the_last_band_is_not_taken_for_alpha(tmp_path, source):
    data, pixels = tmp_path, (bands(2 if " " in source else 4) // 16).astype(np.uint8)
    pixels[:9, :, -1] = 0
    if source == "array":
        data = from_records([{"image": pixels, "boxes": [], "classes": []}], ["a"])
    elif source == "tif":
        write_tiff(tmp_path, pixels, photometric="rgb", extrasamples=["unassalpha"])
    else:
        name = "a.webp" if source == "webp" else "a.png"
        Image.fromarray(pixels).save(tmp_path / name, lossless=True, exact=True)
    assert np.array_equal(loaded(data, pixels.shape[2], {}), pixels)


def test_records_may_be_deep_arrays():
    for image in (bands(6), torch.from_numpy(bands(6).astype(np.float32)).permute(2, 0, 1)):
        index = from_records([{"image": image, "boxes": [], "classes": []}], ["a"])
        assert np.abs(loaded(index, 6, TWELVE_BITS) * 4095 - bands(6)).max() < 0.01


@pytest.mark.parametrize(
    ("count", "keys"), [(5, TWELVE_BITS), (2, {"dataset.value_range": [0, 4095]})]
)
def test_each_band_is_augmented_as_a_grey_image_is(tmp_path, device, count, keys):
    for number in range(4):
        pixels = bands(count, 70 - 12 * number, 45, number)
        write_tiff(tmp_path / "all", pixels, name=number)
        write_tiff(tmp_path / "last", pixels[..., -1:], name=number)
        grey = np.round(pixels[..., -1] * (255 / 4095)).astype(np.uint8)
        write(tmp_path / f"grey/images/{number}.png", grey)
        write(tmp_path / f"grey/labels/{number}.txt", ROW)

    def images(name, channels, keys, device="cpu"):
        cfg = config(40, {"model.input_channels": channels, **keys}, degrees=30, mixup=0.5)
        own = one_epoch(tmp_path / name, cfg, device).images[:, -1]
        return own * 255 if own.is_floating_point() else own.float()

    actual = images("all", count, keys, device)
    assert ((actual - images("grey", 1, {})).abs() > 2).float().mean() < 0.002
    tolerance = 0.05 if keys is TWELVE_BITS else 1
    assert ((actual - images("last", 1, keys)).abs() > tolerance).float().mean() < 0.002


def test_shrinking_and_tiles_keep_the_depth(tmp_path):
    pixels = bands(5, 96, 80)
    write_tiff(tmp_path, pixels, "separate")
    shrunk = pixels.reshape(40, 2, 48, 2, 5).mean(axis=(1, 3))
    assert np.abs(loaded(tmp_path, 5, TWELVE_BITS) * 4095 - shrunk).max() < 0.05
    cfg = config(48, {"model.input_channels": 5, "dataset.tile_size": 48, **TWELVE_BITS})
    last = one_epoch(tmp_path, cfg, mode="test", batch_size=1).images[-1].permute(1, 2, 0)
    assert np.abs(last.numpy() * 4095 - pixels[-48:, -48:]).max() < 0.01


@pytest.mark.parametrize("cache", ["ram", "disk"])
def test_a_cache_is_not_shared_between_ranges(tmp_path, cache):
    write_tiff(tmp_path, bands(4))
    keys = {"model.input_channels": 4, "dataset.test.cache_data": cache}
    with Loader(tmp_path, config(48, {**keys, **TWELVE_BITS}), mode="test", device="cpu") as other:
        list(other)
        for high in (8190, 4095):
            actual = loaded(tmp_path, 4, {**keys, **FLOATS, "dataset.value_range": [0, high]})
            assert np.abs(actual * high - bands(4)).max() < 0.01


def test_every_loader_and_an_export_keep_the_depth(tmp_path, poptorch):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.ipu import IpuLoader
    from yolo_data.service import RemoteLoader

    data = tmp_path / "data"
    for number in range(4):
        write_tiff(data, bands(5, seed=number), name=number)
    keys = {
        "model.input_channels": 5,
        "dataset.mean": 0.4,
        "dataset.std": [0.1, 0.2, 0.3, 0.4, 0.5],
    }
    cfg = config(48, {**keys, **TWELVE_BITS})
    with serving(data, cfg) as address, RemoteLoader(address, device="cpu") as loader:
        assert_same_batches(loader, local_batches(data, cfg))
    (expected,) = local_batches(data, cfg, mode="test")
    with IpuLoader(data, cfg, mode="test") as loader:
        batch = next(iter(loader))
        assert (batch.mean, batch.std) == (expected.mean, expected.std)
        assert torch.equal(batch.images[:4], expected.images)
    assert torch.equal(Dataset(data, cfg, "test")[2][0], expected.images[2])
    index = open_index(data)
    assert_same(one_epoch(export(index, tmp_path / "packed", "shards"), cfg, mode="test"), expected)
    with pytest.raises(DataError, match=r"0\.tif: max_side would reduce it"):
        export(index, tmp_path / "small", "shards", max_side=32)


@pytest.mark.parametrize(("count", "channels"), [(5, 3), (4, 3), (2, 1), (5, 4), (3, 4), (1, 2)])
def test_a_count_that_does_not_fit_names_the_image_and_the_key(tmp_path, capsys, count, channels):
    write_tiff(tmp_path, bands(count))
    message = rf"a\.tif does not fit: it has {count} bands?, and model.input_channels is {channels}"
    keys = {"model.input_channels": channels, **TWELVE_BITS}
    with pytest.raises(DataError, match=message):
        Loader(tmp_path, keys)
    unread = {"image": tmp_path / "images/a.tif", "size": (48, 40), "boxes": [], "classes": []}
    with pytest.raises(DataError, match=message):
        loaded(from_records([unread], ["a"]), channels, TWELVE_BITS)
    assert main(["check", str(tmp_path), "--deep", "model.input_channels", str(channels)]) == 1
    assert "error: train: an image's bands do not fit" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [0.3, 0.95])
def test_a_tiff_that_is_cut_short_is_reported(tmp_path, kept):
    file = write_tiff(tmp_path, bands(5)) / "images/a.tif"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(DataError, match=r"a\.tif cannot be decoded"):
        loaded(tmp_path, 5, TWELVE_BITS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.input_channels", 17),
        ("dataset.value_range", [5, 5]),
        ("dataset.value_range", 4095),
        ("dataset.std", [0.2, 0, 0.2]),
        ("dataset.mean", [0.5, 0.5]),
        ("dataset.fill", 256),
        ("dataset.fit", "crop"),
        ("dataset.train.zoom_range", [2, 0.1]),
    ],
)
def test_a_bad_value_names_its_key(tmp_path, key, value):
    write(tmp_path / "a.png", texture(48, 40))
    with pytest.raises(DataError, match=key):
        Loader(tmp_path, {**FLOATS, key: value}, mode="test")


@pytest.mark.parametrize("codec", ["zstd", "lzma", "lerc", "jpeg2000"])
def test_a_codec_that_opencv_lacks_gives_the_picture_too(tmp_path, codec):
    pixels = (bands(3) // 16).astype(np.uint8)
    data = write_tiff(tmp_path, pixels, compression=codec, photometric="rgb")
    assert np.abs(loaded(data, 3) - 1.0 * pixels).mean() < 1


def test_negative_values_are_black_in_the_range_of_the_type(tmp_path):
    pixels = np.resize(np.int16([-100, -9999, 25700, 32767]), (40, 48, 1))
    keys = {"dataset.value_range": "type"}
    assert loaded(write_tiff(tmp_path, pixels), 1, keys)[0, :4, 0].tolist() == [0, 0, 100, 127]


@pytest.mark.parametrize("count", [2, 5, 12])
def test_a_bare_array_from_tifffile_keeps_its_shape(tmp_path, count):
    tifffile.imwrite(tmp_path / "a.tif", bands(count))
    assert np.abs(loaded(tmp_path, count, TWELVE_BITS) * 4095 - bands(count)).max() < 0.01


@pytest.mark.parametrize("no_data", [0, 65535])
def test_a_border_of_no_data_hides_neither_flat_values_nor_a_wrong_range(tmp_path, no_data):
    pixels = 8000 + bands(1) % 300
    pixels[:4] = no_data
    data = write_tiff(tmp_path, pixels)
    assert len(np.unique(loaded(data, 1))) > 200
    with pytest.warns(DataWarning, match="8000 to 8.* clipped to the range from 0 to 4095"):
        loaded(data, 1, TWELVE_BITS)


def test_a_record_of_a_stated_size_keeps_its_depth_when_exif_turns_it(tmp_path):
    file, exif, values = tmp_path / "a.png", Image.Exif(), bands(1)[..., 0].astype(np.uint16)
    exif[274] = 6
    Image.fromarray(values).save(file, exif=exif)
    record = {"image": file, "boxes": [[4, 2, 24, 12]], "classes": [0]}
    cfg = config(48, {**TWELVE_BITS, "model.input_channels": 1})
    both = (from_records([{**record, **size}], ["ant"]) for size in ({}, {"size": (40, 48)}))
    assert_same(*(one_epoch(index, cfg) for index in both))
