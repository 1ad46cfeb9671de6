"""Decoding a file on the host, into an upright image no larger than the output."""

from __future__ import annotations

import io
from typing import Union

import cv2
import numpy as np
import simplejpeg

from yolo_data.batching.letterbox import OutputSize, fitted_wh
from yolo_data.index import Index
from yolo_data.index.headers import TURNS, turned_upright
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.pillow_formats import (
    PARSE_ERRORS,
    MissingPluginError,
    is_decoded_by_pillow,
    opened,
)
from yolo_data.pixels.flawed_jpegs import JPEG_END, JPEG_START, has_every_pixel
from yolo_data.pixels.shrink import shrink
from yolo_data.storage.patience import DEFAULT_SECONDS, Patience, using

Encoded = Union[bytes, np.ndarray]  # A whole file. An array is flat uint8.
_FLAGS = {  # By channels, then by the factor that a JPEG is reduced by as it is decoded.
    1: {
        8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
        4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
        2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
        1: cv2.IMREAD_GRAYSCALE,
    },
    3: {
        8: cv2.IMREAD_REDUCED_COLOR_8,
        4: cv2.IMREAD_REDUCED_COLOR_4,
        2: cv2.IMREAD_REDUCED_COLOR_2,
        1: cv2.IMREAD_COLOR,
    },
}
_COLOURS = {1: "GRAY", 3: "BGR"}
_OVERSAMPLING = 1.5  # Reduce no closer to the final size than this, or two filters add their blur.


class UndecodableError(Exception):
    """A file that the scan accepted cannot be used now. The message is the reason."""


class HostDecoder:
    name = "simplejpeg and OpenCV"  # The second takes all that is not a clean JPEG.

    def __init__(
        self, index: Index, size: OutputSize, channels: int, seconds: float = DEFAULT_SECONDS
    ) -> None:
        """`read` tries for so many `seconds`."""
        self.index, self.size, self.channels = index, size, channels
        self._images, self._patience = ImageBytes(index), Patience(seconds)
        # (N, 2). A small image stays as it is, since the warp enlarges it at no cost.
        fitted = fitted_wh(index.image_wh, size)
        self.stored_wh = np.minimum(index.image_wh, fitted)
        self.stored_bytes = self.stored_wh.prod(axis=1) * channels
        if (fitted < index.image_wh).any():  # Compile now, and not later on a thread.
            shrink(np.zeros((1, 1, 1), np.uint8), 1.0, 1.0, np.empty((1, 1, 1), np.uint8))

    def decode(self, image_id: int, data: Encoded, out: np.ndarray) -> None:
        """Fill flat uint8 `out` with the (H, W, C) BGR or grey image, or raise UndecodableError."""
        orientation = self.index.orientations.item(image_id)
        as_in_file = -1 if TURNS[orientation][0] else 1
        file_wh = self.index.image_wh[image_id].tolist()[::as_in_file]
        stored_wh = self.stored_wh[image_id].tolist()
        width, height = stored_wh[::as_in_file]
        if orientation == 1 and file_wh == stored_wh:
            image = _decoded(data, self.channels, file_wh, out=out)
            if image.ctypes.data == out.ctypes.data:
                return
        else:
            spare = min(file_wh[0] / width, file_wh[1] / height) / _OVERSAMPLING
            reduction = next((k for k in (8, 4, 2) if k <= spare and _is_jpeg(data)), 1)
            image = _decoded(data, self.channels, file_wh, reduction)
            if image.shape[:2] != (height, width):
                source, image = image, np.empty((height, width, self.channels), np.uint8)
                shrink(source, file_wh[0] / reduction, file_wh[1] / reduction, image)
        out.reshape(*stored_wh[::-1], self.channels)[...] = turned_upright(image, orientation)

    def whole_rgb(self, image_id: int) -> np.ndarray:
        """Return the upright (H, W, 3) image at its own size, or raise UndecodableError."""
        orientation = self.index.orientations.item(image_id)
        file_wh = self.index.image_wh[image_id].tolist()[:: -1 if TURNS[orientation][0] else 1]
        return turned_upright(_decoded(self.read(image_id), 3, file_wh), orientation)[..., ::-1]

    def read(self, image_id: int) -> bytes:
        try:
            with using(self._patience):
                return self._images.read(image_id)
        except OSError as error:
            raise UndecodableError(error.strerror) from None


def _is_jpeg(data: Encoded) -> bool:
    return bytes(data[:2]) == JPEG_START


def _decoded(
    data: Encoded,
    channels: int,
    file_wh: list[int],
    reduction: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (H, W, C) image as the file holds it. A JPEG lands in `out`, where it can."""
    width, height = -(-file_wh[0] // reduction), -(-file_wh[1] // reduction)
    flags = _FLAGS[channels][reduction]
    if _is_jpeg(data):
        least = {"min_width": width, "min_height": height} if reduction > 1 else {}
        try:
            image = simplejpeg.decode_jpeg(data, _COLOURS[channels], buffer=out, **least)
        except ValueError:  # It refuses every flaw, also those that cost no pixel.
            image = _flawed_jpeg(bytes(data), flags)
    elif is_decoded_by_pillow(bytes(data[:8])):
        image = _by_pillow(bytes(data), channels)
    else:
        image = _by_opencv(data, flags)
    if image is None:
        raise UndecodableError("it is damaged, cut short or of an unsupported kind")
    if image.shape[:2] != (height, width):
        raise UndecodableError("its size has changed since the dataset was scanned")
    return np.atleast_3d(image)


def _flawed_jpeg(data: bytes, flags: int) -> np.ndarray | None:
    """Decode a JPEG with stray bytes or no end marker, as some cameras write, if it is whole."""
    is_whole = has_every_pixel(data, lambda trial: _by_opencv(trial, cv2.IMREAD_COLOR))
    return _by_opencv(data + JPEG_END, flags) if is_whole else None


def _by_pillow(data: bytes, channels: int) -> np.ndarray | None:
    try:
        image = opened(io.BytesIO(data))
        rgba = None if image is None else np.asarray(image.convert("RGBA"))
    except MissingPluginError as error:
        raise UndecodableError(str(error)) from None
    except PARSE_ERRORS:
        return None
    conversion = cv2.COLOR_RGBA2GRAY if channels == 1 else cv2.COLOR_RGBA2BGR
    return None if rgba is None else cv2.cvtColor(rgba, conversion)


def _by_opencv(data: Encoded, flags: int) -> np.ndarray | None:
    # The index's orientation is the one rule: OpenCV's own differs by format and by version.
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise
        return None
