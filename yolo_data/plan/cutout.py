"""Graphcore's cutout: flat patches over the output, and how much of a box they hide."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.layout.boxes import pixel_corners

NUMBERS_PER_PATCH = 7
_DARKEST, _LIGHTEST = 64, 190


def patches_from(
    uniform: np.ndarray, scales: Sequence[float], image_wh: tuple[int, int]
) -> np.ndarray:
    """Turn (..., P, 7) numbers in [0, 1) into int64 rows of x0, y0, x1, y1, red, green, blue.

    A side is from 1 up to, but not including, its patch's scale times the image's side. Where
    that leaves no choice the row is all zeros, which is a patch that covers nothing.
    """
    bounds = (np.reshape(scales, (-1, 1)) * image_wh).astype(np.int64)
    sides = 1 + (uniform[..., 0:2] * (bounds - 1)).astype(np.int64)
    centres = (uniform[..., 2:4] * image_wh).astype(np.int64)
    top_left = np.maximum(centres - sides // 2, 0)
    bottom_right = np.minimum(top_left + sides, image_wh)
    colours = _DARKEST + (uniform[..., 4:7] * (_LIGHTEST + 1 - _DARKEST)).astype(np.int64)
    has_size = (bounds > 1).all(axis=1, keepdims=True)
    return np.where(has_size, np.concatenate([top_left, bottom_right, colours], axis=-1), 0)


def is_hidden(
    boxes: np.ndarray, patches: np.ndarray, image_wh: tuple[int, int], obscured_share: float
) -> np.ndarray:
    """Say which (n, 4) boxes have `obscured_share` under one of (n, P, 7) or (P, 7) patches."""
    corners = pixel_corners(boxes, image_wh)[:, None]
    top_left = np.maximum(corners[..., :2], patches[..., :2])
    bottom_right = np.minimum(corners[..., 2:], patches[..., 2:4])
    areas = (corners[..., 2:] - corners[..., :2]).prod(axis=-1).clip(min=np.finfo(np.float32).tiny)
    is_obscured = (bottom_right - top_left).clip(min=0).prod(axis=-1) / areas >= obscured_share
    is_real = patches[..., 2] > 0
    return np.asarray((is_obscured & is_real).any(axis=1))
