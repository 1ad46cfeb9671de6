"""Graphcore's cutout: flat patches over the output, and how much of a box they hide."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.layout.boxes import pixel_corners

DRAWS_PER_PATCH = 7
_DARKEST, _LIGHTEST = 64, 190


def patches_from(
    uniform: np.ndarray, scales: Sequence[float], image_wh: tuple[int, int]
) -> np.ndarray:
    """Turn (..., P, 7) draws in [0, 1) into int64 rows of x0, y0, x1, y1, red, green, blue.

    A side is from 1 up to, but not including, its patch's scale times the image's side. Where
    that leaves no choice the row is all zeros, which is a patch that covers nothing.
    """
    bounds = (np.reshape(scales, (-1, 1)) * image_wh).astype(np.int64)
    sides = 1 + (uniform[..., 0:2] * (bounds - 1)).astype(np.int64)
    centres = (uniform[..., 2:4] * image_wh).astype(np.int64)
    near = np.maximum(centres - sides // 2, 0)
    far = np.minimum(near + sides, image_wh)
    colours = _DARKEST + (uniform[..., 4:7] * (_LIGHTEST + 1 - _DARKEST)).astype(np.int64)
    return np.concatenate([near, far, colours], axis=-1) * (bounds > 1).all(axis=1, keepdims=True)


def covered_shares(boxes_xyxy: np.ndarray, patches_xyxy: np.ndarray) -> np.ndarray:
    """Return the share of each (..., 4) box that lies under its patch. The two broadcast."""
    near = np.maximum(boxes_xyxy[..., :2], patches_xyxy[..., :2])
    far = np.minimum(boxes_xyxy[..., 2:], patches_xyxy[..., 2:])
    areas = (boxes_xyxy[..., 2:] - boxes_xyxy[..., :2]).prod(axis=-1)
    return (far - near).clip(min=0).prod(axis=-1) / areas.clip(min=np.finfo(np.float32).tiny)


def is_hidden(
    boxes: np.ndarray, patches: np.ndarray, image_wh: tuple[int, int], obscured_share: float
) -> np.ndarray:
    """Say which (n, 4) boxes have that share under one of their (n, P, 7) or (P, 7) patches."""
    corners = pixel_corners(boxes, image_wh)[:, None]
    is_obscured = covered_shares(corners, patches[..., :4]) >= obscured_share
    return np.asarray((is_obscured & (patches[..., 2] > 0)).any(axis=1))
