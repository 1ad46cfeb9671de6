"""x"""

from __future__ import annotations

import io
import math
import struct
from contextlib import contextmanager, suppress
from typing import Any, Iterator, Union, cast

import cv2
import numpy as np

from yolo_data.imaging.headers import TURNS, Header, read_header
from yolo_data.imaging.jpegs import decoded_jpeg, is_jpeg
from yolo_data.imaging.orientation import turned_upright
from yolo_data.imaging.pillow_formats import (
    PARSE_ERRORS,
    MissingPluginError,
    is_decoded_by_pillow,
    opened,
)
from yolo_data.imaging.tiffs import ROW_BY_PAGE, Tiff, is_tiff, read_tiff, with_plain_tags
from yolo_data.support import limits
from yolo_data.support.imports import import_extra


class _InMemory(io.RawIOBase):
    """A file that, unlike BytesIO, does not copy an array."""

    def __init__(self, data: Any) -> None:
        self._data, self._place = memoryview(data), 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = (0, self._place, len(self._data))[whence] + offset
        return self._place

    def read(self, size: int = -1) -> bytes:
        return bytes(self._next(len(self._data) if size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._next(len(target))
        target[: len(part)] = part
        return len(part)

    def _next(self, size: int) -> memoryview:
        part = self._data[self._place : self._place + size]
        self._place += len(part)
        return part


def header_in(data: Any) -> Header | None:
    with suppress(MissingPluginError):
        return read_header(cast(Any, _InMemory(data)))
    return None


def tiff_in(data: Any) -> Tiff | None:
    """Describe the bytes of a file, if they are a TIFF."""
    try:
        return read_tiff(cast(Any, _InMemory(data))) if is_tiff(bytes(data[:4])) else None
    except (*PARSE_ERRORS, KeyError):
        return None


def raw_pixels(data: Any) -> np.ndarray | None:
    """Return (H, W, bands) with red first, or None for damage. EXIF's turn is left to be done."""
    if is_jpeg(data):
        return _jpeg_pixels(data)
    if is_decoded_by_pillow(bytes(data[:8])):
        return rgba_by_pillow(bytes(data))
    tiff = tiff_in(data)
    if tiff and not (tiff.is_ordinary if tiff.is_indirect else tiff.has_plain_values):
        return _by_tifffile(data, tiff)
    pixels = by_opencv(
        data, cv2.IMREAD_COLOR if tiff and tiff.is_indirect else cv2.IMREAD_UNCHANGED
    )
    if pixels is None:
        return None
    pixels = np.atleast_3d(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA) if pixels.shape[2] == 4 else pixels[..., ::-1]


def _jpeg_pixels(data: Any) -> np.ndarray | None:
    header = header_in(data)
    if header is None:
        return None
    file_wh = header[1::-1] if TURNS[header.orientation][0] else header[:2]
    pixels = decoded_jpeg(data, 1 if header.band_count == 1 else 3, file_wh)
    return None if pixels is None else pixels[..., ::-1]


def rgba_by_pillow(data: bytes) -> np.ndarray | None:
    """Raises MissingPluginError."""
    try:
        image = opened(io.BytesIO(data))
        return None if image is None else np.asarray(image.convert("RGBA"))
    except PARSE_ERRORS:
        return None


def by_opencv(data: Any, flags: int) -> np.ndarray | None:
    """Decode with OpenCV. A TIFF comes upright, and any other file as it is stored."""
    if not is_tiff(bytes(data[:4])):
        return _as_stored_by_opencv(data, flags)
    tiff = tiff_in(data)
    try:
        pixels = _as_stored_by_opencv(with_plain_tags(data), flags) if tiff else None
    except struct.error:
        return None
    if tiff is None or pixels is None:
        return None
    return np.ascontiguousarray(_upright(np.atleast_3d(pixels), tiff))


def _as_stored_by_opencv(data: Any, flags: int) -> np.ndarray | None:
    # The index's orientation is the one rule: OpenCV's own differs by format and by version.
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
        return None


def _by_tifffile(data: Any, tiff: Tiff) -> np.ndarray | None:
    tifffile = import_extra("tifffile", "tiff")
    import_extra("imagecodecs", "tiff")  # Without it, LZW would look like damage.
    try:
        with tifffile.TiffFile(_InMemory(data)) as file:
            if tiff.pages == ROW_BY_PAGE:
                return np.asarray(file.asarray(maxworkers=1)).reshape(tiff.height, tiff.width, -1)
            pages = [file.pages[number] for number in tiff.pages]
            if any(max(map(sum, zip(p.dataoffsets, p.databytecounts))) > len(data) for p in pages):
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
    return None if colours is None else _upright(colours, tiff)


def _colours_of(pixels: np.ndarray, page: Any) -> np.ndarray | None:
    """Turn a palette's indices, or grey that is inverted or has few bits, into 8-bit RGB."""
    kind, codes = page.photometric.name, pixels[..., 0].astype(np.uint16)
    if kind == "PALETTE":
        return np.asarray((page.colormap.T >> 8).astype(np.uint8)[codes])
    if kind not in ("MINISBLACK", "MINISWHITE"):
        return None
    grey = (codes * 255 // (2**page.bitspersample - 1)).astype(np.uint8)
    return np.dstack([255 - grey if kind == "MINISWHITE" else grey] * 3)


def _upright(pixels: np.ndarray, tiff: Tiff) -> np.ndarray:
    return turned_upright(pixels, tiff.orientation if tiff.orientation in TURNS else 1)


Encoded = Union[bytes, np.ndarray]  # A whole file. An array is flat uint8.
_FLAGS = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}  # By channels.


class UndecodableError(Exception):
    """A file that the scan accepted cannot be used now. The message is the reason."""


def decoded_picture(
    data: Encoded,
    channels: int,
    file_wh: list[int],
    reduction: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (H, W, C) image as the file holds it. A JPEG lands in `out`, where it can."""
    width, height = -(-file_wh[0] // reduction), -(-file_wh[1] // reduction)
    if is_jpeg(data):
        image = decoded_jpeg(data, channels, file_wh, reduction, out)
    elif is_decoded_by_pillow(bytes(data[:8])):
        with _needing_plugins():
            image = _by_pillow(bytes(data), channels)
    else:
        image = by_opencv(data, _FLAGS[channels])
    return _checked(image, width, height)


def decoded_values(data: Encoded, file_wh: list[int]) -> np.ndarray:
    """Return all its (H, W, bands) values, with red first."""
    if is_jpeg(data):
        return decoded_picture(data, 3, file_wh)[..., ::-1]
    with _needing_plugins():
        return _checked(raw_pixels(data), *file_wh)


@contextmanager
def _needing_plugins() -> Iterator[None]:
    try:
        yield
    except MissingPluginError as error:
        raise UndecodableError(str(error)) from None


def _checked(image: np.ndarray | None, width: int, height: int) -> np.ndarray:
    if image is None:
        raise UndecodableError("it is damaged, cut short or of an unsupported kind")
    if image.shape[:2] != (height, width):
        raise UndecodableError("its size has changed since the dataset was scanned")
    return image if image.ndim == 3 else image[..., None]


def _by_pillow(data: bytes, channels: int) -> np.ndarray | None:
    rgba, conversion = (
        rgba_by_pillow(data),
        cv2.COLOR_RGBA2GRAY if channels == 1 else cv2.COLOR_RGBA2BGR,
    )
    return None if rgba is None else cv2.cvtColor(rgba, conversion)
