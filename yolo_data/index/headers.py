"""An image's upright size and orientation, from its header alone."""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from typing import IO, NamedTuple

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

# Image.open would also try formats that the decoder cannot read, and refuses large aerial images
# unless a limit is lifted for the whole process.
_FORMATS = (PngImageFile, BmpImageFile, TiffImageFile, WebPImageFile)
_PARSE_ERRORS = (
    SyntaxError,
    OSError,
    ValueError,
    EOFError,
    struct.error,
    TypeError,
    OverflowError,
    Image.DecompressionBombError,
)
_WIDTH_TAG, _HEIGHT_TAG, _BITS_TAG, _ORIENTATION_TAG = 256, 257, 258, 274
_BARE_MARKERS = bytes([0x00, 0x01, *range(0xD0, 0xDA)])  # JPEG markers that have no segment.
_FRAME_MARKERS = bytes(code for code in range(0xC0, 0xD0) if code not in (0xC4, 0xC8, 0xCC))
_SCAN_MARKER, _APP1_MARKER = b"\xda", b"\xe1"
_PNG_TAIL_BYTES = 2**16 + 256  # Room for the most EXIF that a JPEG could have held.


class Header(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # The EXIF orientation that the decoder leaves for us to apply.


def read_header(file: IO[bytes]) -> Header | None:
    """Return None if `file` is not an image in one of the supported formats."""
    if file.read(2) == b"\xff\xd8":
        return _jpeg_header(file)
    for image_class in _FORMATS:
        file.seek(0)
        with contextlib.suppress(*_PARSE_ERRORS):
            return _header_of(image_class(file), file)
    return None


def _jpeg_header(file: IO[bytes]) -> Header | None:
    """Hop from segment to segment. Pillow also unpacks every table, which takes most of a scan."""
    frame = exif = b""
    while byte := file.read(1):
        if byte != b"\xff":  # Decoders pass over stray bytes too.
            continue
        while (marker := file.read(1)) == b"\xff":
            pass
        if marker in _BARE_MARKERS:  # This includes the end of the file.
            continue
        if marker == _SCAN_MARKER:
            break
        length = max(int.from_bytes(file.read(2), "big") - 2, 0)
        if marker in _FRAME_MARKERS and not frame:
            frame = file.read(length)
        elif marker == _APP1_MARKER and not exif:
            segment = file.read(length)
            exif = segment if segment.startswith(b"Exif\0\0") else b""
        else:
            file.seek(length, os.SEEK_CUR)
    if len(frame) < 5 or frame[0] != 8:  # OpenCV decodes only 8 bits to a sample.
        return None
    height, width = struct.unpack_from(">HH", frame, 1)
    orientation = _exif_orientation(exif) if exif else 1
    return Header(*_upright(width, height, orientation), orientation)


def _header_of(image: Image.Image, file: IO[bytes]) -> Header | None:
    if isinstance(image, TiffImageFile):
        # OpenCV always turns a TIFF upright, and Pillow's `size` does in some versions.
        tags = image.tag_v2
        size = _upright(
            int(tags[_WIDTH_TAG]), int(tags[_HEIGHT_TAG]), tags.get(_ORIENTATION_TAG, 1)
        )
        return Header(*size, orientation=1) if max(tags.get(_BITS_TAG, (1,))) <= 16 else None
    exif = image.info.get("exif") or (isinstance(image, PngImageFile) and _trailing_exif(file))
    orientation = _exif_orientation(exif) if exif else 1
    return Header(*_upright(*image.size, orientation), orientation)


def _trailing_exif(png: IO[bytes]) -> bytes:
    """Find an eXIf chunk after the pixels, which Pillow sees only by decoding them."""
    png.seek(max(png.seek(0, os.SEEK_END) - _PNG_TAIL_BYTES, 0))
    before, name, after = png.read().rpartition(b"eXIf")
    length = int.from_bytes(before[-4:], "big")
    checksum = int.from_bytes(after[length : length + 4], "big")
    return after[:length] if name and zlib.crc32(name + after[:length]) == checksum else b""


def _exif_orientation(data: bytes) -> int:
    exif = Image.Exif()
    try:
        exif.load(data)
        orientation = exif.get(_ORIENTATION_TAG, 1)
    except _PARSE_ERRORS:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)
