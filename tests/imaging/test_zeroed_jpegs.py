"""JPEGs in which zeros have replaced data, and whole ones that hold zeros."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import texture, write
from tests.imaging.encoding import encoded
from yolo_data import open_index
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.layout.letterbox import OutputSize
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.pixels.jpeg_checks import whole_jpegs

END = b"\xff\xd9"
KINDS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_decoding = pytest.mark.parametrize(("size", "channels"), [(400, 3), (400, 1), (24, 3)])


def decoder_for(folder, jpeg, size, channels):
    write(folder / "a.jpg", jpeg)
    decoder = HostDecoder(open_index(folder), DecodedForm(OutputSize(size, size), channels))

    def decode(data):
        out = np.zeros(decoder.stored_bytes[0], np.uint8)
        decoder.decode(0, np.frombuffer(data, np.uint8), out)
        return out

    return decode


def photograph(kind):
    return encoded(Image.fromarray(texture(400, 304)), "JPEG", **KINDS[kind])


def zeroed(whole):
    """Yield the file with zeros from many places: to its end, its end marker or its last bytes."""
    markers = [at for at in range(1000, len(whole) - 1000) if whole[at] == 0xFF and whole[at + 1]]
    for start in [*range(1000, len(whole) - 1000, len(whole) // 10), *markers[-4:]]:
        for kept in (b"", END, END + b"trailer", END + bytes(99), whole[-100:]):
            yield whole[:start].ljust(len(whole) - len(kept), b"\0") + kept


@every_kind
@every_decoding
def test_a_zeroed_jpeg_is_damaged(tmp_path, kind, size, channels):
    whole = photograph(kind)
    decode = decoder_for(tmp_path, whole, size, channels)
    for data in zeroed(whole):
        with pytest.raises(UndecodableError, match="damaged"):
            decode(data)


@every_kind
def test_a_zeroed_jpeg_is_kept_from_the_gpu(kind):
    whole = photograph(kind)
    files = [whole, whole + bytes(9999), *zeroed(whole)]
    content = np.frombuffer(b"".join(files), np.uint8).copy()
    offsets, file_wh = np.cumsum([0, *map(len, files)]), np.array([(400, 304)] * len(files))
    assert np.flatnonzero(whole_jpegs(content, offsets, file_wh)).tolist() == [0, 1]


@every_kind
@every_decoding
@pytest.mark.parametrize(("level", "first_flat_row"), [(0, 0), (128, 0), (0, 32), (0, 304)])
def test_a_whole_jpeg_may_be_flat_and_padded(tmp_path, kind, size, channels, level, first_flat_row):
    pixels = texture(400, 304)
    pixels[first_flat_row:] = level  # With optimised tables, a flat area is written as zeros.
    whole = encoded(Image.fromarray(pixels), "JPEG", **KINDS[kind])
    decode = decoder_for(tmp_path, whole, size, channels)
    stray = whole.replace(b"\xff\xdb", b"junk\xff\xdb", 1)
    for data in (whole + bytes(9999), whole[:-2], stray, stray + bytes(9999)):
        assert np.array_equal(decode(data), decode(whole))
    if whole[-3]:  # Or else nothing shows where its own zeros end.
        for data in (whole[:-2] + bytes(999), whole[:-2] + bytes(999) + END):
            assert np.array_equal(decode(data), decode(whole))
