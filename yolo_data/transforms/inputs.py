"""Checking what a transform is given, and bringing it to one form."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Tuple, Union

import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.support.wording import quoted

AnyImage = Union[Image.Image, np.ndarray]
Pair = Tuple[AnyImage, Any]
PilPair = Tuple[Image.Image, np.ndarray]
ArrayPair = Tuple[np.ndarray, np.ndarray]
_GREY_MODES = ("1", "L", "LA")
_LEAST_SPAN = 0.25  # Of the whole range. Values of 14 bits in 16 stay just below it.


def array_and_labels(pair: Pair) -> ArrayPair:
    """Return an (H, W, 1 or 3) array of any dtype, which may be the caller's, and new labels."""
    image, labels = _unpacked(pair)
    return _array(image), _labels(labels)


def bytes_and_labels(pair: Pair) -> ArrayPair:
    """Return a contiguous uint8 array, as OpenCV and Pillow need, and new labels."""
    array, labels = array_and_labels(pair)
    if array.dtype != np.uint8 and not (
        array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255
    ):
        raise DataError(
            f"An image must hold integers from 0 to 255, not {array.dtype} from {array.min()} to "
            f"{array.max()}."
        )
    return np.ascontiguousarray(array, np.uint8), labels


def pil_and_labels(pair: Pair) -> PilPair:
    """Return an RGB or grey PIL image, which may be the caller's, and new labels.

    Steps that only move pixels use this. A trip through numpy would take most of their time.
    """
    image, labels = _unpacked(pair)
    if isinstance(image, Image.Image) and image.mode in ("RGB", "L") and min(image.size):
        return image, _labels(labels)
    pixels, labels = bytes_and_labels(pair)
    return pil_image(pixels), labels


def pil_image(pixels: np.ndarray) -> Image.Image:
    """Copy uint8 pixels, with or without the axis of a single channel, which OpenCV drops."""
    if pixels.shape[2:] == (3,):
        return Image.fromarray(pixels)
    return Image.fromarray(pixels.reshape(pixels.shape[:2]).copy())  # Pillow would share these.


def wh_of(pixels: np.ndarray) -> tuple[int, int]:
    return pixels.shape[1], pixels.shape[0]


def check_strength(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise DataError(f"{name} must be a number of at least 0{limit}, not {quoted(value)}.")


def _unpacked(pair: Pair) -> Pair:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise DataError(f"A transform takes one (image, labels) pair, not {_described(pair)}.")
    return pair[0], pair[1]


def _array(image: AnyImage) -> np.ndarray:
    array = _from_pil(image) if isinstance(image, Image.Image) else image
    if (
        not isinstance(array, np.ndarray)
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,))
        or not array.size
    ):
        raise DataError(
            "An image must be a PIL image, or an array of (H, W), (H, W, 1) or (H, W, 3), not "
            f"{_described(array)}."
        )
    return array if array.ndim == 3 else array[..., None]


def _from_pil(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion would clip to white.
        _check_range(image, 2**16 - 1)
        return (np.asarray(image) >> 8).astype(np.uint8)
    if image.mode == "F":
        _check_range(image, 255)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _check_range(image: Image.Image, top: int) -> None:
    """A transform sees one image at a time, so it cannot find the range of a whole dataset."""
    values = np.asarray(image)
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    is_in_range = low >= 0 and high <= top
    if not is_in_range or 0 < high - low < _LEAST_SPAN * top:
        raise DataError(
            f"An image of mode {image.mode} runs from {low:g} to {high:g}, and would lose its "
            f"contrast if 0 to {top} became 8 bits. Scale it to uint8 first, or read it with "
            "Dataset or Loader, which take dataset.value_range."
        )


def _labels(labels: Any) -> np.ndarray:
    rows = np.asarray(labels)
    if rows.dtype.kind not in "fiu" or (rows.size and rows.shape[1:] != (5,)):
        raise DataError(
            f"Labels must be (n, 5) rows of class, cx, cy, w, h, not {_described(labels)}."
        )
    return rows.astype(rows.dtype if rows.dtype.kind == "f" else np.float64).reshape(-1, 5)


def _described(value: Any) -> str:
    kind = type(value).__name__
    if hasattr(value, "shape"):
        return f"{kind} of shape {tuple(value.shape)}"
    return f"{kind} of length {len(value)}" if isinstance(value, (tuple, list)) else kind
