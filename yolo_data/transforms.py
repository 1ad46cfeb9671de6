"""Graphcore's transform classes, in OpenCV and numpy. The Loader does the same in one pass.

Each is called with one `(image, labels)` pair and returns one. An image is a PIL image, or an
(H, W) or (H, W, C) array of RGB or grey levels. Labels are (n, 5) rows of class, cx, cy, w, h, as
fractions of the image. Floats keep their dtype, and the caller's array is never changed. Random
choices come from numpy's global generator.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from numbers import Real
from typing import Any, Sequence, Tuple, Union

import cv2
import numpy as np
import torch
from PIL import Image

from yolo_data.config import TrainSettings
from yolo_data.errors import DataError, warn
from yolo_data.layout.boxes import BoxLimits, pixel_corners
from yolo_data.layout.letterbox import FILL, centred_xy, fitted_wh
from yolo_data.layout.padding import pad_boxes
from yolo_data.plan.augment import (
    IS_BEFORE_CENTRE,
    NUMBERS_PER_PATCH,
    is_hidden,
    patches_from,
    warp_matrices,
)
from yolo_data.plan.labels.boxes import carry_boxes, passes_filter
from yolo_data.plan.samples import Placement
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

__all__ = [
    "HSV",
    "Cutout",
    "HorizontalFlip",
    "Mosaic",
    "Pad",
    "PadNumpy",
    "RandomPerspective",
    "ResizeImage",
    "ToNumpy",
    "ToTensor",
    "VerticalFlip",
]

# OpenCV puts the centre of pixel `i` at `i`, and we put it at `i + 0.5`.
_OURS_FROM_OPENCV = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
# At these limits of scale and shear, the picture can flatten to a point or a line.
_WARP_LIMITS = {"degrees": inf, "translate": inf, "perspective": inf, "scale": 1, "shear": 45}
_STRIP_ROWS = 32  # So that the floats of a strip stay in the processor's cache.
_FLOAT_TYPES = {"half": torch.float16, "float": torch.float32}
_GREY_MODES = ("1", "L", "LA")
_LEAST_SPAN = 0.25  # Of the whole range. Values of 14 bits in 16 stay just below it.

AnyImage = Union[Image.Image, np.ndarray]
Pair = Tuple[AnyImage, Any]
PilPair = Tuple[Image.Image, np.ndarray]
ArrayPair = Tuple[np.ndarray, np.ndarray]


@dataclass(eq=False)
class _Sized:
    image_size: int

    def __post_init__(self) -> None:
        self.image_size = whole_number("image_size", self.image_size, 1)


class ResizeImage(_Sized):
    """Scales the long side to `image_size`, by averaging areas or bilinearly. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = _bytes_and_labels(pair)
        width, height = fitted_wh(np.array(_wh_of(pixels), np.int64), self.image_size).tolist()
        method = cv2.INTER_AREA if self.image_size < max(_wh_of(pixels)) else cv2.INTER_LINEAR
        return _pil_image(cv2.resize(pixels, (width, height), interpolation=method)), labels


