"""Transforms that change colours and move nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import cv2
import numpy as np

from yolo_data.errors import DataError
from yolo_data.plan.cutout import NUMBERS_PER_PATCH, is_hidden, patches_from
from yolo_data.support.wording import quoted
from yolo_data.transforms.inputs import (
    ArrayPair,
    Pair,
    PilPair,
    array_and_labels,
    bytes_and_labels,
    check_strength,
    pil_image,
    wh_of,
)

_STRIP_ROWS = 32  # So that the floats of a strip stay in the processor's cache.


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
            check_strength(name, getattr(self, name))

    def __call__(self, pair: Pair) -> PilPair:
        pixels, labels = bytes_and_labels(pair)
        factors = 1 + np.random.uniform(-1, 1, 3) * [self.h_gain, self.s_gain, self.v_gain]
        factors = factors.clip(min=0).tolist()
        if pixels.shape[2] == 1:
            return pil_image(cv2.convertScaleAbs(pixels, alpha=factors[2])), labels
        tops = range(0, len(pixels), _STRIP_ROWS)
        strips = [_recoloured(pixels[top : top + _STRIP_ROWS], *factors) for top in tops]
        return pil_image(np.concatenate(strips)), labels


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
            check_strength("Each of patch_scales", scale)
        check_strength("obscured_pct", self.obscured_pct)
        check_strength("scaled_threshold", self.scaled_threshold)

    def __call__(self, pair: Pair) -> ArrayPair:
        pixels, labels = array_and_labels(pair)
        if pixels.dtype.kind == "f" and 0 < pixels.max() <= 1:
            raise DataError("Cutout paints levels from 0 to 255, and this image runs from 0 to 1.")
        pixels = np.require(pixels, requirements="W")
        uniform = np.random.uniform(size=(len(self.patch_scales), NUMBERS_PER_PATCH))
        patches = patches_from(uniform, self.patch_scales, wh_of(pixels))
        for x0, y0, x1, y1, *colour in patches:
            pixels[y0:y1, x0:x1] = colour[: pixels.shape[2]]
        large = patches[np.greater(self.patch_scales, self.scaled_threshold)]
        return pixels, labels[~is_hidden(labels[:, 1:], large, wh_of(pixels), self.obscured_pct)]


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
