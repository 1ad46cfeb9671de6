"""The CPU renderer's faster sampling, for a matrix that only scales, flips and shifts.

Every output row then reads the same columns, so they are found once. And neighbouring pixels
need only a short window of a source row, from which a byte shuffle picks their levels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    Pointer,
    after,
    load_pixels,
    prefetch,
    prefetch_window,
    store,
)
from yolo_data.devices.simd.vectors import LANES, ceiling, clamped, full
from yolo_data.devices.simd.windows import ZERO_BYTE, load_windows, look_up_pairs, window_starts
from yolo_data.render.cpu_colour import Gains, gained_hsv_of, needs_hsv
from yolo_data.render.cpu_rows import Planes, Row, Span, blocks_of, pixels_at, store_pixels
from yolo_data.render.cpu_sampling import (
    ROWS_AHEAD,
    Places,
    SourceImage,
    between_columns,
    between_rows,
    locate,
)
from yolo_data.render.cpu_spans import Matrix

_LONGEST_STEP = 2  # In source columns for each output pixel. A longer one could outrun a window.
_BOTH_HALVES = 0x10001  # A number times this stands in both 16-bit halves of a lane.
NO_ROW = -1


class Lines(NamedTuple):
    """What a tile keeps from one output row to the next."""

    # These three have a vector of Ints for each block.
    windows: Pointer  # The byte of a source row at which each pixel's window begins.
    neighbours: Pointer  # The first bytes of each pixel's left and right neighbour in its window.
    across: Pointer  # Their weights.
    resampled: tuple[Row, Row]  # An even and an odd source row, resampled across.
    numbers: Pointer  # Which two rows those are, or NO_ROW.


@jit.inlined
def is_upright(matrix: Matrix) -> bool:
    (du, u_per_row, _), (dv, _, _), (dw, w_per_row, depth) = matrix
    is_straight = (u_per_row == 0) & (dv == 0) & (dw == 0) & (w_per_row == 0)
    return is_straight & (abs(du) <= _LONGEST_STEP * depth)


@jit.inlined
def is_whole_shift(matrix: Matrix) -> bool:
    """Say whether each output pixel is exactly one pixel of the source, as in a plain letterbox."""
    (du, _, u_shift), (_, v_per_row, v_shift), (_, _, depth) = matrix
    is_shift = is_upright(matrix) & (du == 1) & (v_per_row == 1) & (depth == 1)
    return is_shift & (ceiling(u_shift) == u_shift) & (ceiling(v_shift) == v_shift)


@jit.inlined
def copy_span(source: SourceImage, matrix: Matrix, y: int, span: Span, planes: Planes) -> None:
    """Copy a span of a whole shift into `planes`, and overwrite up to a vector after it."""
    step, u_shift, v_shift = len(source.channels), np.int64(matrix[0][2]), np.int64(matrix[1][2])
    first = source.address + ((y + v_shift) * source.width + u_shift) * step
    for x in range(span[0], span[1], LANES):
        prefetch(first + (x + ROWS_AHEAD * source.width) * step)
        levels = load_pixels(first + x * step, source.channels)
        for channel in range(step):
            store(planes.address + (step - 1 - channel) * planes.pitch + x, levels[channel])


@jit.inner_loop
def sample_upright(
    source: SourceImage,
    matrix: Matrix,
    y: int,
    span: Span,
    places: Places,
    lines: Lines,
    gains: Gains,
    row: Row,
) -> None:
    """Do as `sample_warped` does, and then as `to_hsv` does if the gains need it.

    In one loop, the arithmetic of HSV goes on while the source's next bytes are on their way. A
    tile's span must be the same in all rows that have one.
    """
    numbers, (even, odd), step = lines.numbers, lines.resampled, len(source.channels)
    if numbers[0] == NO_ROW and numbers[1] == NO_ROW:
        _find_columns(source, matrix, y, span, places, lines)
    _, v_per_row, v_shift = matrix[1]
    v = clamped((v_per_row * y + v_shift) / matrix[2][2], source.height - 1)
    top, bottom, row_bytes = np.int64(v), np.int64(ceiling(v)), source.width * step
    ahead = (ROWS_AHEAD if v_per_row > 0 else -ROWS_AHEAD) * row_bytes
    upper, lower, share = odd if top & 1 else even, odd if bottom & 1 else even, full(v - top)
    if numbers[top & 1] != top:
        numbers[top & 1] = top
        for block in blocks_of(span):
            _resample(source.address + top * row_bytes, ahead, step, lines, block, upper)
    lacks_bottom, is_recoloured = numbers[bottom & 1] != bottom, needs_hsv(step, gains)
    numbers[bottom & 1] = bottom
    for block in blocks_of(span):
        if lacks_bottom:
            _resample(source.address + bottom * row_bytes, ahead, step, lines, block, lower)
        if is_recoloured:
            above, below = pixels_at(upper, block), pixels_at(lower, block)
            blue, green = (
                between_rows(above[0], below[0], share),
                between_rows(above[1], below[1], share),
            )
            red = between_rows(above[2], below[2], share)
            store_pixels(row, block, gained_hsv_of((blue, green, red), gains))
        else:
            for channel in range(step):
                i = block * step + channel
                row[i] = between_rows(upper[i], lower[i], share)


@jit.inlined
def _find_columns(
    source: SourceImage, matrix: Matrix, y: int, span: Span, places: Places, lines: Lines
) -> None:
    step, first_row = len(source.channels), SourceImage(0, source.width, 1, source.channels)
    locate(first_row, step, matrix, y, span, places)
    for block in blocks_of(span):
        offsets = places.offsets[block]
        window = window_starts(offsets)
        lines.windows[block], lines.across[block] = window, places.across[block]
        left = offsets - window + (ZERO_BYTE << 8)
        lines.neighbours[block] = left | (left + step) << 16


@jit.inlined
def _resample(address: Any, ahead: int, step: int, lines: Lines, block: int, line: Row) -> None:
    """Interpolate one block between the columns of the source row at `address`."""
    starts, weights = after(lines.windows, block), lines.across[block]
    prefetch_window(address + ahead, starts)
    windows, neighbours = load_windows(address, starts), lines.neighbours[block]
    for channel in range(step):
        pairs = look_up_pairs(windows, neighbours + channel * _BOTH_HALVES)
        line[block * step + channel] = between_columns(pairs, weights)
