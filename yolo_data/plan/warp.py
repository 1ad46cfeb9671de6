"""The random matrix from canvas to output."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from yolo_data.config import TrainSettings
from yolo_data.plan.random_streams import RandomStreams, Stream

_QUARTER_COSINES = np.array([1, 0, -1, 0])


def random_turns(count: int, chance: float, streams: RandomStreams) -> np.ndarray:
    """Return a number of quarter turns, anticlockwise, for each of `count` layers."""
    if not chance:
        return np.zeros(count, np.int64)
    coins, amounts = streams.uniform(Stream.TURNS, count, 2).T
    return np.where(coins < chance, 1 + 3 * amounts, 0).astype(np.int64)


def random_warps(
    canvas_wh: np.ndarray,
    output_wh: np.ndarray,
    turns: np.ndarray,
    train: TrainSettings,
    streams: RandomStreams,
) -> tuple[np.ndarray, np.ndarray]:
    """Return matrices that warp, flip and turn canvases of (n, 2) sizes, and each one's zoom.

    `output_wh` has the (n, 2) sizes of the outputs before they are turned.
    """
    count, (width, height) = len(canvas_wh), output_wh.T
    scale, mean_zoom = train.scale, 1.0
    if train.zoom_range:
        low, high = train.zooms
        scale, mean_zoom = (high - low) / 2, (high + low) / 2
    warps, zoom = warp_matrices(
        streams.symmetric(Stream.WARP, count, 8),
        canvas_wh,
        output_wh,
        degrees=train.degrees,
        translate=train.translate,
        scale=scale,
        mean_zoom=mean_zoom,
        shear=train.shear,
        perspective=train.perspective,
    )
    chances = [train.fliplr, train.flipud]
    flip_x, flip_y = (streams.uniform(Stream.FLIPS, count, 2) < chances).T
    flips = [
        [np.where(flip_x, -1, 1), 0, np.where(flip_x, width, 0)],
        [0, np.where(flip_y, -1, 1), np.where(flip_y, height, 0)],
        [0, 0, 1],
    ]
    warps = _stacked(flips, count) @ warps
    if not turns.any():
        return warps, zoom
    cos, sin = _QUARTER_COSINES[turns], _QUARTER_COSINES[turns - 1]
    # A turn about the origin leaves the picture outside the output. These shifts bring it back.
    shift_x = np.choose(turns, [0, 0, width, height])
    shift_y = np.choose(turns, [0, width, height, 0])
    return _stacked([[cos, sin, shift_x], [-sin, cos, shift_y], [0, 0, 1]], count) @ warps, zoom


def warp_matrices(
    signed: np.ndarray,
    canvas_wh: np.ndarray | tuple[int, int],
    output_wh: np.ndarray | tuple[int, int],
    *,
    degrees: float,
    translate: float,
    scale: float,
    shear: float,
    perspective: float,
    mean_zoom: float = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Turn (n, 8) numbers in [-1, 1) into (n, 3, 3) matrices for column vectors, and (n,) zooms.

    In turn: centre the canvas on the origin, tilt, rotate and zoom, shear, translate.
    """
    half_x, half_y = np.divide(canvas_wh, 2).T
    tilt_x, tilt_y = (signed[:, 0:2] * perspective).T
    angle = np.radians(signed[:, 2] * degrees)
    zoom = mean_zoom + signed[:, 3] * scale
    shear_x, shear_y = np.tan(np.radians(signed[:, 4:6] * shear)).T
    shift_x, shift_y = ((0.5 + signed[:, 6:8] * translate) * output_wh).T
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)

    steps = (
        [[1, 0, -half_x], [0, 1, -half_y], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [tilt_x, tilt_y, 1]],
        [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]],
        [[1, shear_x, 0], [shear_y, 1, 0], [0, 0, 1]],
        [[1, 0, shift_x], [0, 1, shift_y], [0, 0, 1]],
    )
    matrices = (_stacked(step, len(signed)) for step in steps)
    return functools.reduce(lambda so_far, step: step @ so_far, matrices), zoom


def _stacked(rows: Sequence[Any], count: int) -> np.ndarray:
    """Turn a 3x3 table of numbers and (count,) arrays into (count, 3, 3) matrices."""
    matrices = np.empty((count, 3, 3))
    for y, row in enumerate(rows):
        for x, entry in enumerate(row):
            matrices[:, y, x] = entry
    return matrices
