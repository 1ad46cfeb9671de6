"""Transforms that move pixels: resizing, padding, the mosaic, the random warp and the flips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np
from PIL import Image

from yolo_data.errors import DataError
from yolo_data.layout.boxes import BoxLimits, pixel_corners
from yolo_data.layout.letterbox import FILL, centred_xy, fitted_wh
from yolo_data.plan.augment import IS_BEFORE_CENTRE
from yolo_data.plan.labels.boxes import carry_boxes, passes_filter
from yolo_data.plan.samples import Placement
from yolo_data.plan.warp import warp_matrices
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted
from yolo_data.transforms.inputs import (
    ArrayPair,
    Pair,
    PilPair,
    bytes_and_labels,
    check_strength,
    pil_and_labels,
    pil_image,
    wh_of,
)

# OpenCV puts the centre of pixel `i` at `i`, and we put it at `i + 0.5`.
_OURS_FROM_OPENCV = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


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
    """Centres the image on a grey square of `image_size`. Returns an (S, S, C) uint8 array."""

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
            carried, _ = _carried_labels(labels, placed, (side, side), np.eye(3), (side, side))
            rows.append(carried.astype(labels.dtype))
        # An empty list reads as float64, and must not widen the others.
        return canvas, np.concatenate([part for part in rows if len(part)] or rows)


class HorizontalFlip:
    """Always mirrors left and right. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        image, labels = pil_and_labels(pair)
        labels[:, 1] = 1 - labels[:, 1]
        return _flipped(image, Image.Transpose.FLIP_LEFT_RIGHT), labels


class VerticalFlip:
    """Always mirrors top and bottom. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        image, labels = pil_and_labels(pair)
        labels[:, 2] = 1 - labels[:, 2]
        return _flipped(image, Image.Transpose.FLIP_TOP_BOTTOM), labels


@dataclass(eq=False)
class RandomPerspective:
    """Tilts, rotates, zooms, shears and shifts at random, as the loader does. Returns PIL.

    The output is smaller than the input by `border_to_remove`, a (height, width) in pixels. A box
    becomes the hull of its corners, and stays if `box_candidates` passes it.
    """

    degrees: float = 10
    translate: float = 0.1
    scale: float = 0.1
    shear: float = 10
    perspective: float = 0.0
    border_to_remove: Sequence[int] = (0, 0)

    def __post_init__(self) -> None:
        for name in ("degrees", "translate", "perspective"):
            check_strength(name, getattr(self, name))
        # At these limits the picture can flatten to a point or a line.
        check_strength("scale", self.scale, below=1)
        check_strength("shear", self.shear, below=45)
        border = self.border_to_remove
        if np.shape(border) != (2,):
            raise DataError(f"border_to_remove must be a (height, width), not {quoted(border)}.")
        self.border_to_remove = tuple(whole_number("border_to_remove", side, 0) for side in border)

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        width, height = image_wh = wh_of(pixels)
        output_wh = width - self.border_to_remove[1], height - self.border_to_remove[0]
        if min(output_wh) < 1:
            raise DataError(
                f"border_to_remove={self.border_to_remove} leaves nothing of an image {height} "
                f"high and {width} wide."
            )
        (matrix,), (zoom,) = warp_matrices(
            np.random.uniform(-1, 1, (1, 8)),
            image_wh,
            output_wh,
            degrees=self.degrees,
            translate=self.translate,
            scale=self.scale,
            shear=self.shear,
            perspective=self.perspective,
        )
        whole = np.array([0, 0, width, height])
        after, kept_rows = _carried_labels(labels, whole, image_wh, matrix, output_wh)
        before = pixel_corners(labels[kept_rows, 1:], image_wh).clip(0, np.tile(image_wh, 2))
        stays = self.box_candidates(before.T * zoom, pixel_corners(after[:, 1:], output_wh).T)
        return pil_image(_warped(pixels, matrix, output_wh)), after[stays].astype(labels.dtype)

    def box_candidates(
        self,
        boxes1: np.ndarray,
        boxes2: np.ndarray,
        wh_threshold: float = 2.0,
        aspect_ratio_threshold: float = 20.0,
        area_threshold: float = 0.2,
    ) -> np.ndarray:
        """Say which boxes stay, from (4, n) corners before the warp (but zoomed) and after it."""
        old_sides, sides = boxes1[2:] - boxes1[:2], boxes2[2:] - boxes2[:2]
        short, long = sides.min(axis=0), sides.max(axis=0)
        limits = BoxLimits(wh_threshold, aspect_ratio_threshold, area_threshold)
        return passes_filter(short, long, short * long, old_sides.prod(axis=0), limits)


def _flipped(image: Image.Image, method: Image.Transpose) -> Image.Image:
    flipped = image.transpose(method)
    flipped.info.clear()  # The file's tags, such as its orientation, do not describe these pixels.
    return flipped


def _warped(pixels: np.ndarray, matrix: np.ndarray, output_wh: tuple[int, int]) -> np.ndarray:
    backwards = np.linalg.inv(matrix @ _OURS_FROM_OPENCV) @ _OURS_FROM_OPENCV
    flags, fill = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (FILL, FILL, FILL)
    if not matrix[2, :2].any():
        return cv2.warpAffine(pixels, backwards[:2], output_wh, flags=flags, borderValue=fill)
    warped = cv2.warpPerspective(pixels, backwards, output_wh, flags=flags, borderValue=fill)
    # Beyond the horizon, OpenCV renders a mirror image of what lies behind the viewer.
    y, x = np.ogrid[: output_wh[1], : output_wh[0]]
    warped[backwards[2, 0] * x <= -backwards[2, 1] * y - backwards[2, 2]] = FILL
    return warped


def _carried_labels(
    labels: np.ndarray,
    placed_xyxy: np.ndarray,
    canvas_wh: tuple[int, int],
    output_from_canvas: np.ndarray,
    output_wh: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Put an image's labels on a canvas, and carry them to the output through a 3x3 matrix.

    Return those of which anything is left, as float64, and their positions in `labels`.
    """
    placed = np.array([[placed_xyxy]], np.float64)
    windows = placed.clip(0, np.tile(canvas_wh, 2))
    placement = Placement(
        np.zeros((1, 1), np.int64), placed, windows, output_from_canvas[None, None], np.ones((1, 1))
    )
    rows = np.ascontiguousarray(labels, np.float64)
    kept = carry_boxes(placement, rows, np.array([0, len(rows)]), output_wh)
    return np.column_stack([rows[kept.source_rows, 0], kept.boxes]), kept.source_rows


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
