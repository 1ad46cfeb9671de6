"""The CPU renderer's pasting: a row takes the pixels of another wherever a stencil has a bit.

One row of a stencil is a pointer to a uint16 for each block.
"""

from __future__ import annotations

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, after, pointer_to
from yolo_data.devices.simd.vectors import LANES, lanes_with_bit, minimum, where
from yolo_data.render.cpu_rows import Row, Span, blocks_of


@jit.inlined
def stencil_of(stencils: np.ndarray, sample: int, paste: int, y: int) -> Pointer:
    """Return a stencil from row `y` on, out of those of a Scene."""
    _, paste_count, height, pitch = stencils.shape
    row = (sample * paste_count + paste) * height + y
    return after(pointer_to(stencils, types.uint16), row * pitch // 2)


@jit.inlined
def find_pasted_spans(stencil: Pointer, width: int, height: int, spans: Pointer) -> None:
    """Fill `spans` with the range of blocks in each row that have any bit."""
    block_count = (width + LANES - 1) // LANES
    for y in range(height):
        bits, first, stop = after(stencil, y * block_count), np.int64(0), block_count
        while first < stop and not bits[first]:
            first += 1
        while first < stop and not bits[stop - 1]:
            stop -= 1
        spans[y] = first * LANES, minimum(stop * LANES, width)


@jit.inlined
def paste_span(bits: Pointer, span: Span, channels: int, pasted: Row, row: Row) -> None:
    for block in blocks_of(span):
        is_pasted = lanes_with_bit(bits[block])
        for i in range(block * channels, (block + 1) * channels):
            row[i] = where(is_pasted, pasted[i], row[i])
