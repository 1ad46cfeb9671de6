"""Image files of every kind, and those that break."""

import io
import sys
import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.helpers import config, joined, one_epoch, texture, write, write_dataset
from tests.imaging.encoding import FORMS, encoded
from yolo_data import DataError, DataWarning, Loader, open_index
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.imaging.headers import read_header
from yolo_data.index.notes import Kind
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder


def loaded(folder, size, device="cpu", channels=3):
    cfg = config(size, {"model.input_channels": channels})
    batch = one_epoch(folder, cfg, device, mode="test", batch_size=1)
    return batch.images[0].permute(1, 2, 0).numpy().astype(int), batch.sizes[0].tolist()


@pytest.mark.parametrize("side", [203, 397, 1001])
def test_a_jpeg_that_is_reduced_as_it_is_decoded_stays_in_place(tmp_path, side):
    image = cv2.resize(texture(64, 64), (side, side), interpolation=cv2.INTER_CUBIC)
    file = write(
        tmp_path / "a.jpg", encoded(Image.fromarray(image), "JPEG", quality=95, subsampling=0)
    )
    expected = cv2.resize(np.array(Image.open(file)), (64, 64), interpolation=cv2.INTER_AREA)
    assert np.abs(loaded(tmp_path, 64)[0] - expected).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("size", [48, 24])
def test_exif_orientation_is_applied(tmp_path, image_format, orientation, size):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(texture(48, 32))
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    content = encoded(image, image_format, exif=exif.tobytes(), **options.get(image_format, {}))
    write(tmp_path / f"turned/a.{image_format}", content)
    image.info["exif"] = exif.tobytes()
    write(tmp_path / "upright/a.png", np.array(ImageOps.exif_transpose(image)))
    (actual, wh), (expected, expected_wh) = (
        loaded(tmp_path / n, size) for n in ("turned", "upright")
    )
    assert wh == expected_wh == ([32, 48] if orientation > 4 else [48, 32])
    assert np.abs(actual - expected).max() <= 5


