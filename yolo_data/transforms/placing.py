"""Resizing, letterboxing and the mosaic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.layout.letterbox import FILL, centred_xy, fitted_wh
from yolo_data.plan.augment import IS_BEFORE_CENTRE
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted
from yolo_data.transforms.boxes import carried_labels
from yolo_data.transforms.inputs import (
    ArrayPair,
    Pair,
    PilPair,
    bytes_and_labels,
    pil_and_labels,
    pil_image,
    wh_of,
)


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
        image, labels = pil_and_labels(pair)
        origin, labels = _centred(image.size, labels, self.image_size)
        canvas = _grey_square(image.mode, self.image_size)
        canvas.paste(image, origin)
        return canvas, labels


class PadNumpy(_Sized):
    """As `Pad`, but returns an (S, S, C) uint8 array."""

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = bytes_and_labels(pair)
        height, width, channels = pixels.shape
        (left, top), labels = _centred((width, height), labels, self.image_size)
        canvas = np.full((self.image_size, self.image_size, channels), FILL, np.uint8)
        canvas[top : top + height, left : left + width] = pixels
        return canvas, labels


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
        canvas = _grey_square("L" if self.input_channels == 1 else "RGB", side)
        rows = []
        for pair, is_before_centre in zip(pairs, IS_BEFORE_CENTRE):
            image, labels = pil_and_labels(pair)
            if image.mode == "RGB" and canvas.mode == "L":  # Pillow would round otherwise.
                image = pil_image(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2GRAY))
            origin = self.input_image_size - np.multiply(is_before_centre, image.size)
            canvas.paste(image, tuple(origin.tolist()))
            placed = np.hstack([origin, origin + image.size])
            # The kernel trusts its rows, and would take two negative sides for an area.
            labels = labels[(labels[:, 3:] > 0).all(axis=1)]
            carried, _ = carried_labels(labels, placed, (side, side), np.eye(3), (side, side))
            rows.append(carried.astype(labels.dtype))
        # An empty list reads as float64, and must not widen the others.
        return canvas, np.concatenate([part for part in rows if len(part)] or rows)


def _centred(
    wh: tuple[int, int], labels: np.ndarray, size: int
) -> tuple[tuple[int, int], np.ndarray]:
    """Return the top left corner of an image that is centred on a square, and its labels there."""
    image_wh = np.array(wh)
    if image_wh.max() > size:
        raise DataError(
            f"An image of {image_wh[0]} x {image_wh[1]} cannot be padded to {size}. Apply "
            f"ResizeImage({size}) first."
        )
    origin = centred_xy(image_wh, size)
    labels[:, 1:3] = (labels[:, 1:3] * image_wh + origin) / size
    labels[:, 3:5] = labels[:, 3:5] * image_wh / size
    return (int(origin[0]), int(origin[1])), labels


def _grey_square(mode: str, side: int) -> Image.Image:
    return Image.new(mode, (side, side), (FILL,) * Image.getmodebands(mode))
