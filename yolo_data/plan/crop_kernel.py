"""The loop that tries random crops, until one overlaps a box enough."""

from __future__ import annotations

import numpy as np

from yolo_data.config.dataset_keys import SMALLEST_CROP
from yolo_data.devices import jit

_LEAST_IOUS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  # One further choice, as likely, is not to crop.
_TRIES = 40  # For each choice.
_MOST_ASPECT = 2


@jit.compiled
def crop_frames(
    image_ids: np.ndarray,
    seeds: np.ndarray,
    image_wh: np.ndarray,
    box_rows: np.ndarray,
    box_offsets: np.ndarray,
    frames: np.ndarray,
) -> None:
    """Narrow each frame whose seed is not 0, in place.

    The number of tries is not known in advance, so the loop generates its random numbers.
    """
    for number, image in enumerate(image_ids):
        rows, state = box_rows[box_offsets[image] : box_offsets[image + 1]], seeds[number:]
        if len(rows) == 0 or seeds[number] == 0:
            continue
        while True:
            choice = int(_random(state) * (len(_LEAST_IOUS) + 1))
            if choice == len(_LEAST_IOUS):
                break
            if _try_crops(rows, image_wh[image], _LEAST_IOUS[choice], state, frames[number]):
                break


@jit.inlined
def _try_crops(
    rows: np.ndarray, wh: np.ndarray, least_iou: float, state: np.ndarray, frame: np.ndarray
) -> bool:
    """Set `frame` to the first crop that holds a box's centre with that IoU, if any does."""
    for _ in range(_TRIES):
        width = int(frame[2] * (SMALLEST_CROP + (1 - SMALLEST_CROP) * _random(state)))
        height = int(frame[3] * (SMALLEST_CROP + (1 - SMALLEST_CROP) * _random(state)))
        if max(width, height) > _MOST_ASPECT * min(width, height):
            continue
        left = frame[0] + int((frame[2] - width) * _random(state))
        top = frame[1] + int((frame[3] - height) * _random(state))
        for row in range(len(rows)):
            x, y = rows[row, 1] * wh[0] - left, rows[row, 2] * wh[1] - top
            w, h = rows[row, 3] * wh[0], rows[row, 4] * wh[1]
            if 0 < x < width and 0 < y < height:
                shared = _overlap(x, w, width) * _overlap(y, h, height)
                if shared >= least_iou * (w * h + width * height - shared):
                    frame[0], frame[1], frame[2], frame[3] = left, top, width, height
                    return True
    return False


@jit.inlined
def _overlap(centre: float, side: float, length: int) -> float:
    return min(centre + side / 2, length) - max(centre - side / 2, 0)


@jit.inlined
def _random(state: np.ndarray) -> float:
    """Advance SplitMix64, whose state is the first item, and return a double in [0, 1)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ state[0] >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53
