"""Opening the images that are not JPEGs or TIFFs with Pillow, one known format at a time.

`Image.open` would also try formats that the decoder cannot read, and refuses large aerial images
unless a limit is lifted for the whole process.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import struct
from typing import IO, Any

import PIL
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

PARSE_ERRORS = (
    SyntaxError,
    OSError,
    ValueError,
    EOFError,
    struct.error,
    TypeError,
    OverflowError,
    RuntimeError,
    Image.DecompressionBombError,
)
_BUILT_IN = (PngImageFile, BmpImageFile, WebPImageFile, GifImageFile, Jpeg2KImageFile)
_BRAND_BYTES = 64  # Enough for the brands that an AVIF or HEIC file lists at its start.


class MissingPluginError(Exception):
    """A file's format needs a package that is not installed. The message names both."""


def opened(file: IO[bytes]) -> Image.Image | None:
    """Parse a file's header, or return None if it has none of the supported formats."""
    file.seek(0)
    start = file.read(_BRAND_BYTES)
    image_classes = [_plugin_for(start)] if start[4:8] == b"ftyp" else _BUILT_IN
    for image_class in image_classes:
        file.seek(0)
        with contextlib.suppress(*PARSE_ERRORS):
            return image_class(file)
    return None


def is_decoded_by_pillow(start: bytes) -> bool:
    """Tell GIF, AVIF and HEIC by their first 8 bytes. Not every build of OpenCV reads them."""
    return start[:4] == b"GIF8" or start[4:8] == b"ftyp"


def installed_plugins() -> tuple[object, ...]:
    """Return what decides which formats can be read, without importing any plugin."""
    packages = ("pillow_heif", "tifffile", "imagecodecs")
    return PIL.__version__, *(importlib.util.find_spec(name) is not None for name in packages)


def _plugin_for(start: bytes) -> Any:
    """AVIF and HEIC share a container, whose `ftyp` header names the format as a brand."""
    is_avif = b"avif" in start or b"avis" in start
    try:
        if is_avif:
            return importlib.import_module("PIL.AvifImagePlugin").AvifImageFile
        return importlib.import_module("pillow_heif").HeifImageFile
    except ImportError:
        raise MissingPluginError(
            "AVIF needs Pillow 11.3" if is_avif else "HEIC needs pillow-heif"
        ) from None
