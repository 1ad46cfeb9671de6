"""Shrinking an image by averaging the area under each new pixel.

This is OpenCV's INTER_AREA, without that library's thread pool, and for an extent that need not
be a whole number of pixels. Each new row is the weighted sum of a few source rows, and then each
of its pixels is the weighted sum of a few of those sums. A quad of lanes holds up to four channels
of one pixel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    QUAD,
    Pointer,
    address_of,
    after,
    aligned_parts,
    copy_bytes,
    fill_bytes,
    load_quads,
    pointer_to,
    spread_to_quads,
    store_quads,
)
from yolo_data.devices.simd.vectors import LANES, full, maximum, minimum

_FLOAT_BYTES = 4
_QUADS = LANES // QUAD  # In a vector.


class _Axis(NamedTuple):
    step: float  # Source pixels for each new one.
    source_length: int
    tap_count: int  # The most source pixels that a new one covers.


class _Scratch(NamedTuple):
    """The addresses of working memory. A last quad may run past the end of a row."""

    sums: int  # A float for each value of a source row.
    means: int  # A float for each value of a new row.
    # The others have an entry for each quad of a new row.
    sources: int  # The byte of `sums` at which its first tap lies.
    targets: int  # The byte of `means` at which it goes.
    weights: int  # Those of all quads for the first tap, then for the second, and so on.


def shrink(source: np.ndarray, extent_x: float, extent_y: float, out: np.ndarray) -> None:
    """Average `[0, extent)` of `source` into `out`. Both are contiguous (H, W, C), of one dtype."""
    height, width, channels = out.shape
    if (extent_x, extent_y) == (2 * width, 2 * height) and out.itemsize == 1 and channels <= QUAD:
        _halve(source, np.empty((2, 2 * width * channels + QUAD), np.uint8), out)
        return
    across, down = _axis(extent_x, source.shape[1], width), _axis(extent_y, len(source), height)
    quad_count = math.ceil(width * math.ceil(channels / QUAD) / _QUADS) * _QUADS
    lengths = (source.shape[1] * channels + QUAD, width * channels + QUAD, quad_count, quad_count)
    _memory, addresses = aligned_parts(
        *(_FLOAT_BYTES * length for length in (*lengths, quad_count * across.tap_count))
    )
    _shrink(source, across, down, _Scratch(*addresses), quad_count, 256**out.itemsize - 1, out)


def _axis(extent: float, source_length: int, length: int) -> _Axis:
    step = extent / length
    most_covered = int(step) if step.is_integer() else math.ceil(step) + 1
    return _Axis(step, source_length, min(most_covered, source_length))


@jit.compiled
def _shrink(
    source: np.ndarray,
    across: _Axis,
    down: _Axis,
    scratch: _Scratch,
    quad_count: int,
    top: int,
    out: np.ndarray,
) -> None:
    height, width, channels = out.shape
    source_length, length = across.source_length * channels, width * channels
    _lay_out_quads(across, width, channels, quad_count, scratch)
    sums, means = pointer_to(scratch.sums, types.float32), pointer_to(scratch.means, types.float32)
    for y in range(height):
        fill_bytes(scratch.sums, 0, (source_length + QUAD) * _FLOAT_BYTES)
        first = _first_covered(down, y)
        for number in range(first, first + down.tap_count):
            row = after(pointer_to(source, source.dtype), number * source_length)
            share = _share(down, y, number)
            if share > 0:
                _add_row(row, share, source_length, sums)
        _sum_across(across.tap_count, channels, quad_count, scratch)
        _round_row(means, np.float32(top), length, after(pointer_to(out, out.dtype), y * length))


@jit.compiled
def _halve(source: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
    """Give the bytes that `_shrink` would, in integers. It is the usual step from 720p to 640."""
    height, width, channels = out.shape
    source_length, length = source.shape[1] * channels, width * channels
    means = pointer_to(scratch, types.uint8)
    packed = address_of(means) + scratch.shape[1]
    for y in range(height):
        upper = after(pointer_to(source, types.uint8), 2 * y * source_length)
        lower = after(upper, source_length)
        # To average at every column, and then take every second one, lets LLVM use vectors.
        for i in range(2 * length - channels):
            means[i] = (upper[i] + upper[i + channels] + lower[i] + lower[i + channels] + 2) >> 2
        for x in range(width):
            copy_bytes(packed + x * channels, address_of(means) + 2 * x * channels, QUAD)
        copy_bytes(np.int64(out.ctypes.data) + y * length, packed, length)


@jit.inner_loop
def _add_row(row: Pointer, share: np.float32, length: int, sums: Pointer) -> None:
    for i in range(length):
        sums[i] += share * np.float32(row[i])


@jit.inner_loop
def _sum_across(tap_count: int, channels: int, quad_count: int, scratch: _Scratch) -> None:
    sources = pointer_to(scratch.sources, types.int32)
    targets = pointer_to(scratch.targets, types.int32)
    weights = pointer_to(scratch.weights, types.float32)
    for quad in range(0, quad_count, _QUADS):
        total = full(0.5)  # For rounding.
        for tap in range(tap_count):
            sums = load_quads(scratch.sums + tap * channels * _FLOAT_BYTES, after(sources, quad))
            total = total + sums * spread_to_quads(after(weights, tap * quad_count + quad))
        store_quads(scratch.means, after(targets, quad), total)


@jit.inner_loop
def _round_row(means: Pointer, top: np.float32, length: int, row: Pointer) -> None:
    for i in range(length):
        row[i] = np.int32(minimum(means[i], top))


@jit.inlined
def _lay_out_quads(
    across: _Axis, width: int, channels: int, quad_count: int, scratch: _Scratch
) -> None:
    """Fill the sources, targets and weights of a row's quads.

    Spare lanes of a quad are overwritten by the next. Spare quads repeat the last one.
    """
    sources = pointer_to(scratch.sources, types.int32)
    targets = pointer_to(scratch.targets, types.int32)
    weights, per_pixel = pointer_to(scratch.weights, types.float32), (channels + QUAD - 1) // QUAD
    for quad in range(quad_count):
        x, part = divmod(minimum(quad, width * per_pixel - 1), per_pixel)
        first = _first_covered(across, x)
        sources[quad] = (first * channels + part * QUAD) * _FLOAT_BYTES
        targets[quad] = (x * channels + part * QUAD) * _FLOAT_BYTES
        for tap in range(across.tap_count):
            weights[tap * quad_count + quad] = _share(across, x, first + tap)


@jit.inlined
def _first_covered(axis: _Axis, new: int) -> int:
    return minimum(np.int64(new * axis.step), axis.source_length - axis.tap_count)


@jit.inlined
def _share(axis: _Axis, new: int, old: int) -> np.float32:
    """Return how much of a new pixel a source pixel makes up."""
    overlap = minimum(old + 1, (new + 1) * axis.step) - maximum(old, new * axis.step)
    return np.float32(maximum(overlap, 0) / axis.step)