class Pad(_Sized):
    """Centres the image on a grey square of `image_size`. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        image, labels = _pil_and_labels(pair)
        origin, labels = _centred(image.size, labels, self.image_size)
        canvas = _grey_square(image.mode, self.image_size)
        canvas.paste(image, origin)
        return canvas, labels


class PadNumpy(_Sized):
    """Centres the image on a grey square of `image_size`. Returns an (S, S, C) uint8 array."""

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = _bytes_and_labels(pair)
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
            image, labels = _pil_and_labels(pair)
            if image.mode == "RGB" and canvas.mode == "L":  # Pillow would round otherwise.
                image = _pil_image(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2GRAY))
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
        return _flipped(pair, Image.Transpose.FLIP_LEFT_RIGHT, label_column=1)


class VerticalFlip:
    """Always mirrors top and bottom. Returns PIL."""

    def __call__(self, pair: Pair) -> PilPair:
        return _flipped(pair, Image.Transpose.FLIP_TOP_BOTTOM, label_column=2)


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
        for name, limit in _WARP_LIMITS.items():
            _check_strength(name, getattr(self, name), below=limit)
        border = self.border_to_remove
        if np.shape(border) != (2,):
            raise DataError(f"border_to_remove must be a (height, width), not {quoted(border)}.")
        self.border_to_remove = tuple(whole_number("border_to_remove", side, 0) for side in border)

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = _bytes_and_labels(pair)
        width, height = image_wh = _wh_of(pixels)
        output_wh = width - self.border_to_remove[1], height - self.border_to_remove[0]
        if min(output_wh) < 1:
            raise DataError(
                f"border_to_remove={self.border_to_remove} leaves nothing of an image {height} "
                f"high and {width} wide."
            )
        strengths = TrainSettings(**{name: getattr(self, name) for name in _WARP_LIMITS})
        signed = np.random.uniform(-1, 1, (1, 8))
        (matrix,), (zoom,) = warp_matrices(signed, image_wh, output_wh, strengths)
        whole = np.array([0, 0, width, height])
        after, kept_rows = _carried_labels(labels, whole, image_wh, matrix, output_wh)
        before = pixel_corners(labels[kept_rows, 1:], image_wh).clip(0, np.tile(image_wh, 2))
        stays = self.box_candidates(before.T * zoom, pixel_corners(after[:, 1:], output_wh).T)
        return _pil_image(_warped(pixels, matrix, output_wh)), after[stays].astype(labels.dtype)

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


@dataclass(eq=False)
class HSV:
    """Multiplies hue, saturation and value by random factors of 1 ± gain. Returns PIL.

    Hue wraps round the whole circle. A grey image stays grey, and takes only the last factor.
    """

    h_gain: float
    s_gain: float
    v_gain: float

    def __post_init__(self) -> None:
        for name in ("h_gain", "s_gain", "v_gain"):
            _check_strength(name, getattr(self, name))

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = _bytes_and_labels(pair)
        factors = 1 + np.random.uniform(-1, 1, 3) * [self.h_gain, self.s_gain, self.v_gain]
        factors = factors.clip(min=0).tolist()
        if pixels.shape[2] == 1:
            return _pil_image(cv2.convertScaleAbs(pixels, alpha=factors[2])), labels
        tops = range(0, len(pixels), _STRIP_ROWS)
        strips = [_recoloured(pixels[top : top + _STRIP_ROWS], *factors) for top in tops]
        return _pil_image(np.concatenate(strips)), labels


@dataclass(eq=False)
class Cutout:
    """Paints one flat patch for each scale. Returns an array, and paints a writable one in place.

    A patch whose scale is above `scaled_threshold` removes the boxes of which it covers at least
    the share `obscured_pct`.
    """

    patch_scales: Sequence[float]
    obscured_pct: float
    scaled_threshold: float = 0.3

    def __post_init__(self) -> None:
        if np.ndim(self.patch_scales) != 1:
            raise DataError(
                f"patch_scales must be a list of numbers, not {quoted(self.patch_scales)}."
            )
        for scale in self.patch_scales:
            _check_strength("Each of patch_scales", scale)
        _check_strength("obscured_pct", self.obscured_pct)
        _check_strength("scaled_threshold", self.scaled_threshold)

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = _array_and_labels(pair)
        if pixels.dtype.kind == "f" and 0 < pixels.max() <= 1:
            raise DataError("Cutout paints levels from 0 to 255, and this image runs from 0 to 1.")
        pixels = np.require(pixels, requirements="W")
        uniform = np.random.uniform(size=(len(self.patch_scales), NUMBERS_PER_PATCH))
        patches = patches_from(uniform, self.patch_scales, _wh_of(pixels))
        for x0, y0, x1, y1, *colour in patches:
            pixels[y0:y1, x0:x1] = colour[: pixels.shape[2]]
        large = patches[np.greater(self.patch_scales, self.scaled_threshold)]
        return pixels, labels[~is_hidden(labels[:, 1:], large, _wh_of(pixels), self.obscured_pct)]


class ToNumpy:
    """Returns a contiguous, writable (H, W, C) array."""

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = _array_and_labels(pair)
        return pixels.copy(), labels


@dataclass(eq=False)
class ToTensor:
    """Returns a (C, H, W) image and (max_bbox_per_scale, 5) float32 labels, padded with zeros.

    The image types `"half"` and `"float"` run from 0 to 1. Any other, such as `"uint"`, keeps the
    dtype and the values. Of too many boxes the largest stay, and `boxes_cut` counts the others.
    """

    max_bbox_per_scale: int
    image_type: str
    boxes_cut: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        self.max_bbox_per_scale = whole_number("max_bbox_per_scale", self.max_bbox_per_scale, 1)

    def __call__(self, pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, labels = _array_and_labels(pair)
        image = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
        if self.image_type in _FLOAT_TYPES:
            _check_levels(pixels)
            image = image.to(_FLOAT_TYPES[self.image_type]).div_(255)
        rows, limit = labels.astype(np.float32), self.max_bbox_per_scale
        padded = pad_boxes(rows, np.array([len(rows)]), limit)
        cut, cut_before = int(padded.cut[0]), self.boxes_cut
        self.boxes_cut += cut
        if cut and not cut_before:
            warn(
                f"An image lost its {cut} smallest boxes, because it may hold at most {limit}. "
                "Raise max_bbox_per_scale to keep them. ToTensor.boxes_cut counts further losses."
            )
        return image, torch.from_numpy(padded.rows[0])


def _flipped(pair: Pair, method: Image.Transpose, label_column: int) -> PilPair:
    image, labels = _pil_and_labels(pair)
    labels[:, label_column] = 1 - labels[:, label_column]
    flipped = image.transpose(method)
    flipped.info.clear()  # The file's tags, such as its orientation, do not describe these pixels.
    return flipped, labels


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


def _recoloured(
    rgb: np.ndarray, hue_factor: float, saturation_factor: float, value_factor: float
) -> np.ndarray:
    # In floats, since a round trip through 8-bit HSV alone would change colours.
    hue, saturation, value = cv2.split(cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2HSV))
    turns = hue * (hue_factor / 360)
    planes = [
        (turns - np.floor(turns)) * 360,
        np.minimum(saturation * saturation_factor, 1),
        np.minimum(value * value_factor, 255),
    ]
    return cv2.convertScaleAbs(cv2.cvtColor(cv2.merge(planes), cv2.COLOR_HSV2RGB))


def _check_levels(pixels: np.ndarray) -> None:
    if pixels.dtype == np.uint8:
        return
    highest = pixels.max()
    if highest > 255 or (pixels.dtype.kind == "f" and 0 < highest <= 1):
        raise DataError(
            f"ToTensor divides levels from 0 to 255 by 255, and this image runs to {highest:g}. "
            "Scale it first, or keep its values with the image type 'uint'."
        )


def _array_and_labels(pair: Pair) -> ArrayPair:
    """Return an (H, W, 1 or 3) array of any dtype, which may be the caller's, and new labels."""
    image, labels = _unpacked(pair)
    return _array(image), _labels(labels)


