"""The two forms of a box, for numpy arrays, and the limits that a box must keep to."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class BoxLimits(NamedTuple):
    """The box filter's limits. The defaults keep every box that has an area."""

    min_side: float = 0.0  # In pixels of the output.
    max_aspect: float = math.inf  # The long side over the short one.
    min_visible: float = 0.0  # The share of the box's area that is still in view.


def xyxy_from_cxcywh(boxes: np.ndarray) -> np.ndarray:
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def cxcywh_from_xyxy(corners: np.ndarray) -> np.ndarray:
    top_left, bottom_right = corners[:, :2], corners[:, 2:]
    return np.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], axis=1)


def pixel_corners(boxes: np.ndarray, image_wh: tuple[int, int]) -> np.ndarray:
    """Turn (n, 4) centres and sizes, as fractions of the image, into float64 corners in pixels."""
    return xyxy_from_cxcywh(boxes * np.array([*image_wh, *image_wh]))
