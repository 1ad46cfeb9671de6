"""Where a tile lies in each row of the output, and where those pixels lie in its image."""

from __future__ import annotations

from typing import Tuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer
from yolo_data.devices.simd.vectors import ceiling, maximum, minimum

Triple = Tuple[float, float, float]
Matrix = Tuple[Triple, Triple, Triple]  # By rows.
Quadruple = Tuple[float, float, float, float]
# The same for Numba, as the items of pointers.
TRIPLE, QUADRUPLE = types.UniTuple(types.float64, 3), types.UniTuple(types.float64, 4)
MATRIX, INT_PAIR = types.UniTuple(TRIPLE, 3), types.UniTuple(types.int64, 2)


@jit.inlined
def find_spans(matrix: Matrix, window: Quadruple, width: int, height: int, spans: Pointer) -> None:
    """Fill `spans` with the range of columns in each row that `matrix` maps into `window`.

    Two tiles that share an edge compute the same column for it, so no pixel falls between them.
    """
    (across, down, depths), (x0, y0, x1, y1) = matrix, window
    widest = np.float64(width) if x0 < x1 and y0 < y1 else 0.0
    for y in range(height):
        start, stop = _cut((0.0, widest), across, depths, y, x0, True)
        start, stop = _cut((start, stop), down, depths, y, y0, True)
        start, stop = _cut((start, stop), across, depths, y, x1, False)
        start, stop = _cut((start, stop), down, depths, y, y1, False)
        spans[y] = (np.int64(start), np.int64(stop)) if start < stop else (0, 0)


@jit.inlined
def _cut(
    span: tuple[float, float], axis: Triple, depths: Triple, y: int, edge: float, is_near: bool
) -> tuple[float, float]:
    """Return the part of a span that lies within one edge of a window."""
    start, stop = span
    # A pixel is past the edge where slope * x + level >= 0.
    slope = axis[0] - edge * depths[0]
    level = axis[1] * y + axis[2] - edge * (depths[1] * y + depths[2])
    if slope == 0:
        return start, stop if (level >= 0) == is_near else 0.0
    column = ceiling(-level / slope)
    if (slope > 0) == is_near:
        return maximum(column, start), stop
    return start, minimum(column, stop)


@jit.inlined
def composed(source_from_canvas: Quadruple, canvas_from_pixel: Matrix) -> Matrix:
    scale_x, scale_y, shift_x, shift_y = source_from_canvas
    across, down, depths = canvas_from_pixel
    return (
        _scaled(across, scale_x, shift_x, depths),
        _scaled(down, scale_y, shift_y, depths),
        depths,
    )


@jit.inlined
def _scaled(axis: Triple, scale: float, shift: float, depths: Triple) -> Triple:
    return (
        scale * axis[0] + shift * depths[0],
        scale * axis[1] + shift * depths[1],
        scale * axis[2] + shift * depths[2],
    )
