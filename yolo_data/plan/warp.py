"""The random matrix from canvas to output."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Augmentation


def random_warps(
    count: int, canvas_size: int, output_size: int, strengths: Augmentation, draws: Draws
) -> tuple[np.ndarray, np.ndarray]:
    """Return (count, 3, 3) matrices for column vectors, and the (count,) zoom in each.

    In turn: centre the canvas on the origin, tilt, rotate and zoom, shear, translate, flip.
    """
    signed = draws.symmetric(Stream.WARP, count, 8)
    tilt_x, tilt_y = (signed[:, 0:2] * strengths.perspective).T
    angle = np.radians(signed[:, 2] * strengths.degrees)
    zoom = 1 + signed[:, 3] * strengths.scale
    shear_x, shear_y = np.tan(np.radians(signed[:, 4:6] * strengths.shear)).T
    shift_x, shift_y = ((0.5 + signed[:, 6:8] * strengths.translate) * output_size).T
    flip_x, flip_y = (
        draws.uniform(Stream.FLIPS, count, 2) < [strengths.fliplr, strengths.flipud]
    ).T
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
    half = canvas_size / 2

    steps = (
        [[1, 0, -half], [0, 1, -half], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [tilt_x, tilt_y, 1]],
        [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]],
        [[1, shear_x, 0], [shear_y, 1, 0], [0, 0, 1]],
        [[1, 0, shift_x], [0, 1, shift_y], [0, 0, 1]],
        [
            [1 - 2 * flip_x, 0, flip_x * output_size],
            [0, 1 - 2 * flip_y, flip_y * output_size],
            [0, 0, 1],
        ],
    )
    matrices = (_stacked(step, count) for step in steps)
    return functools.reduce(lambda so_far, step: step @ so_far, matrices), zoom


def _stacked(rows: Sequence[Any], count: int) -> np.ndarray:
    """Turn a 3x3 table of numbers and (count,) arrays into (count, 3, 3) matrices."""
    matrices = np.empty((count, 3, 3))
    for y, row in enumerate(rows):
        for x, entry in enumerate(row):
            matrices[:, y, x] = entry
    return matrices