def _bytes_and_labels(pair: Pair) -> ArrayPair:
    """Return a contiguous uint8 array, as OpenCV and Pillow need, and new labels."""
    array, labels = _array_and_labels(pair)
    if array.dtype != np.uint8 and not (
        array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255
    ):
        raise DataError(
            f"An image must hold integers from 0 to 255, not {array.dtype} from {array.min()} to "
            f"{array.max()}."
        )
    return np.ascontiguousarray(array, np.uint8), labels


def _pil_and_labels(pair: Pair) -> PilPair:
    """Return an RGB or grey PIL image, which may be the caller's, and new labels.

    Steps that only move pixels use this. A trip through numpy would take most of their time.
    """
    image, labels = _unpacked(pair)
    if isinstance(image, Image.Image) and image.mode in ("RGB", "L") and min(image.size):
        return image, _labels(labels)
    pixels, labels = _bytes_and_labels(pair)
    return _pil_image(pixels), labels


def _pil_image(pixels: np.ndarray) -> Image.Image:
    """Copy uint8 pixels, with or without the axis of a single channel, which OpenCV drops."""
    if pixels.shape[2:] == (3,):
        return Image.fromarray(pixels)
    return Image.fromarray(pixels.reshape(pixels.shape[:2]).copy())  # Pillow would share these.


def _wh_of(pixels: np.ndarray) -> tuple[int, int]:
    return pixels.shape[1], pixels.shape[0]


def _check_strength(name: str, value: Any, below: float = inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < inf else ""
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
