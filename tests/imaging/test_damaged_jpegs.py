"""A JPEG that has lost data is damaged on every path, and a harmless flaw costs nothing."""

import re

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import config, one_epoch, write, write_dataset
from tests.imaging.encoding import END, KINDS, WH, encoded, losses, photograph
from yolo_data import DataWarning, from_records, open_index
from yolo_data.cli import main
from yolo_data.imaging import jpegs
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.index.notes import Kind
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder

every_kind = pytest.mark.parametrize("kind", KINDS)


def with_zeros_in_scan_header(data):
    """Some phones write these."""
    end = data.index(b"\xff\xda") + 2 + data[data.index(b"\xff\xda") + 3]
    return data if b"\xff\xc2" in data else data[: end - 3] + bytes(3) + data[end:]


HARMLESS = {
    "none": lambda data: data,
    "no end marker": lambda data: data[:-2],
    "stray bytes in the header": lambda data: data.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "stray bytes at the end": lambda data: data[:-2] + b"left in a camera's buffer" + END,
    "stray bytes at restarts": lambda data: re.sub(
        rb"\xff[\xd0-\xd7]", rb"some padding\g<0>", data
    ),
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "zeros in the scan's header": with_zeros_in_scan_header,
    "a trailer": lambda data: data + b"a motion photo's video \xff\xda",
}


def decodings(folder, whole):
    """Return a function for each way in which the host decodes the file."""
    index = open_index(write(folder / "a.jpg", whole).parent)

    def decoding(index, side, channels):
        decoder = HostDecoder(index, DecodedForm(OutputSize(side, side), channels))

        def decode(data):
            out = np.zeros(decoder.stored_bytes[0], np.uint8)
            decoder.decode(0, np.frombuffer(data, np.uint8), out)
            return out

        return decode

    forms = [(index, 200, 3), (index, 200, 1), (index, 50, 3), (index, 16, 1)]
    return [decoding(*form) for form in (*forms, (index.tiles(64), 64, 3))]


@every_kind
def test_a_jpeg_that_has_lost_data_is_damaged(tmp_path, capfd, kind):
    whole = photograph(kind)
    for decode in decodings(tmp_path, whole):
        for data in losses(whole):
            with pytest.raises(UndecodableError, match="damaged"):
                decode(data)
    assert not capfd.readouterr().err


@every_kind
def test_a_harmless_flaw_hides_no_loss(kind):
    for name, flaw in HARMLESS.items():
        for data in losses(photograph(kind)):
            assert jpegs.decode_jpeg(flaw(data), 3, WH) is None, name


@every_kind
def test_a_harmless_flaw_changes_no_pixel(tmp_path, capfd, kind):
    whole = photograph(kind)
    for decode in decodings(tmp_path, whole):
        for name, flaw in HARMLESS.items():
            difference = np.abs(decode(flaw(whole)).astype(int) - decode(whole)).max()
            assert difference <= (2 if kind == "cmyk" else 0), name  # Libraries round inks apart.
    assert not capfd.readouterr().err


def test_a_jpeg_that_only_the_lenient_decoder_reads(monkeypatch):
    def refuse(*arguments, **options):
        raise ValueError("Could not determine subsampling level of JPEG image")

    monkeypatch.setattr(jpegs.simplejpeg, "decode_jpeg", refuse)
    for kind in ("baseline", "restarts", "progressive"):
        whole = photograph(kind)
        expected = cv2.imdecode(np.frombuffer(whole, np.uint8), cv2.IMREAD_COLOR)
        assert np.array_equal(jpegs.decode_jpeg(whole, 3, WH), expected)
        assert all(jpegs.decode_jpeg(data, 3, WH) is None for data in losses(whole))


def test_the_loader_and_a_deep_check_name_the_file(tmp_path, capsys):
    file = write_dataset(tmp_path, 8, (100, 130), ".jpg") / "images/0003.jpg"
    write(file, next(losses(file.read_bytes())))
    with pytest.warns(DataWarning, match="0003.jpg.*damaged"):
        assert 3 not in one_epoch(tmp_path, config()).classes()
    main(["check", str(tmp_path), "--deep"])
    assert re.search(r"cannot be decoded.*0003\.jpg", capsys.readouterr().out, re.DOTALL)


def test_a_turned_record_of_stated_size_is_judged_too(tmp_path, capfd):
    exif = Image.Exif()
    exif[274] = 3
    file = write(tmp_path / "a.jpg", next(losses(photograph("baseline", exif=exif.tobytes()))))
    record = {"image": file, "size": WH, "boxes": [[0, 0, 50, 50]], "classes": [0]}
    decoder = HostDecoder(from_records([record], ["any"]), DecodedForm(OutputSize(200, 200), 3))
    with pytest.raises(UndecodableError, match="damaged"):
        decoder.decoded_bgr(0, decoder.read(0))
    assert "JPEG" not in capfd.readouterr().err


@pytest.mark.parametrize("side", [2000, 32000])
@pytest.mark.parametrize("kind", ["baseline", "progressive"])
def test_a_size_that_the_file_cannot_hold_is_never_decoded(tmp_path, monkeypatch, kind, side):
    small = photograph(kind, (16, 16))
    at = re.search(rb"\xff[\xc0\xc2]", small).start() + 5
    claiming = small[:at] + side.to_bytes(2, "big") * 2 + small[at + 4 :]
    write(write_dataset(tmp_path, 1) / "images/a.jpg", claiming)
    monkeypatch.setattr(jpegs, "simplejpeg", None)
    index = open_index(tmp_path)
    assert len(index) == 1 and [note.kind for note in index.notes] == [Kind.UNDECODABLE_IMAGE]
    assert jpegs.decode_jpeg(claiming, 3, (side, side)) is None


@pytest.mark.parametrize("progressive", [False, True])
def test_the_flattest_picture_is_long_enough(tmp_path, progressive):
    flat = encoded(
        Image.new("L", (3000, 3000), 128), "JPEG", optimize=True, progressive=progressive
    )
    assert len(open_index(write(tmp_path / "a.jpg", flat).parent)) == 1
    assert (jpegs.decode_jpeg(flat, 1, (3000, 3000), 8) == 128).all()
