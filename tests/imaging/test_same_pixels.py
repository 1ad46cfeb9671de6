"""One picture gives the same pixels in every format, and a header's claim is not believed."""

import io
import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import texture, write
from yolo_data import DataError, from_records, open_index
from yolo_data.index.notes import Kind
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import Levels
from yolo_data.pixels.decoder import DecodedForm, HostDecoder

tifffile = pytest.importorskip("tifffile")
LUMA = np.array([[0.299], [0.587], [0.114]])
STORED_FOR = {  # How a file holds an upright picture, by its orientation.
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).transpose(1, 0, 2),
    8: lambda pixels: np.rot90(pixels, -1),
}


def decoded(content, channels, value_range=()):
    index = from_records([{"image": content, "boxes": [], "classes": []}], ["a"], verbose=False)
    width, height = index.image_wh[0].tolist()
    form = DecodedForm(OutputSize(width, height), channels, Levels(value_range))
    out = np.empty((height, width, channels), np.uint8)
    HostDecoder(index, form).decode(0, np.frombuffer(content, np.uint8), out.reshape(-1))
    return out[..., ::-1]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def as_tiff(rng, stored, orientation):
    """Write (H, W, 1 to 4) bytes in one of the many ways that TIFF has."""
    count = stored.shape[2]
    options = {
        "photometric": "rgb" if count > 2 else "minisblack",
        "compression": pick(rng, None, "zlib", "lzw", "packbits", "zstd"),
        "byteorder": pick(rng, "<", ">"),
        "bigtiff": pick(rng, False, False, True),
        **pick(rng, {}, {"rowsperstrip": 7}, {"tile": (16, 16)}, {"tile": (32, 32)}),
    }
    if count in (2, 4):
        options["extrasamples"] = [pick(rng, 1, 2) if count == 2 else pick(rng, 0, 1, 2)]
    kind = pick(rng, "plain", "plain", "deep", "inverted", "deep inverted", "palette")
    if "inverted" in kind and count == 1:
        stored, options["photometric"] = 255 - stored, "miniswhite"
    if "deep" in kind:
        stored = stored.astype(np.uint16) * 257
    if kind == "palette" and count == 1:
        greys = rng.permutation(256)
        stored = np.argsort(greys).astype(np.uint8)[stored]
        options.update(photometric="palette", colormap=np.tile(greys * 257, (3, 1)).astype("u2"))
    if count == 1:
        stored = stored[..., 0]
    elif pick(rng, False, True):
        stored, options["planarconfig"] = stored.transpose(2, 0, 1), "separate"
    else:
        options["planarconfig"] = "contig"
    file = io.BytesIO()
    tifffile.imwrite(file, stored, extratags=[(274, "H", 1, orientation, True)], **options)
    return file.getvalue(), (kind, options)


def by_pillow(rng, stored, orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    image_format = pick(rng, "PNG", "WEBP", "TIFF")
    image = Image.fromarray(stored[..., 0] if stored.shape[2] == 1 else stored)
    image.save(file, image_format, exif=exif.tobytes(), lossless=True, exact=True)
    return file.getvalue(), image_format


@pytest.mark.parametrize("seed", range(3))
def test_one_picture_gives_the_same_pixels_in_every_format(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        count, orientation = pick(rng, 1, 1, 2, 3, 4), int(rng.integers(1, 9))
        width, height = rng.integers(33, 70, 2).tolist()
        picture = np.dstack([texture(width, height, seed + n) for n in range(2)])[..., :count]
        stored = np.ascontiguousarray(STORED_FOR[orientation](picture))
        content, way = pick(rng, as_tiff, as_tiff, as_tiff, by_pillow)(rng, stored, orientation)
        rgb = picture[..., :3] if count > 2 else picture[..., :1].repeat(3, axis=2)
        case = (count, orientation, way)
        assert np.array_equal(decoded(content, 3), rgb), case
        assert np.abs(decoded(content, 1) - rgb @ LUMA).max() < 1.1, case
        is_deep = "deep" in way[0]
        with_range = decoded(content, 3, (0, 65535) if is_deep else (0, 255))
        assert np.array_equal(with_range, rgb), case


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_a_tiled_tiff_of_jpegs_is_upright(orientation):
    picture, file = cv2.blur(texture(80, 56), (7, 7)), io.BytesIO()
    options = {"compression": "jpeg", "tile": (32, 32), "photometric": "rgb"}
    tags = [(274, "H", 1, orientation, True)]
    tifffile.imwrite(file, STORED_FOR[orientation](picture), extratags=tags, **options)
    assert np.abs(decoded(file.getvalue(), 3) - 1.0 * picture).mean() < 5


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_usual_tiffs_need_no_extra(monkeypatch, dtype):
    picture, file = np.dstack([texture(48, 40), texture(48, 40, 1)[..., 0]]), io.BytesIO()
    tifffile.imwrite(file, picture.astype(dtype), photometric="rgb", tile=(32, 32))
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert np.array_equal(decoded(file.getvalue(), 4, (0, 255)), picture)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tile_that_a_sparse_tiff_leaves_out_is_black(dtype):
    tile, file = texture(32, 32)[..., 0], io.BytesIO()
    options = {"shape": (32, 64), "dtype": dtype, "tile": (32, 32), "compression": "zlib"}
    tifffile.imwrite(file, iter([tile.astype(dtype), None]), **options)
    expected = np.hstack([tile, np.zeros_like(tile)])
    assert np.array_equal(decoded(file.getvalue(), 1, (0, 255))[..., 0], expected)


def test_the_tags_of_a_geotiff_print_nothing(capfd):
    file, tags = io.BytesIO(), [(33550, "d", 3, (1, 1, 0), True), (42113, "s", 0, "0", True)]
    tifffile.imwrite(file, texture(48, 40), extratags=tags)
    assert np.array_equal(decoded(file.getvalue(), 3), texture(48, 40))
    assert not capfd.readouterr().err


def tiff_claiming(width, height, bands=1):
    """Return a compressed TIFF of floats, whose one strip has a few bytes."""
    strip = zlib.compress(bytes(64))
    tags = {256: width, 257: height, 258: 32, 259: 8, 262: 1, 273: 8, 277: bands, 278: height}
    tags.update({279: len(strip), 339: 3})
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip
    return start + struct.pack("<H", len(tags)) + entries + bytes(4)


def png_claiming(width, height):
    png = bytes(cv2.imencode(".png", np.zeros((16, 16), np.uint16))[1])
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def bitmap_claiming(width, height):
    bitmap = bytes(cv2.imencode(".bmp", texture(16, 16))[1])
    return bitmap[:18] + struct.pack("<ii", width, height) + bitmap[26:]


CLAIMS = {
    "floats.tif": tiff_claiming(30_000, 30_000),
    "bands.tif": tiff_claiming(1000, 1000, bands=5000),
    "a.png": png_claiming(30_000, 30_000),
    "a.bmp": bitmap_claiming(30_000, 30_000),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_few_bytes_that_claim_a_huge_image_are_never_decoded(tmp_path, name):
    write(tmp_path / name, CLAIMS[name])
    with pytest.raises(DataError, match=rf"{name}.*bytes cannot hold the \d+x\d+ pixels"):
        open_index(tmp_path)
    write(tmp_path / "sound.png", texture(20, 20))
    index = open_index(tmp_path)
    assert len(index) == 1 and Kind.UNDECODABLE_IMAGE in [note.kind for note in index.notes]


def test_a_large_blank_image_is_no_false_claim(tmp_path):
    Image.new("1", (12_000, 12_000)).save(tmp_path / "a.png")
    assert len(open_index(tmp_path)) == 1
