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
    """Narrow each frame whose seed is not 0. The number of tries is open, so it draws by itself."""
    for number, image in enumerate(image_ids):
        rows, state = box_rows[box_offsets[image] : box_offsets[image + 1]], seeds[number:]
        is_open = len(rows) > 0 and seeds[number] != 0
        while is_open:
            choice = int(_next(state) * (len(_LEAST_IOUS) + 1))
            is_open = choice < len(_LEAST_IOUS) and not _finds_crop(
                rows, image_wh[image], _LEAST_IOUS[choice], state, frames[number]
            )


@jit.inlined
def _finds_crop(
    rows: np.ndarray, wh: np.ndarray, least_iou: float, state: np.ndarray, frame: np.ndarray
) -> bool:
    for _ in range(_TRIES):
        width = int(frame[2] * (SMALLEST_CROP + (1 - SMALLEST_CROP) * _next(state)))
        height = int(frame[3] * (SMALLEST_CROP + (1 - SMALLEST_CROP) * _next(state)))
        if max(width, height) > _MOST_ASPECT * min(width, height):
            continue
        left = frame[0] + int((frame[2] - width) * _next(state))
        top = frame[1] + int((frame[3] - height) * _next(state))
        for row in range(len(rows)):
            x, y, w, h = (
                rows[row, 1] * wh[0] - left,
                rows[row, 2] * wh[1] - top,
                rows[row, 3] * wh[0],
                rows[row, 4] * wh[1],
            )
            if 0 < x < width and 0 < y < height:
                shared = _inside(x, w, width) * _inside(y, h, height)
                if shared >= least_iou * (w * h + width * height - shared):
                    frame[0], frame[1], frame[2], frame[3] = left, top, width, height
                    return True
    return False


@jit.inlined
def _inside(centre: float, side: float, length: int) -> float:
    return min(centre + side / 2, length) - max(centre - side / 2, 0)


@jit.inlined
def _next(state: np.ndarray) -> float:
    """Advance SplitMix64, whose state is the first item, and return a double in [0, 1)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ state[0] >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53
