"""The CPU renderer's bilinear sampling, for any matrix: one span of a row, from one image."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import (
    LANES,
    Floats,
    Ints,
    clamped,
    dot_of_halves,
    full,
    gather,
    lane_numbers,
    load,
    prefetch,
    store,
    to_floats,
    to_ints,
)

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
    """Where the pixels of a span lie in their source."""

    pixels: np.ndarray  # (pitch,) int32, the number of the top left neighbour
    across: np.ndarray  # (pitch,) int32, the weights of the left and right neighbours
    down: np.ndarray  # (pitch,) float32, the share of the lower neighbours


@jit.inlined
def sample_warped(
    source: SourceImage,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
    row: np.ndarray,
) -> None:
    """Interpolate one span of output row `y` into `row`, and overwrite up to a vector after it."""
    (start, stop), (pixels, across, down) = span, places
    step, pitch = len(source.channels), len(pixels)
    _locate_bytes(source, step, matrix, y, span, places)
    above = source.address
    below = above + (source.width * step if source.height > 1 else 0)
    ahead = (int(ROWS_AHEAD * matrix[0, 1]) + int(ROWS_AHEAD * matrix[1, 1]) * source.width) * step
    for i in range(0, stop - start, LANES):
        upper, lower = _fetched(above, pixels, i, ahead), _fetched(below, pixels, i, ahead)
        weights, share = load(across, i), load(down, i)
        for channel in range(step):
            top = between_columns(_pairs(upper, channel, step), weights)
            bottom = between_columns(_pairs(lower, channel, step), weights)
            store(row, channel * pitch + start + i, between_rows(top, bottom, share))


@jit.inlined
def sample_bands(
    source: SourceImage,
    bands: Bands,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
    row: np.ndarray,
) -> None:
    """Do as `sample_warped` does, for any number of bands, of 8 or 16 bits."""
    (start, stop), (pixels, across, down) = span, places
    step, pitch, mask = bands.number * bands.size, len(pixels), 256**bands.size - 1
    row_step = source.width * step if source.height > 1 else 0
    _locate_bytes(source, step, matrix, y, span, places)
    for i in range(0, stop - start, LANES):
        right, lower = to_floats(load(across, i) >> 16) * (1 / _WHOLE), load(down, i)
        for first in range(0, step, _GATHERED):
            at = source.address + first
            above = gather(at, pixels, i), gather(at + step, pixels, i)
            below = gather(at + row_step, pixels, i), gather(at + row_step + step, pixels, i)
            for place in range(0, min(step - first, _GATHERED), bands.size):
                top = _between(_value(above[0], place, mask), _value(above[1], place, mask), right)
                low = _between(_value(below[0], place, mask), _value(below[1], place, mask), right)
                levels = _between(top, low, lower) * bands.scale
                store(row, (first + place) // bands.size * pitch + start + i, levels)


@jit.inlined
def _locate_bytes(
    source: SourceImage,
    step: int,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
) -> None:
    """Fill `places`, with its pixels counted in bytes, of which each has `step`."""
    locate(source, source.height, matrix, y, span, places)
    for i in range(0, span[1] - span[0], LANES):
        store(places.pixels, i, load(places.pixels, i) * step)


@jit.inlined
def locate(
    source: SourceImage,
    row_count: int,
    matrix: np.ndarray,
    y: int,
    span: tuple[int, int],
    places: Places,
) -> None:
    """Fill `places` as if the source had `row_count` rows."""
    (start, stop), (pixels, across, down) = span, places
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
        right = to_ints((u - to_floats(left)) * _WHOLE + 0.5)
        store(pixels, i, top * source.width + left)
        store(across, i, (right << 16) - right + _WHOLE)
        store(down, i, v - to_floats(top))


@jit.inlined
def between_columns(pairs: Ints, weights: Ints) -> Floats:
    """Interpolate within each pair of levels. The result has a scale that `between_rows` undoes."""
    return to_floats(dot_of_halves(pairs, weights))


@jit.inlined
def between_rows(top: Floats, bottom: Floats, share: Floats) -> Floats:
    return top * ((full(1) - share) * (1 / _WHOLE)) + bottom * (share * (1 / _WHOLE))


@jit.inlined
def _fetched(address: int, offsets: np.ndarray, i: int, ahead: int) -> tuple[Ints, Ints]:
    """Load each pixel with the next one."""
    prefetch(address + ahead + offsets[np.uint64(i)])
    prefetch(address + ahead + offsets[np.uint64(i + LANES // 2)])
    return gather(address, offsets, i)


@jit.inlined
def _pairs(words: tuple[Ints, Ints], channel: int, step: int) -> Ints:
    return _byte(words, channel) | _byte(words, channel + step) << 16


@jit.inlined
def _byte(words: tuple[Ints, Ints], number: int) -> Ints:
    return (words[0] if number < 4 else words[1]) >> number % 4 * 8 & 255


@jit.inlined
def _value(words: tuple[Ints, Ints], place: int, mask: int) -> Floats:
    return to_floats((words[0] if place < 4 else words[1]) >> place % 4 * 8 & mask)


@jit.inlined
def _between(near: Floats, far: Floats, share: Floats) -> Floats:
    return near + (far - near) * share
