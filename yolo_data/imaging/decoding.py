"""Decoding the bytes of an image file. Only this module chooses the library that does so.

A *picture* is 8-bit grey or BGR. An image's *values* are all its bands at their full depth, with
red first. Both are (H, W, C). A TIFF comes upright. Any other file still needs its EXIF turn.
"""

from __future__ import annotations

import io
import math
import struct
from contextlib import suppress
from typing import Any, Sequence, cast

import cv2
import numpy as np

from yolo_data.imaging.headers import Header, read_header
from yolo_data.imaging.jpegs import Encoded, decode_jpeg, is_jpeg, reduced_wh
from yolo_data.imaging.orientation import turned_upright, turned_wh
from yolo_data.imaging.pillow_formats import (
    PARSE_ERRORS,
    MissingPluginError,
    is_decoded_by_pillow,
    opened,
)
from yolo_data.imaging.tiffs import ROW_BY_PAGE, Tiff, is_tiff, read_tiff, with_plain_tags
from yolo_data.support import limits
from yolo_data.support.imports import import_extra

_OPENCV_FLAGS = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}  # By channels.
_FROM_RGBA = {1: cv2.COLOR_RGBA2GRAY, 3: cv2.COLOR_RGBA2BGR}


class UndecodableError(Exception):
    """A file that the scan accepted cannot be used now. The message is the reason."""


def decode_image(
    data: Encoded,
    channels: int | None,
    file_wh: Sequence[int],
    reduction: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return a picture of 1 or 3 `channels`, or the values for None. Raises UndecodableError.

    Args:
        file_wh: The size that the scan found, before EXIF's turn.
        reduction: A result of `reduction_for`, by which a JPEG's picture is shrunk.
        out: Flat memory, which a JPEG's picture is written to if the file has no flaw.
    """
    try:
        if channels is not None and is_jpeg(data):
            image = decode_jpeg(data, channels, file_wh, reduction, out)
        else:
            image = _decode(data, channels)
    except MissingPluginError as error:
        raise UndecodableError(str(error)) from error
    if image is None:
        raise UndecodableError("it is damaged, cut short or of an unsupported kind")
    width, height = reduced_wh(file_wh, reduction)
    if image.shape[:2] != (height, width):
        raise UndecodableError("its size has changed since the dataset was scanned")
    return image


def raw_pixels(data: Encoded) -> np.ndarray | None:
    """Return the values of a file of any size, or None for damage. Raises MissingPluginError."""
    return _decode(data, None)


def header_in(data: Encoded) -> Header | None:
    """Return the header in the bytes of a file, if it can be read."""
    with suppress(MissingPluginError):
        return read_header(cast(Any, _InMemory(data)))
    return None


def tiff_in(data: Encoded) -> Tiff | None:
    """Describe the bytes of a file, if they are a TIFF."""
    try:
        return read_tiff(cast(Any, _InMemory(data))) if is_tiff(bytes(data[:4])) else None
    except (*PARSE_ERRORS, KeyError):
        return None


def _decode(data: Encoded, channels: int | None) -> np.ndarray | None:
    """Return any file's values, or the picture of a file that is not a JPEG."""
    if is_jpeg(data):
        return _jpeg_values(data)
    start = bytes(data[:8])
    if is_decoded_by_pillow(start):
        return _by_pillow(data, channels)
    if not is_tiff(start):
        return _by_opencv(data, channels)
    tiff = tiff_in(data)
    if tiff is None:
        return None
    opencv_gives_values = tiff.is_ordinary if tiff.is_indirect else tiff.has_plain_values
    if channels is None and not opencv_gives_values:
        return _by_tifffile(data, tiff)
    return _tiff_by_opencv(data, tiff, channels)


def _jpeg_values(data: Encoded) -> np.ndarray | None:
    header = header_in(data)
    if header is None:
        return None
    file_wh = turned_wh((header.width, header.height), header.orientation)
    picture = decode_jpeg(data, 1 if header.band_count == 1 else 3, file_wh)
    return None if picture is None else picture[..., ::-1]


def _by_pillow(data: Encoded, channels: int | None) -> np.ndarray | None:
    try:
        image = opened(io.BytesIO(bytes(data)))
        if image is None:
            return None
        rgba = np.asarray(image.convert("RGBA"))
    except PARSE_ERRORS:
        return None
    return rgba if channels is None else np.atleast_3d(cv2.cvtColor(rgba, _FROM_RGBA[channels]))


def _by_opencv(data: Encoded, channels: int | None) -> np.ndarray | None:
    flags = cv2.IMREAD_UNCHANGED if channels is None else _OPENCV_FLAGS[channels]
    # The index's orientation is the one rule: OpenCV's differs by format and by version.
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        return None
    if pixels is None:
        return None
    pixels = np.atleast_3d(pixels)
    if channels is not None:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA) if pixels.shape[2] == 4 else pixels[..., ::-1]


