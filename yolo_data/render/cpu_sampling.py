"""The CPU renderer's bilinear sampling: one span of an output row, from one image."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data import jit
from yolo_data.simd import (
    LANES,
    Floats,
    Ints,
    Mask,
    clamped,
    full,
    gather,
    lane_numbers,
    load,
    prefetch,
    store,
    to_floats,
    to_ints,
    where,
)

_ROWS_AHEAD = 4  # Far enough to hide the memory's latency.


class Source(NamedTuple):
    address: int
    width: int
    height: int
    channels: int


@jit.inlined
def sample_warped(
    source: Source,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    located: tuple[np.ndarray, np.ndarray],
    row: np.ndarray,
) -> None:
    """Interpolate one span of output row `y` into `row`."""
    _locate(source, source.height, matrix, y, span, located)
    (start, stop), (offsets, weights) = span, located
    row_bytes, pitch = source.width * source.channels, len(offsets)
    above = source.address
    below = above + (row_bytes if source.height > 1 else 0)
    ahead = int(_ROWS_AHEAD * matrix[0, 1]) * source.channels
    ahead += int(_ROWS_AHEAD * matrix[1, 1]) * row_bytes
    for i in range(0, stop - start, LANES):
        upper, lower = _fetched(above, offsets, i, ahead), _fetched(below, offsets, i, ahead)
        across, down = load(weights, 2 * i), load(weights, 2 * i + LANES)
        inside = lane_numbers() < stop - start - i
        for channel in range(source.channels):
            top = _between_neighbours(upper, channel, source.channels, across)
            bottom = _between_neighbours(lower, channel, source.channels, across)
            _put(row, channel * pitch + start + i, inside, _mixed(top, bottom, down))


@jit.inlined
def sample_upright(
    source: Source,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    located: tuple[np.ndarray, np.ndarray],
    lines: np.ndarray,
    line_rows: np.ndarray,
    row: np.ndarray,
) -> None:
    """Do the same for a matrix that only scales and shifts, with half the loads.

    Every output row then reads the same columns. `lines` keeps an even and an odd row of the
    source, already resampled across, and `line_rows` says which.
    """
    if line_rows[0] < 0 and line_rows[1] < 0:
        _locate(source, 1, matrix, y, span, located)
    (start, stop), (offsets, weights) = span, located
    row_bytes, pitch = source.width * source.channels, len(offsets)
    v = min(max((matrix[1, 1] * y + matrix[1, 2]) / matrix[2, 2], 0), source.height - 1)
    top, bottom = int(v), int(np.ceil(v))
    ahead = _ROWS_AHEAD * (row_bytes if matrix[1, 1] > 0 else -row_bytes)
    for source_row in range(top, bottom + 1):
        if line_rows[source_row % 2] == source_row:
            continue
        line_rows[source_row % 2], line = source_row, lines[source_row % 2]
        for i in range(0, stop - start, LANES):
            words = _fetched(source.address + source_row * row_bytes, offsets, i, ahead)
            across = load(weights, 2 * i)
            for channel in range(source.channels):
                level = _between_neighbours(words, channel, source.channels, across)
                store(line, channel * pitch + i, level)
    upper, lower, down = lines[top % 2], lines[bottom % 2], full(v - top)
    for i in range(0, stop - start, LANES):
        inside = lane_numbers() < stop - start - i
        for channel in range(source.channels):
            x = channel * pitch + i
            _put(row, start + x, inside, _mixed(load(upper, x), load(lower, x), down))


@jit.inlined
def _locate(
    source: Source,
    row_count: int,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    located: tuple[np.ndarray, np.ndarray],
) -> None:
    """Find the byte of each pixel's top left neighbour in `row_count` rows, and two weights."""
    (start, stop), (offsets, weights) = span, located
    du, dv, dw = matrix[0, 0], matrix[1, 0], matrix[2, 0]
    u0 = du * start + matrix[0, 1] * y + matrix[0, 2]
    v0 = dv * start + matrix[1, 1] * y + matrix[1, 2]
    w0 = dw * start + matrix[2, 1] * y + matrix[2, 2]
    for i in range(0, stop - start, LANES):
        x = lane_numbers() + i
        nearness = full(1) / (x * dw + w0)
        u = clamped((x * du + u0) * nearness, source.width - 1)
        v = clamped((x * dv + v0) * nearness, row_count - 1)
        left, top = to_ints(u), to_ints(min(v, max(row_count - 2, 0)))  # The row below must exist.
        store(offsets, i, (top * source.width + left) * source.channels)
        store(weights, 2 * i, u - to_floats(left))
        store(weights, 2 * i + LANES, v - to_floats(top))


@jit.inlined
def _fetched(address: int, offsets: np.ndarray, i: int, ahead: int) -> tuple[Ints, Ints]:
    """Load each pixel with the next one. Images are too many to stay cached, so ask ahead too."""
    prefetch(address + ahead + offsets[i])
    prefetch(address + ahead + offsets[i + LANES // 2])
    return gather(address, offsets, i)


@jit.inlined
def _between_neighbours(
    words: tuple[Ints, Ints], channel: int, channels: int, across: Floats
) -> Floats:
    return _mixed(_byte(words, channel), _byte(words, channel + channels), across)


@jit.inlined
def _put(row: np.ndarray, x: int, inside: Mask, values: Floats) -> None:
    store(row, x, where(inside, values, load(row, x)))


@jit.inlined
def _byte(words: tuple[Ints, Ints], number: int) -> Floats:
    return to_floats((words[0] if number < 4 else words[1]) >> number % 4 * 8 & 255)


@jit.inlined
def _mixed(a: Floats, b: Floats, share_of_b: Floats) -> Floats:
    return a + (b - a) * share_of_b
