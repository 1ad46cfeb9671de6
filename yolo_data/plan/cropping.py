"""The rectangle of an image that takes its place: larger after a zoom-out, smaller after a crop.

Both steps are those of the paper on SSD, with the ranges that torchvision gives them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe

_WIDEST_ZOOM_OUT = 4


class SourceBoxes(NamedTuple):
    """As in an Index."""

    rows: np.ndarray
    offsets: np.ndarray


NO_BOXES = SourceBoxes(np.empty((0, 5), np.float32), np.zeros(1, np.int64))


def random_frames(
    image_ids: np.ndarray, image_wh: np.ndarray, boxes: SourceBoxes, recipe: Recipe, draws: Draws
) -> np.ndarray:
    """Return (B, T, 4) int64 left, top, width and height, in pixels of each of (B, T) images."""
    own_wh = image_wh[image_ids]
    coins, zooms, places = np.dsplit(draws.uniform(Stream.ZOOM_OUT, *image_ids.shape, 4), [1, 2])
    frame_wh = (own_wh * (1 + (coins < recipe.zoom_out) * zooms * (_WIDEST_ZOOM_OUT - 1))) // 1
    frames = np.dstack([-((frame_wh - own_wh) * places // 1), frame_wh]).astype(np.int64)
    if recipe.iou_crop:
        from yolo_data.plan.crop_kernel import crop_frames  # No other choice needs Numba.

        coins, seeds = draws.uniform(Stream.IOU_CROP, 2, image_ids.size)
        seeds = ((coins < recipe.iou_crop) * seeds * 2**53).astype(np.uint64)
        crop_frames(image_ids.ravel(), seeds, image_wh, *boxes, frames.reshape(-1, 4))
    return frames
