"""Turning an image upright, as its EXIF orientation says."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import cv2
import numpy as np


class Turn(NamedTuple):
    """To make a file's pixels upright, step through them like this, and then swap the axes."""

    swaps_axes: bool
    step_y: int  # 1, or -1 to flip
    step_x: int


TURNS = {  # By EXIF orientation.
    1: Turn(False, 1, 1),
    2: Turn(False, 1, -1),
    3: Turn(False, -1, -1),
    4: Turn(False, -1, 1),
    5: Turn(True, 1, 1),
    6: Turn(True, -1, 1),
    7: Turn(True, -1, -1),
    8: Turn(True, 1, -1),
}
_FLIP_CODES = {(-1, 1): 0, (1, -1): 1, (-1, -1): -1}  # OpenCV's, by the steps along y and x.


def turned_wh(wh: Sequence[int], orientation: int) -> tuple[int, int]:
    """Convert a width and height in the file to those of the upright image, or the reverse."""
    width, height = wh
    return (height, width) if TURNS[orientation].swaps_axes else (width, height)


def turned_upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of an (H, W, C) image."""
    swaps_axes, step_y, step_x = TURNS[orientation]
    image = image[::step_y, ::step_x]
    return image.transpose(1, 0, 2) if swaps_axes else image


def write_upright(image: np.ndarray, orientation: int, out: np.ndarray) -> None:
    """Copy `turned_upright(image)` into contiguous `out`, ten times as fast as numpy would."""
    swaps_axes, step_y, step_x = TURNS[orientation]
    if swaps_axes:
        cv2.transpose(image, out)
        image, step_y, step_x = out, step_x, step_y
    if (step_y, step_x) in _FLIP_CODES:
        cv2.flip(image, _FLIP_CODES[step_y, step_x], out)
    elif not swaps_axes:
        out[...] = image
