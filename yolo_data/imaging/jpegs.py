"""Decoding a JPEG on the host, unless it has lost pixels. No message of libjpeg is printed."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import simplejpeg

from yolo_data.imaging.flawed_jpegs import (
    JPEG_START,
    has_every_pixel,
    lacks_a_scan,
    leniently_decoded,
    tidied,
)

_COLOURS = {1: "GRAY", 3: "BGR"}
_MOST_PIXELS_PER_BYTE = 8 * 64  # Even in a flat picture, each block of 8x8 pixels takes a bit.


def is_jpeg(data: Any) -> bool:
    return bool(memoryview(data)[:2] == JPEG_START)


def is_too_short(byte_count: int, width: int, height: int) -> bool:
    """Ask before decoding, since libjpeg draws all that a header claims before it complains."""
    return byte_count * _MOST_PIXELS_PER_BYTE < width * height


def decoded_jpeg(
    data: Any,
    channels: int,
    file_wh: Sequence[int],
    reduction: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """Return (H, W, C) grey or BGR, which lies in `out` where it can, or None for damage."""
    if is_too_short(len(data), *file_wh):
        return None
    options: dict[str, Any] = {"colorspace": _COLOURS[channels], "buffer": out}
    if reduction > 1:
        options["min_width"], options["min_height"] = (-(-side // reduction) for side in file_wh)
    try:
        image = np.asarray(simplejpeg.decode_jpeg(data, **options))
    except ValueError:  # It refuses every flaw, also those that cost no pixel.
        return _flawed_jpeg(bytes(data), options, channels, reduction)
    return None if lacks_a_scan(data) else image


def _flawed_jpeg(
    data: bytes, options: dict[str, Any], channels: int, reduction: int
) -> np.ndarray | None:
    jpeg = tidied(data)
    if jpeg is None:
        return None
    try:
        return np.asarray(simplejpeg.decode_jpeg(jpeg.content, **options))
    except ValueError as error:
        is_whole = has_every_pixel(jpeg, str(error))
    return leniently_decoded(jpeg.content, channels, reduction) if is_whole else None
