"""Bilinear sampling: one span of an output row, from one image.

A matrix is "upright" if it only scales, flips and shifts. That allows a faster path: every output
row reads the same columns, so they are found once. And neighbouring pixels need only a short window
of a source row, from which a byte shuffle picks their levels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    ZERO_BYTE,
    after,
    gather,
    load_pixels,
    load_windows,
    look_up_pairs,
    prefetch,
    prefetch_lanes,
    prefetch_window,
    store,
    window_starts,
)
from yolo_data.devices.simd.vectors import (
    LANES,
    Floats,
    Ints,
    ceiling,
    clamped,
    dot_of_halves,
    full,
    lane_numbers,
    maximum,
    minimum,
    to_floats,
    to_ints,
)
from yolo_data.render.cpu_kernel.buffers import (
    Lookups,
    Matrix,
    Planes,
    Row,
    Span,
    UprightCache,
    chunks_of,
    pixels_at,
    store_pixels,
)
from yolo_data.render.cpu_kernel.colour import Gains, gained_hsv_of, needs_hsv

_ROWS_AHEAD = 4  # Images are too many to stay cached. Asking this far ahead hides the latency.
_GATHERED = 8  # The bytes that `gather` loads for each lane.
_WHOLE = 2**14  # The sum of the weights of a pixel and its right neighbour, which are 16-bit.
_LONGEST_STEP = 2  # In source columns for each output pixel. A longer one could outrun a window.
_BOTH_HALVES = 0x10001  # A number times this stands in both 16-bit halves of a lane.
NO_ROW = -1


class SourceImage(NamedTuple):
    address: int
    width: int
    height: int
    channels: tuple[int, ...]  # Their numbers. A tuple's length is known when compiling.


class Bands(NamedTuple):
    """How the values of one decoded pixel are held."""

    number: int
    size: int  # Of one value, in bytes.
    scale: float  # From a value to a level.


@jit.inner_loop
def sample_warped(
    source: SourceImage, matrix: Matrix, y: int, span: Span, lookups: Lookups, row: Row
) -> None:
    """Interpolate one span of output row `y` into `row`. It overwrites whole chunks."""
    step = len(source.channels)
    _locate(source, step, matrix, y, span, lookups)
    above = source.address
    below = above + (source.width * step if source.height > 1 else 0)
    columns_ahead, rows_ahead = _ROWS_AHEAD * matrix[0][1], _ROWS_AHEAD * matrix[1][1]
    ahead = (np.int64(columns_ahead) + np.int64(rows_ahead) * source.width) * step
    for chunk in chunks_of(span):
        offsets = after(lookups.offsets, chunk)
        weights, share = lookups.across[chunk], lookups.down[chunk]
        prefetch_lanes(above + ahead, offsets)
        prefetch_lanes(below + ahead, offsets)
        upper, lower = gather(above, offsets), gather(below, offsets)
        for channel in range(step):
            top = _between_columns(_pairs(upper, channel, step), weights)
            bottom = _between_columns(_pairs(lower, channel, step), weights)
            row[chunk * step + channel] = _between_rows(top, bottom, share)


@jit.inner_loop
def sample_bands(
    source: SourceImage,
    bands: Bands,
    matrix: Matrix,
    y: int,
    span: Span,
    lookups: Lookups,
    row: Row,
) -> None:
    """Interpolate one span of an image with any number of bands, of 8 or 16 bits, into `row`."""
    step, mask = bands.number * bands.size, (1 << 8 * bands.size) - 1
    row_step = source.width * step if source.height > 1 else 0
    _locate(source, step, matrix, y, span, lookups)
    for chunk in chunks_of(span):
        offsets, lower = after(lookups.offsets, chunk), lookups.down[chunk]
        right, item = to_floats(lookups.across[chunk] >> 16) * (1 / _WHOLE), chunk * bands.number
        for first in range(0, step, _GATHERED):
            at = source.address + first
            above = gather(at, offsets), gather(at + step, offsets)
            below = gather(at + row_step, offsets), gather(at + row_step + step, offsets)
            for byte in range(0, minimum(step - first, _GATHERED), bands.size):
                top = _between(_value(above[0], byte, mask), _value(above[1], byte, mask), right)
                low = _between(_value(below[0], byte, mask), _value(below[1], byte, mask), right)
                row[item] = _between(top, low, lower) * bands.scale
                item += 1


@jit.inner_loop
def _locate(
    source: SourceImage, step: int, matrix: Matrix, y: int, span: Span, lookups: Lookups
) -> None:
    """Fill the chunks of `lookups` that a span touches, for pixels of `step` bytes."""
    (du, u_per_row, u_shift), (dv, v_per_row, v_shift), (dw, w_per_row, w_shift) = matrix
    start = span[0]  # Counting from here keeps the float32 values small, and so precise.
    u0 = du * start + u_per_row * y + u_shift
    v0 = dv * start + v_per_row * y + v_shift
    w0 = dw * start + w_per_row * y + w_shift
    lowest_top = maximum(source.height - 2, 0)  # The row below must exist.
    for chunk in chunks_of(span):
        x = lane_numbers() + (chunk * LANES - start)
        inverse_depth = full(1) / (x * dw + w0)
        u = clamped((x * du + u0) * inverse_depth, source.width - 1)
        v = clamped((x * dv + v0) * inverse_depth, source.height - 1)
        left, top = to_ints(u), to_ints(minimum(v, lowest_top))
        right = to_ints((u - to_floats(left)) * _WHOLE + 0.5)
        lookups.offsets[chunk] = (top * source.width + left) * step
        lookups.across[chunk] = (right << 16) - right + _WHOLE
        lookups.down[chunk] = v - to_floats(top)


@jit.inlined
def _between_columns(pairs: Ints, weights: Ints) -> Floats:
    """Interpolate within each pair of levels, at a scale that `_between_rows` undoes."""
    return to_floats(dot_of_halves(pairs, weights))


@jit.inlined
def _between_rows(top: Floats, bottom: Floats, share: Floats) -> Floats:
    return top * ((full(1) - share) * (1 / _WHOLE)) + bottom * (share * (1 / _WHOLE))


@jit.inlined
def _pairs(words: tuple[Ints, Ints], channel: int, step: int) -> Ints:
    return _bits(words, channel, 255) | _bits(words, channel + step, 255) << 16


@jit.inlined
def _value(words: tuple[Ints, Ints], byte: int, mask: int) -> Floats:
    return to_floats(_bits(words, byte, mask))


@jit.inlined
def _bits(words: tuple[Ints, Ints], byte: int, mask: int) -> Ints:
    """Return the value that begins at one of eight gathered bytes."""
    return (words[0] if byte < 4 else words[1]) >> (byte & 3) * 8 & mask


@jit.inlined
def _between(near: Floats, far: Floats, share: Floats) -> Floats:
    return near + (far - near) * share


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
        prefetch(first + (x + _ROWS_AHEAD * source.width) * step)
        levels = load_pixels(first + x * step, source.channels)
        for channel in range(step):
            store(planes.address + (step - 1 - channel) * planes.pitch + x, levels[channel])


@jit.inner_loop
def sample_upright(
    source: SourceImage,
    matrix: Matrix,
    y: int,
    span: Span,
    lookups: Lookups,
    cache: UprightCache,
    gains: Gains,
    row: Row,
) -> None:
    """Interpolate one span of an upright image into `row`, as HSV if the gains need that.

    In one loop, the arithmetic of HSV goes on while the source's next bytes are being loaded. A
    cell's span must be the same in all rows that have one.
    """
    numbers, (even, odd), step = cache.numbers, cache.resampled, len(source.channels)
    if numbers[0] == NO_ROW and numbers[1] == NO_ROW:
        _find_columns(source, matrix, y, span, lookups, cache)
    _, v_per_row, v_shift = matrix[1]
    v = clamped((v_per_row * y + v_shift) / matrix[2][2], source.height - 1)
    top, bottom, row_bytes = np.int64(v), np.int64(ceiling(v)), source.width * step
    ahead = (_ROWS_AHEAD if v_per_row > 0 else -_ROWS_AHEAD) * row_bytes
    upper = odd if top & 1 else even
    lower = odd if bottom & 1 else even
    share = full(v - top)
    if numbers[top & 1] != top:
        numbers[top & 1] = top
        for chunk in chunks_of(span):
            _resample(source.address + top * row_bytes, ahead, step, cache, chunk, upper)
    lacks_bottom, is_recoloured = numbers[bottom & 1] != bottom, needs_hsv(step, gains)
    numbers[bottom & 1] = bottom
    for chunk in chunks_of(span):
        if lacks_bottom:
            _resample(source.address + bottom * row_bytes, ahead, step, cache, chunk, lower)
        if is_recoloured:
            above, below = pixels_at(upper, chunk), pixels_at(lower, chunk)
            blue = _between_rows(above[0], below[0], share)
            green = _between_rows(above[1], below[1], share)
            red = _between_rows(above[2], below[2], share)
            store_pixels(row, chunk, gained_hsv_of((blue, green, red), gains))
        else:
            for channel in range(step):
                i = chunk * step + channel
                row[i] = _between_rows(upper[i], lower[i], share)


@jit.inlined
def _find_columns(
    source: SourceImage, matrix: Matrix, y: int, span: Span, lookups: Lookups, cache: UprightCache
) -> None:
    step, first_row = len(source.channels), SourceImage(0, source.width, 1, source.channels)
    _locate(first_row, step, matrix, y, span, lookups)
    for chunk in chunks_of(span):
        offsets = lookups.offsets[chunk]
        window = window_starts(offsets)
        cache.windows[chunk], cache.across[chunk] = window, lookups.across[chunk]
        left = offsets - window + (ZERO_BYTE << 8)
        cache.neighbours[chunk] = left | (left + step) << 16


@jit.inlined
def _resample(
    address: Any, ahead: int, step: int, cache: UprightCache, chunk: int, line: Row
) -> None:
    """Interpolate one chunk between the columns of the source row at `address`."""
    starts, weights = after(cache.windows, chunk), cache.across[chunk]
    prefetch_window(address + ahead, starts)
    windows, neighbours = load_windows(address, starts), cache.neighbours[chunk]
    for channel in range(step):
        pairs = look_up_pairs(windows, neighbours + channel * _BOTH_HALVES)
        line[chunk * step + channel] = _between_columns(pairs, weights)
