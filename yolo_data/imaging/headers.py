"""An image's upright size and orientation, from its header alone."""

from __future__ import annotations

import os
import struct
import zlib
from typing import IO, NamedTuple

from PIL import ExifTags, Image
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.PngImagePlugin import PngImageFile

from yolo_data.imaging.jpegs import ALL_FRAMES, EXIF, JPEG_START, START_OF_SCAN, WITHOUT_SEGMENT
from yolo_data.imaging.orientation import TURNS, turned_wh
from yolo_data.imaging.pillow_formats import PARSE_ERRORS, opened
from yolo_data.imaging.tiffs import Layout, is_tiff, read_tiff

_PNG_DEPTH_BYTE = 24
_PNG_BANDS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By the colour type, which is the next byte.
_PNG_TAIL_BYTES = 2**16 + 256  # Enough for the most EXIF that a JPEG could have held.
_JPEG2000_HEADER_BYTES = 4096
_SUFFIXES = {
    JPEG_START: ".jpg",
    b"\x89PNG": ".png",
    b"BM": ".bmp",
    b"RIFF": ".webp",
    b"II": ".tif",
    b"MM": ".tif",
}


class Header(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # The EXIF orientation that the decoder leaves for us to apply.
    band_count: int = 0  # With any alpha. 0 is unknown.
    layout: Layout = Layout.PICTURE
    is_deep: bool = False  # Whether it has more than 8 bits to a sample.
    has_more_pages: bool = False


def read_header(file: IO[bytes]) -> Header | None:
    """Return None unless `file` is an image of a supported format. Raises MissingPluginError."""
    start = file.read(2)
    if start == JPEG_START:
        return _jpeg_header(file)
    try:
        if is_tiff(start + file.read(2)):
            return _tiff_header(file)
        image = opened(file)
        return None if image is None else _header_of(image, file)
    except (*PARSE_ERRORS, KeyError):
        return None


def usual_suffix(content: bytes) -> str:
    """Name the format of an image that has no name. Decoders go by its bytes in any case."""
    for start, suffix in _SUFFIXES.items():
        if content.startswith(start):
            return suffix
    return ".img"


def _jpeg_header(file: IO[bytes]) -> Header | None:
    """Hop from segment to segment. Pillow also unpacks every table, which takes most of a scan."""
    frame = exif = b""
    while len(start := file.read(4)) == 4:
        lead, marker, high, low = start
        if lead != 0xFF or marker in WITHOUT_SEGMENT:  # Decoders pass over stray bytes too.
            file.seek(-3, os.SEEK_CUR)
            continue
        if marker == START_OF_SCAN:
            break
        length = max(256 * high + low - 2, 0)
        if marker in ALL_FRAMES and not frame:
            frame = file.read(length)
        elif marker == EXIF and not exif:
            segment = file.read(length)
            exif = segment if segment.startswith(b"Exif\0\0") else b""
        else:
            file.seek(length, os.SEEK_CUR)
    if len(frame) < 6 or frame[0] != 8:  # OpenCV decodes only 8 bits to a sample.
        return None
    height, width = struct.unpack_from(">HH", frame, 1)
    orientation = _exif_orientation(exif) if exif else 1
    return Header(*turned_wh((width, height), orientation), orientation, min(frame[5], 3))


def _tiff_header(file: IO[bytes]) -> Header | None:
    """A TIFF is turned upright as it is decoded, so no orientation is left to apply."""
    if not (tiff := read_tiff(file)):
        return None
    size = turned_wh((tiff.width, tiff.height), tiff.orientation)
    count = min(tiff.band_count, 3) if tiff.is_indirect else tiff.band_count
    return Header(*size, 1, count, tiff.layout, tiff.is_deep, tiff.has_more_pages)


def _header_of(image: Image.Image, file: IO[bytes]) -> Header | None:
    has_more_pages = getattr(image, "is_animated", False)
    count = 3
    if image.mode == "RGBA":
        count = 4
    elif image.mode[0] in "1LI":
        count = 1
    exif, is_deep = image.info.get("exif"), image.mode.startswith("I;16")
    if isinstance(image, PngImageFile):  # Pillow calls 16-bit colour plain RGB.
        file.seek(_PNG_DEPTH_BYTE)
        depth, colour_type = file.read(2)
        is_deep, count = depth == 16, _PNG_BANDS[colour_type]
        exif = exif or _trailing_exif(file)
    elif isinstance(image, Jpeg2KImageFile):  # And here too.
        is_deep = is_deep or _jpeg2000_bits(file) > 8
    orientation = _exif_orientation(exif) if exif else 1
    width, height = turned_wh(image.size, orientation)
    return Header(width, height, orientation, count, Layout.PICTURE, is_deep, has_more_pages)


def _jpeg2000_bits(file: IO[bytes]) -> int:
    """Read the depth from a JP2 file's header box, or from the start of a bare code stream."""
    file.seek(0)
    start = file.read(_JPEG2000_HEADER_BYTES)
    is_bare = start.startswith(b"\xff\x4f\xff\x51")
    depth = start[42:43] if is_bare else start.partition(b"ihdr")[2][10:11]
    return depth[0] % 128 + 1 if depth else 8  # The top bit is the sign.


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
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except PARSE_ERRORS:
        return 1
    return int(orientation) if orientation in range(1, len(TURNS) + 1) else 1
