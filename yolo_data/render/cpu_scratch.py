"""The CPU renderer's working memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import after, aligned_parts, fill_bytes, pointer_to
from yolo_data.devices.simd.vectors import FLOATS, INTS, LANES, VECTOR_BYTES
from yolo_data.render.cpu_rows import Row
from yolo_data.render.cpu_sampling import Places
from yolo_data.render.cpu_upright import Lines
from yolo_data.render.scene import PIVOT_GRID

# The rows of the scratch: the two layers, a block without any image, a span's two end blocks,
# and two for the extra steps.
FIRST, SECOND, BLANK, KEPT, SAMPLED, TAP, _ROW_COUNT = range(7)


class Scratch(NamedTuple):
    """The addresses of the kernel's working memory."""

    rows: int
    places: int
    planes: int
    matrices: int
    spans: int
    lines: int
    line_numbers: int
    block_count: int  # In a row.
    row_length: int  # In vectors.
    tile_length: int  # The vectors of one tile's Lines.
    pitch: int  # Of the planes, in bytes.


def new_scratch(tile_count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, Scratch]:
    """Return memory for samples of (C, H, W) `shape`. The Scratch is valid while that lives."""
    channels, height, width = shape
    block_count = -(-max(width, PIVOT_GRID, 2 * LANES) // LANES)  # KEPT holds two blocks.
    row_length, pitch = block_count * channels, (block_count + 1) * VECTOR_BYTES
    tile_length = 3 * block_count + 2 * row_length
    memory, addresses = aligned_parts(
        _ROW_COUNT * row_length * VECTOR_BYTES,
        3 * block_count * VECTOR_BYTES,
        channels * pitch,
        tile_count * 9 * 8,
        tile_count * height * 2 * 8,
        tile_count * tile_length * VECTOR_BYTES,
        tile_count * 2 * 8,
    )
    return memory, Scratch._make([*addresses, block_count, row_length, tile_length, pitch])


@jit.inlined
def clear_rows(scratch: Scratch) -> None:
    """The unused lanes of a span's end blocks are computed too, and stray bits could be slow."""
    fill_bytes(scratch.rows, 0, _ROW_COUNT * scratch.row_length * VECTOR_BYTES)


@jit.inlined
def row_in(scratch: Scratch, number: int) -> Row:
    return after(pointer_to(scratch.rows, FLOATS), number * scratch.row_length)


@jit.inlined
def places_in(scratch: Scratch) -> Places:
    offsets, count = pointer_to(scratch.places, INTS), scratch.block_count
    return Places(
        offsets, after(offsets, count), after(pointer_to(scratch.places, FLOATS), 2 * count)
    )


@jit.inlined
def lines_in(scratch: Scratch, tile: int) -> Lines:
    address, count = scratch.lines + tile * scratch.tile_length * VECTOR_BYTES, scratch.block_count
    windows, even = pointer_to(address, INTS), after(pointer_to(address, FLOATS), 3 * count)
    resampled = even, after(even, scratch.row_length)
    numbers = after(pointer_to(scratch.line_numbers, types.int64), 2 * tile)
    return Lines(windows, after(windows, count), after(windows, 2 * count), resampled, numbers)
