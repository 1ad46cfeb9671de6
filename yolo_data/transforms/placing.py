"""Resizing, letterboxing and the mosaic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np

from yolo_data.batching.letterbox import FILL, centred_xy, fitted_wh
from yolo_data.errors import DataError
from yolo_data.plan.augment import IS_BEFORE_CENTRE
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted
from yolo_data.transforms.boxes import carried_labels
from yolo_data.transforms.inputs import ArrayPair, Pair, PilPair, bytes_and_labels, pil_image, wh_of


@dataclass(eq=False)
class _Sized:
    image_size: int

    def __post_init__(self) -> None:
        self.image_size = whole_number("image_size", self.image_size, 1)


class ResizeImage(_Sized):
    """Scales the long side to `image_size`, by averaging areas or bilinearly. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        width, height = fitted_wh(np.array(wh_of(pixels), np.int64), self.image_size).tolist()
        method = cv2.INTER_AREA if self.image_size < max(wh_of(pixels)) else cv2.INTER_LINEAR
        return pil_image(cv2.resize(pixels, (width, height), interpolation=method)), labels


class Pad(_Sized):
    """Centres the image on a grey square of `image_size`. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        canvas, labels = _letterboxed(pair, self.image_size)
        return pil_image(canvas), labels


class PadNumpy(_Sized):
    """As `Pad`, but returns an (S, S, C) uint8 array."""

    def __call__(self, pair: Pair) -> ArrayPair:
        return _letterboxed(pair, self.image_size)


@dataclass(eq=False)
class Mosaic:
    """Joins four pairs at the centre of a grey square of twice `input_image_size`. Returns PIL.

    The order is top left, top right, bottom left, bottom right. Nothing is resized: what overflows
    is cut, with its part of each box.
    """

    input_image_size: int
    input_channels: int

    def __post_init__(self) -> None:
        self.input_image_size = whole_number("input_image_size", self.input_image_size, 1)
        if self.input_channels not in (1, 3):
            raise DataError(f"input_channels must be 1 or 3, not {quoted(self.input_channels)}.")

    def __call__(self, pairs: Sequence[Pair]) -> PilPair:
        if not isinstance(pairs, (tuple, list)) or len(pairs) != len(IS_BEFORE_CENTRE):
            raise DataError("Mosaic takes one tuple of four (image, labels) pairs.")
        side = 2 * self.input_image_size
        canvas = np.full((side, side, self.input_channels), FILL, np.uint8)
        rows = []
        for pair, is_before_centre in zip(pairs, IS_BEFORE_CENTRE):
            pixels, labels = bytes_and_labels(pair)
            if pixels.shape[2] > self.input_channels:
                pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
            origin = self.input_image_size - np.multiply(is_before_centre, wh_of(pixels))
            _paste(pixels, origin, canvas)
            placed = np.hstack([origin, origin + wh_of(pixels)])
            # The kernel trusts its rows, and would take two negative sides for an area.
            labels = labels[(labels[:, 3:] > 0).all(axis=1)]
            carried, _ = carried_labels(labels, placed, (side, side), np.eye(3), (side, side))
            rows.append(carried.astype(labels.dtype))
        # An empty list reads as float64, and must not widen the others.
        return pil_image(canvas), np.concatenate([part for part in rows if len(part)] or rows)


def _letterboxed(pair: Pair, size: int) -> ArrayPair:
    pixels, labels = bytes_and_labels(pair)
    image_wh = np.array(wh_of(pixels))
    if image_wh.max() > size:
        raise DataError(
            f"An image of {image_wh[0]} x {image_wh[1]} cannot be padded to {size}. Apply "
            f"ResizeImage({size}) first."
        )
    canvas = np.full((size, size, pixels.shape[2]), FILL, np.uint8)
    origin = centred_xy(image_wh, size)
    _paste(pixels, origin, canvas)
    labels[:, 1:3] = (labels[:, 1:3] * image_wh + origin) / size
    labels[:, 3:5] = labels[:, 3:5] * image_wh / size
    return canvas, labels


def _paste(pixels: np.ndarray, origin_xy: np.ndarray, canvas: np.ndarray) -> None:
    left, top = origin_xy
    x0, y0 = np.maximum(origin_xy, 0)
    x1, y1 = np.minimum(origin_xy + wh_of(pixels), wh_of(canvas))
    canvas[y0:y1, x0:x1] = pixels[y0 - top : y1 - top, x0 - left : x1 - left]
