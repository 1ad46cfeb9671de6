"""The CPU renderer's bilinear sampling, for any matrix: one span of a row, from one image."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, after, gather, prefetch_lanes
from yolo_data.devices.simd.vectors import (
    LANES,
    Floats,
    Ints,
    clamped,
    dot_of_halves,
    full,
    lane_numbers,
    maximum,
    minimum,
    to_floats,
    to_ints,
)
from yolo_data.render.cpu_rows import Row, Span, blocks_of
from yolo_data.render.cpu_spans import Matrix

ROWS_AHEAD = 4  # Images are too many to stay cached. Asking this far ahead hides the latency.
_GATHERED = 8  # Bytes.
_WHOLE = 2**14  # The sum of the weights of a pixel and its right neighbour, which are 16-bit.


class SourceImage(NamedTuple):
    address: int
    width: int
    height: int
    channels: tuple[int, ...]  # Their numbers. A tuple's length is known when compiling.


class Bands(NamedTuple):
    number: int
    size: int  # Of one value, in bytes.
    scale: float  # From a value to a level.


class Places(NamedTuple):
    """Where the pixels of a span lie in their source. Each field has a vector for each block."""

    offsets: Pointer  # Ints: the bytes from the image's start to the top left neighbour
    across: Pointer  # Ints: the weights of the left and right neighbours
    down: Pointer  # Floats: the share of the lower neighbours


@jit.inner_loop
def sample_warped(
    source: SourceImage, matrix: Matrix, y: int, span: Span, places: Places, row: Row
) -> None:
    """Interpolate one span of output row `y` into `row`. It overwrites whole blocks."""
    step = len(source.channels)
    locate(source, step, matrix, y, span, places)
    above = source.address
    below = above + (source.width * step if source.height > 1 else 0)
    columns_ahead, rows_ahead = ROWS_AHEAD * matrix[0][1], ROWS_AHEAD * matrix[1][1]
    ahead = (np.int64(columns_ahead) + np.int64(rows_ahead) * source.width) * step
    for block in blocks_of(span):
        offsets, weights, share = (
            after(places.offsets, block),
            places.across[block],
            places.down[block],
        )
        prefetch_lanes(above + ahead, offsets)
        prefetch_lanes(below + ahead, offsets)
        upper, lower = gather(above, offsets), gather(below, offsets)
        for channel in range(step):
            top = between_columns(_pairs(upper, channel, step), weights)
            bottom = between_columns(_pairs(lower, channel, step), weights)
            row[block * step + channel] = between_rows(top, bottom, share)


@jit.inner_loop
def sample_bands(
    source: SourceImage, bands: Bands, matrix: Matrix, y: int, span: Span, places: Places, row: Row
) -> None:
    """Do as `sample_warped` does, for any number of bands, of 8 or 16 bits."""
    step, mask = bands.number * bands.size, (1 << 8 * bands.size) - 1
    row_step = source.width * step if source.height > 1 else 0
    locate(source, step, matrix, y, span, places)
    for block in blocks_of(span):
        offsets, lower = after(places.offsets, block), places.down[block]
        right, item = to_floats(places.across[block] >> 16) * (1 / _WHOLE), block * bands.number
        for first in range(0, step, _GATHERED):
            at = source.address + first
            above = gather(at, offsets), gather(at + step, offsets)
            below = gather(at + row_step, offsets), gather(at + row_step + step, offsets)
            for place in range(0, minimum(step - first, _GATHERED), bands.size):
                top = _between(_value(above[0], place, mask), _value(above[1], place, mask), right)
                low = _between(_value(below[0], place, mask), _value(below[1], place, mask), right)
                row[item] = _between(top, low, lower) * bands.scale
                item += 1


@jit.inner_loop
def locate(
    source: SourceImage, step: int, matrix: Matrix, y: int, span: Span, places: Places
) -> None:
    """Fill the blocks of `places` that a span touches, for pixels of `step` bytes."""
    (du, u_per_row, u_shift), (dv, v_per_row, v_shift), (dw, w_per_row, w_shift) = matrix
    start = span[0]  # Counting from here keeps the float32 values small, and so precise.
    u0 = du * start + u_per_row * y + u_shift
    v0 = dv * start + v_per_row * y + v_shift
    w0 = dw * start + w_per_row * y + w_shift
    lowest_top = maximum(source.height - 2, 0)  # The row below must exist.
    for block in blocks_of(span):
        x = lane_numbers() + (block * LANES - start)
        nearness = full(1) / (x * dw + w0)
        u = clamped((x * du + u0) * nearness, source.width - 1)
        v = clamped((x * dv + v0) * nearness, source.height - 1)
        left, top = to_ints(u), to_ints(minimum(v, lowest_top))
        right = to_ints((u - to_floats(left)) * _WHOLE + 0.5)
        places.offsets[block] = (top * source.width + left) * step
        places.across[block] = (right << 16) - right + _WHOLE
        places.down[block] = v - to_floats(top)


@jit.inlined
def between_columns(pairs: Ints, weights: Ints) -> Floats:
    """Interpolate within each pair of levels. The result has a scale that `between_rows` undoes."""
    return to_floats(dot_of_halves(pairs, weights))


@jit.inlined
def between_rows(top: Floats, bottom: Floats, share: Floats) -> Floats:
    return top * ((full(1) - share) * (1 / _WHOLE)) + bottom * (share * (1 / _WHOLE))


@jit.inlined
def _pairs(words: tuple[Ints, Ints], channel: int, step: int) -> Ints:
    return _bits(words, channel, 255) | _bits(words, channel + step, 255) << 16


@jit.inlined
def _value(words: tuple[Ints, Ints], place: int, mask: int) -> Floats:
    return to_floats(_bits(words, place, mask))


@jit.inlined
def _bits(words: tuple[Ints, Ints], place: int, mask: int) -> Ints:
    """Return the value that begins at one of eight gathered bytes."""
    return (words[0] if place < 4 else words[1]) >> (place & 3) * 8 & mask


@jit.inlined
def _between(near: Floats, far: Floats, share: Floats) -> Floats:
    return near + (far - near) * share
