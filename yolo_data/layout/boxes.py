"""The corners of boxes, for code that does not need the compiler."""

from __future__ import annotations

import numpy as np


def pixel_corners(boxes: np.ndarray, image_wh: tuple[int, int]) -> np.ndarray:
    """Turn (n, 4) centres and sizes, as fractions of the image, into corners in pixels."""
    centres, halves = boxes[:, :2] * image_wh, boxes[:, 2:] * image_wh / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)
