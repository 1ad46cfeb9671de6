"""An image's upright size and orientation, from its header alone."""

from __future__ import annotations

import struct
from typing import IO, NamedTuple

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

# Image.open would also try formats that the decoder cannot read, and refuses large aerial images
# unless a limit is lifted for the whole process.
_FORMATS = (JpegImageFile, PngImageFile, BmpImageFile, TiffImageFile, WebPImageFile)
_PARSE_ERRORS = (SyntaxError, OSError, ValueError, EOFError, struct.error)
_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG = 256, 257, 274


class Header(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # The EXIF orientation that the decoder leaves for us to apply.


def read_header(file: IO[bytes]) -> Header | None:
    """Return None if `file` is not an image in one of the supported formats."""
    for image_class in _FORMATS:
        file.seek(0)
        try:
            image = image_class(file)
        except _PARSE_ERRORS:
            continue
        if isinstance(image, TiffImageFile):
            # OpenCV always turns a TIFF upright, and Pillow's `size` does in some versions.
            tags = image.tag_v2
            width, height = tags[_WIDTH_TAG], tags[_HEIGHT_TAG]
            return Header(*_upright(width, height, tags.get(_ORIENTATION_TAG, 1)), orientation=1)
        orientation = _exif_orientation(image.info.get("exif", b""))
        return Header(*_upright(*image.size, orientation), orientation)
    return None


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
