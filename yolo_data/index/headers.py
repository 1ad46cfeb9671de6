"""An image's upright size and orientation, from its header alone."""

from __future__ import annotations

import os
import struct
import zlib
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from yolo_data.index.pillow_formats import PARSE_ERRORS, opened

# For each EXIF orientation: whether the file's rows are columns, then the steps along y and x.
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}
_PNG_DEPTH_BYTE = 24
_WIDTH_TAG, _HEIGHT_TAG, _BITS_TAG, _ORIENTATION_TAG = 256, 257, 258, 274
_BARE_MARKERS = frozenset([0x00, 0x01, *range(0xD0, 0xDA), 0xFF])  # These have no segment.
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN_MARKER, _APP1_MARKER = 0xDA, 0xE1
_PNG_TAIL_BYTES = 2**16 + 256  # Room for the most EXIF that a JPEG could have held.
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89PNG": ".png", b"BM": ".bmp", b"RIFF": ".webp"}


class Header(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # The EXIF orientation that the decoder leaves for us to apply.
    is_deep: bool = False  # Whether it has more than 8 bits to a sample.
    has_more_pages: bool = False


def read_header(file: IO[bytes]) -> Header | None:
    """Return None if `file` is not an image of a supported format. See MissingPluginError too."""
    if file.read(2) == b"\xff\xd8":
        return _jpeg_header(file)
    image = opened(file)
    try:
        return None if image is None else _header_of(image, file)
    except PARSE_ERRORS:
        return None


def _jpeg_header(file: IO[bytes]) -> Header | None:
    """Hop from segment to segment. Pillow also unpacks every table, which takes most of a scan."""
    frame = exif = b""
    while len(start := file.read(4)) == 4:
        lead, marker, high, low = start
        if lead != 0xFF or marker in _BARE_MARKERS:  # Decoders pass over stray bytes too.
            file.seek(-3, os.SEEK_CUR)
            continue
        if marker == _SCAN_MARKER:
            break
        length = max(256 * high + low - 2, 0)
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
    has_more_pages = getattr(image, "is_animated", False)
    if isinstance(image, TiffImageFile):
        # OpenCV always turns a TIFF upright, and Pillow's `size` does in some versions.
        tags = image.tag_v2
        size = _upright(
            int(tags[_WIDTH_TAG]), int(tags[_HEIGHT_TAG]), tags.get(_ORIENTATION_TAG, 1)
        )
        bits = max(tags.get(_BITS_TAG, (1,)))
        return Header(*size, 1, bits > 8, has_more_pages) if bits <= 16 else None
    exif, is_deep = image.info.get("exif"), image.mode.startswith("I;16")
    if isinstance(image, PngImageFile):  # Pillow calls 16-bit colour plain RGB.
        file.seek(_PNG_DEPTH_BYTE)
        is_deep = file.read(1) == b"\x10"
        exif = exif or _trailing_exif(file)
    orientation = _exif_orientation(exif) if exif else 1
    return Header(*_upright(*image.size, orientation), orientation, is_deep, has_more_pages)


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
    except PARSE_ERRORS:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def usual_suffix(content: bytes) -> str:
    """Name the format of an image that has no name. Decoders go by its bytes in any case."""
    return next(
        (suffix for start, suffix in _SUFFIXES.items() if content.startswith(start)), ".img"
    )


def turned_upright(image: np.ndarray, orientation: int) -> np.ndarray:
    swaps, step_y, step_x = TURNS[orientation]
    image = image[::step_y, ::step_x]
    return image.transpose(1, 0, 2) if swaps else image