def test_a_pngs_exif_may_follow_its_pixels(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    png = encoded(Image.fromarray(texture(48, 32)), "PNG", exif=exif.tobytes())
    start, stop = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    write(tmp_path / "a.png", png[:start] + png[stop:-12] + png[start:stop] + png[-12:])
    assert np.array_equal(loaded(tmp_path, 48)[0][:, 8:40], np.rot90(texture(48, 32), -1))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("channels", [3, 1])
def test_every_form_of_image_has_the_configured_channels(tmp_path, name, channels):
    file = write(tmp_path / name, FORMS[name](Image.fromarray(texture(40, 40))))
    ending = b"\xff\xd9" if name == "no-end.jpg" else b""
    whole = io.BytesIO(file.read_bytes() + ending)
    expected = Image.open(whole).convert("RGB").convert("RGB" if channels == 3 else "L")
    assert np.abs(loaded(tmp_path, 40, channels=channels)[0] - np.atleast_3d(expected)).mean() < 1.5


@pytest.mark.parametrize("seed", range(5))
def test_jpeg_headers_match_pillows_and_damaged_ones_never_crash(seed):
    rng, exif = np.random.default_rng(seed), Image.Exif()
    exif[274] = int(rng.integers(1, 9))
    image = Image.fromarray(texture(*rng.integers(11, 300, 2).tolist()))
    thumbnail = encoded(image.resize((9, 9)), "JPEG")  # It has a frame header of its own.
    options = {
        "exif": exif.tobytes() + thumbnail,
        "icc_profile": bytes(70_000),
        "progressive": seed % 2,
    }
    jpeg = encoded(image, "JPEG", **options)
    tables = jpeg.rindex(b"\xff\xdb\x00")
    for content in (jpeg, jpeg[:tables] + b"junk\xff\xff" + jpeg[tables:]):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert read_header(io.BytesIO(content))[:3] == (*upright.size, exif[274])
    for _ in range(300):
        damaged = bytearray(jpeg[: rng.integers(100, len(jpeg))])
        damaged[rng.integers(2, 100)] = rng.integers(256)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's, on damaged EXIF.
            header = read_header(io.BytesIO(damaged))
        assert header is None or header.orientation in range(1, 9)


@pytest.mark.parametrize("seed", range(20))
def test_a_half_written_jpeg_is_refused_and_a_whole_one_with_zeros_after_it_is_not(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(texture(*rng.integers(40, 200, 2).tolist(), seed))
    whole = encoded(image, "JPEG", quality=int(rng.integers(30, 100)), subsampling=seed % 3)
    write(tmp_path / "a.jpg", whole)
    decoder = HostDecoder(open_index(tmp_path), DecodedForm(OutputSize(200, 200), channels=3))
    expected = cv2.imdecode(np.frombuffer(whole, np.uint8), cv2.IMREAD_COLOR).ravel()
    for data in (whole, whole + bytes(999), whole[:-2], whole[:-2] + bytes(999)):
        out = np.zeros_like(expected)
        decoder.decode(0, data, out)
        assert np.array_equal(out, expected)
    written = int(len(whole) * rng.uniform(0.5, 0.9))
    with pytest.raises(UndecodableError, match="damaged"):
        decoder.decode(0, whole[:written].ljust(len(whole), b"\0"), out)


def test_sixteen_bits_keep_their_upper_eight(tmp_path):
    image = texture(40, 40)
    cv2.imwrite(str(tmp_path / "a.png"), image[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(loaded(tmp_path, 40)[0], image)


def test_unusable_images_are_left_out_without_shifting_labels(tmp_path):
    write_dataset(tmp_path, 6)
    write(tmp_path / "images/0001.png", "<html>")
    write(tmp_path / "images/0002.png", b"")
    write(tmp_path / "images/0004.png", texture(10, 50))
    index = open_index(tmp_path)
    assert [index.boxes(i)[0, 0] for i in range(len(index))] == [0, 3, 5]
    assert [note.kind for note in index.notes] == [Kind.UNREADABLE_IMAGE] * 2 + [Kind.TINY_IMAGE]


BREAKAGES = {
    "cut short": lambda file: write(file, file.read_bytes()[:-200]),
    "removed": lambda file: file.unlink(),
    "emptied": lambda file: write(file, b""),
    "resized": lambda file: write(file, texture(200, 200)),
    "repainted": lambda file: write(file, cv2.imread(str(file))),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_an_image_that_breaks_is_rendered_blank_and_named_once(tmp_path, device, breakage):
    reason = "No such file" if breakage == "removed" else "its file has changed"
    data, cfg = write_dataset(tmp_path, 8, suffix=".jpg"), config(32, {"dataset.color": False})
    whole = one_epoch(data, cfg, device)
    with Loader(data, cfg, device=device) as loader, pytest.warns(DataWarning) as caught:
        BREAKAGES[breakage](data / "images/0003.jpg")
        batch = joined([*loader, *loader])
    assert ["0003.jpg" in str(w.message) and reason in str(w.message) for w in caught] == [True]
    assert torch.equal(batch.indices[:8], whole.indices) and torch.equal(
        batch.sizes[:8], whole.sizes
    )
    others = whole.mask() & (whole.classes() != 3)
    assert others.sum() < whole.mask().sum()
    assert torch.equal(batch.labels[:8][batch.mask()[:8]], whole.labels[others])
    changed = batch.images[:8] != whole.images
    assert changed.any() and (batch.images[:8][changed] == 114).all()


def save_as(file, image, **options):
    """Skip the test if no library here writes the format."""
    if file.suffix == ".heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    if file.suffix not in Image.registered_extensions():
        pytest.skip(f"Pillow cannot write {file.suffix}")
    image.save(file, **options)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("suffix", [".avif", ".jp2", ".gif", ".heic"])
def test_further_formats_are_decoded_as_pillow_shows_them(tmp_path, suffix, orientation, channels):
    exif = Image.Exif()
    exif[274] = orientation
    save_as(tmp_path / f"a{suffix}", Image.fromarray(texture(64, 48)), exif=exif.tobytes())
    shown = ImageOps.exif_transpose(Image.open(tmp_path / f"a{suffix}")).convert("RGB")
    expected = np.atleast_3d(np.array(shown if channels == 3 else shown.convert("L")))
    index = open_index(write(tmp_path / "a.txt", "").parent)
    decoder = HostDecoder(index, DecodedForm(OutputSize(64, 64), channels))
    pixels = np.empty(expected.shape, np.uint8)
    decoder.decode(0, np.frombuffer(decoder.read(0), np.uint8), pixels.reshape(-1))
    assert index.image_wh.tolist() == [list(shown.size)] and not index.notes
    assert np.abs(pixels[..., ::-1].astype(int) - expected).max() <= 1


def test_heic_names_its_package_and_is_read_once_that_is_installed(tmp_path, monkeypatch):
    save_as(tmp_path / "a.heic", Image.fromarray(texture(64, 48)))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(DataError, match=r"a\.heic.*pillow-heif"):
            open_index(tmp_path)
    assert len(open_index(tmp_path)) == 1


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_further_pages_are_noted(tmp_path, suffix):
    first, second = (Image.fromarray(texture(20, 20, seed)) for seed in range(2))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    write(tmp_path / "a.txt", "")
    assert [note.kind for note in open_index(tmp_path).notes] == [Kind.FURTHER_PAGES]