def _tiff_by_opencv(data: Encoded, tiff: Tiff, channels: int | None) -> np.ndarray | None:
    try:
        data = with_plain_tags(data)
    except struct.error:
        return None
    wants_colours = channels is None and tiff.is_indirect  # A palette's values are its colours.
    pixels = _by_opencv(data, 3 if wants_colours else channels)
    if pixels is None:
        return None
    upright = turned_upright(pixels, tiff.orientation)
    if channels is not None:
        return np.ascontiguousarray(upright)
    return upright[..., ::-1] if wants_colours else upright


def _by_tifffile(data: Encoded, tiff: Tiff) -> np.ndarray | None:
    tifffile = import_extra("tifffile", "tiff")
    import_extra("imagecodecs", "tiff")  # Without it, LZW would look like damage.
    try:
        with tifffile.TiffFile(_InMemory(data)) as file:
            if tiff.pages == ROW_BY_PAGE:
                return np.asarray(file.asarray(maxworkers=1)).reshape(tiff.height, tiff.width, -1)
            pages = [file.pages[number] for number in tiff.pages]
            ends = [max(map(sum, zip(page.dataoffsets, page.databytecounts))) for page in pages]
            if max(ends) > len(data):  # The file is cut short.
                return None
            most_bytes = max(limits.IMAGE_BYTES, limits.IMAGE_RATIO * len(data))
            claims = [math.prod(shape) for page in pages for shape in (page.chunks, page.shaped)]
            if max(claims) * pages[0].dtype.itemsize > most_bytes:  # Such as a damaged tile size.
                return None
            # Planes, slices, rows, columns, and the samples of a pixel.
            planes = np.empty((len(pages), *pages[0].shaped), pages[0].dtype)
            for page, out in zip(pages, planes):
                page.asarray(out=out, maxworkers=1)
            pixels = planes[:, :, 0].transpose(2, 3, 0, 1, 4).reshape(tiff.height, tiff.width, -1)
            colours = _colours_of(pixels, pages[0]) if tiff.is_indirect else pixels
    except MemoryError:
        raise
    except Exception:  # Each codec has errors of its own.
        return None
    return None if colours is None else turned_upright(colours, tiff.orientation)


def _colours_of(pixels: np.ndarray, page: Any) -> np.ndarray | None:
    """Turn a palette's indices, or grey that is inverted or has few bits, into 8-bit RGB."""
    kind, codes = page.photometric.name, pixels[..., 0].astype(np.uint16)
    if kind == "PALETTE":
        return np.asarray((page.colormap.T >> 8).astype(np.uint8)[codes])
    if kind not in ("MINISBLACK", "MINISWHITE"):
        return None
    grey = (codes * 255 // (2**page.bitspersample - 1)).astype(np.uint8)
    return np.dstack([255 - grey if kind == "MINISWHITE" else grey] * 3)


class _InMemory(io.RawIOBase):
    """A file that, unlike BytesIO, does not copy an array."""

    def __init__(self, data: Any) -> None:
        self._data, self._position = memoryview(data), 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        return bytes(self._next(len(self._data) if size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._next(len(target))
        target[: len(part)] = part
        return len(part)

    def _next(self, size: int) -> memoryview:
        part = self._data[self._position : self._position + size]
        self._position += len(part)
        return part
