"""The CPU renderer's faster sampling, for a matrix that only scales, flips and shifts.

Every output row then reads the same columns, so they are found once. And eight neighbouring pixels
need at most 16 neighbouring columns, so one load and one byte shuffle fetch a channel for them all.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import (
    LANES,
    full,
    load,
    load_pixels,
    look_up_pairs,
    prefetch,
    store,
    store_bytes,
)
from yolo_data.render.cpu_sampling import (
    ROWS_AHEAD,
    Places,
    SourceImage,
    between_columns,
    between_rows,
    locate,
)

_GROUP = LANES // 2  # Output pixels that share a load.
LONGEST_STEP = 2  # In source columns for each output pixel. A longer one outruns that load.


class Lines(NamedTuple):
    """What a tile keeps from one output row to the next."""

    resampled: np.ndarray  # (2, C * pitch) float32: an even and an odd source row, resampled across
    rows: np.ndarray  # (2,) int64, which rows those are, or -1
    columns: np.ndarray  # (2,) int64, the range of source columns that the span needs
    group_starts: np.ndarray  # (pitch / 8,) uint32, each group's first column within that range
    neighbours: np.ndarray  # (2 * pitch,) uint8, each pixel's two columns within its group


@jit.inlined
def is_upright(matrix: np.ndarray) -> bool:
    is_straight = matrix[0, 1] == matrix[1, 0] == matrix[2, 0] == matrix[2, 1] == 0
    return bool(is_straight and abs(matrix[0, 0]) <= LONGEST_STEP * matrix[2, 2])


@jit.inlined
def is_whole_shift(matrix: np.ndarray) -> bool:
    """Say whether each output pixel is exactly one pixel of the source, as in a plain letterbox."""
    is_shift = is_upright(matrix) and matrix[0, 0] == matrix[1, 1] == matrix[2, 2] == 1
    return bool(is_shift and matrix[0, 2] % 1 == matrix[1, 2] % 1 == 0)


@jit.inlined
def copy_span(
    source: SourceImage, matrix: np.ndarray, y: int, span: tuple[int, int], out: np.ndarray
) -> None:
    """Copy a span of a whole shift straight into the RGB or grey planes of (C, H, W) `out`."""
    (start, stop), step = span, len(source.channels)
    first = source.address + ((y + int(matrix[1, 2])) * source.width + int(matrix[0, 2])) * step
    for x in range(start, stop, LANES):
        prefetch(first + (x + ROWS_AHEAD * source.width) * step)
        levels = load_pixels(first + x * step, source.channels)
        for channel in range(step):
            store_bytes(out[step - 1 - channel, y], x, levels[channel], stop - x)


@jit.inlined
def sample_upright(
    source: SourceImage,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
    lines: Lines,
    planes: np.ndarray,
    row: np.ndarray,
) -> None:
    """Do as `sample_warped` does. `planes` is (C, n) uint8 scratch for one row of the source."""
    (start, stop), pitch = span, len(places.pixels)
    if lines.rows[0] < 0 and lines.rows[1] < 0:
        locate(source, 1, matrix, y, span, places)
        _group(places.pixels, stop - start, lines)
    v = min(max((matrix[1, 1] * y + matrix[1, 2]) / matrix[2, 2], 0), source.height - 1)
    top, bottom = int(v), int(np.ceil(v))
    for number in range(top, bottom + 1):
        if lines.rows[number % 2] != number:
            lines.rows[number % 2] = number
            _split(source, number, ROWS_AHEAD if matrix[1, 1] > 0 else -ROWS_AHEAD, lines, planes)
            line = lines.resampled[number % 2]
            _resample(source, planes, lines, places.across, stop - start, line)
    upper, lower, share = lines.resampled[top % 2], lines.resampled[bottom % 2], full(v - top)
    for i in range(0, stop - start, LANES):
        for channel in range(len(source.channels)):
            x = channel * pitch + i
            store(row, start + x, between_rows(load(upper, x), load(lower, x), share))


@jit.inlined
def _group(columns: np.ndarray, length: int, lines: Lines) -> None:
    """Express the columns of `length` pixels, which rise or fall steadily, as groups."""
    padded = -(-length // LANES) * LANES
    first = min(columns[0], columns[padded - 1])
    lines.columns[0], lines.columns[1] = first, max(columns[0], columns[padded - 1]) + 2
    for i in range(padded):
        group = i // _GROUP
        lowest = min(columns[group * _GROUP], columns[(group + 1) * _GROUP - 1])
        lines.group_starts[group] = lowest - first
        for side in range(2):  # Only a rounding error can reach the limit, and then with no weight.
            lines.neighbours[2 * i + side] = min(columns[i] + side - lowest, LANES - 1)


@jit.inlined
def _split(
    source: SourceImage, number: int, rows_ahead: int, lines: Lines, planes: np.ndarray
) -> None:
    """Give each channel of the needed part of a source row a plane of its own."""
    step = len(source.channels)
    first = source.address + (number * source.width + lines.columns[0]) * step
    for x in range(0, lines.columns[1] - lines.columns[0], LANES):
        prefetch(first + (x + rows_ahead * source.width) * step)
        levels = load_pixels(first + x * step, source.channels)
        for channel in range(step):
            store(planes[channel], x, levels[channel])


@jit.inlined
def _resample(
    source: SourceImage,
    planes: np.ndarray,
    lines: Lines,
    across: np.ndarray,
    length: int,
    line: np.ndarray,
) -> None:
    for i in range(0, length, LANES):
        group = np.uint64(i) // np.uint64(_GROUP)
        low, high = lines.group_starts[group], lines.group_starts[group + np.uint64(1)]
        in_low, in_high = load(lines.neighbours, 2 * i), load(lines.neighbours, 2 * i + LANES)
        weights = load(across, i)
        for channel in range(len(source.channels)):
            plane = planes[channel]
            pairs = look_up_pairs(load(plane, low), in_low, load(plane, high), in_high)
            store(line, channel * len(across) + i, between_columns(pairs, weights))
