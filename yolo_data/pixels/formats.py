"""Choosing the library that decodes a file, into a picture of 8 bits or into its own values."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Union

import cv2
import numpy as np

from yolo_data.imaging.jpegs import decoded_jpeg, is_jpeg
from yolo_data.imaging.pillow_formats import MissingPluginError, is_decoded_by_pillow
from yolo_data.imaging.raw_pixels import by_opencv, raw_pixels, rgba_by_pillow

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
