"""The loops' working memory, and how a finished row gets from there into the batch.

A row is cut into chunks of LANES pixels, counted from the output's left edge.
"""

from __future__ import annotations

from typing import NamedTuple, Tuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    Pointer,
    after,
    aligned_parts,
    fill_bytes,
    pointer_to,
    stream_bytes,
)
from yolo_data.devices.simd.vectors import FLOATS, INTS, LANES, VECTOR_BYTES, Floats
from yolo_data.layout.levels import PIVOT_GRID

Span = Tuple[int, int]  # The first column, and the one after the last.
Pixels = Tuple[Floats, Floats, Floats]
# Levels as floats. Chunk b has a vector for each of C channels, from item b * C on, blue first.
Row = Pointer
Triple = Tuple[float, float, float]
Matrix = Tuple[Triple, Triple, Triple]  # By rows.
Quadruple = Tuple[float, float, float, float]
# Numba's types for those tuples, as the items of pointers.
TRIPLE, QUADRUPLE = types.UniTuple(types.float64, 3), types.UniTuple(types.float64, 4)
MATRIX, INT_PAIR = types.UniTuple(TRIPLE, 3), types.UniTuple(types.int64, 2)
# The rows of the scratch: the two layers, a chunk without any image, a span's two end chunks,
# and the full loop's sampled pixels and its latest tap.
FIRST, SECOND, BLANK, KEPT, SAMPLED, TAP, _ROW_COUNT = range(7)


class Planes(NamedTuple):
    """A finished row, as the batch has it. Each plane has a vector to spare at its end."""

    address: int
    pitch: int  # Bytes from one channel's plane to the next. Red is the first.
    channels: int
    width: int


class Output(NamedTuple):
    """Contiguous (B, C, H, W) memory of a batch."""

    address: int
    channels: int
    height: int
    width: int
    row_bytes: int


class Lookups(NamedTuple):
    """Where the pixels of a span lie in their source. Each field has a vector for each chunk."""

    offsets: Pointer  # Ints: the bytes from the image's start to the top left neighbour
    across: Pointer  # Ints: the weights of the left and right neighbours
    down: Pointer  # Floats: the share of the lower neighbours


class UprightCache(NamedTuple):
    """What the upright path keeps for a cell, from one output row to the next."""

    # These three have a vector of Ints for each chunk.
    windows: Pointer  # The byte of a source row at which each pixel's window begins.
    neighbours: Pointer  # The first bytes of each pixel's left and right neighbour in its window.
    across: Pointer  # Their weights.
    resampled: tuple[Row, Row]  # An even and an odd source row, resampled across.
    numbers: Pointer  # Which two rows those are, or NO_ROW.


class Scratch(NamedTuple):
    """The addresses of the kernel's working memory."""

    rows: int
    lookups: int
    planes: int
    matrices: int
    spans: int
    upright_caches: int
    row_numbers: int
    chunk_count: int  # In a row.
    row_length: int  # In vectors.
    cell_length: int  # The vectors of one cell's UprightCache.
    pitch: int  # Of the planes, in bytes.


def new_scratch(cell_count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, Scratch]:
    """Return memory for samples of (C, H, W) `shape`. The Scratch is valid while that lives."""
    channels, height, width = shape
    chunk_count = -(-max(width, PIVOT_GRID, 2 * LANES) // LANES)  # KEPT holds two chunks.
    row_length, pitch = chunk_count * channels, (chunk_count + 1) * VECTOR_BYTES
    cell_length = 3 * chunk_count + 2 * row_length
    memory, addresses = aligned_parts(
        _ROW_COUNT * row_length * VECTOR_BYTES,
        3 * chunk_count * VECTOR_BYTES,
        channels * pitch,
        cell_count * 9 * 8,
        cell_count * height * 2 * 8,
        cell_count * cell_length * VECTOR_BYTES,
        cell_count * 2 * 8,
    )
    return memory, Scratch._make([*addresses, chunk_count, row_length, cell_length, pitch])


@jit.inlined
def chunks_of(span: Span) -> range:
    return range(span[0] // LANES, (span[1] + LANES - 1) // LANES)


@jit.inlined
def vectors_of(span: Span, channels: int) -> range:
    """Return the items of a Row that hold any pixel of a span."""
    return range(span[0] // LANES * channels, (span[1] + LANES - 1) // LANES * channels)


@jit.inlined
def pixels_at(row: Row, chunk: int) -> Pixels:
    return row[3 * chunk], row[3 * chunk + 1], row[3 * chunk + 2]


@jit.inlined
def store_pixels(row: Row, chunk: int, pixels: Pixels) -> None:
    row[3 * chunk], row[3 * chunk + 1], row[3 * chunk + 2] = pixels


@jit.inlined
def fill_row(row: Row, channels: int, span: Span, blank: Row) -> None:
    """Fill a span's chunks with the first chunk of `blank`."""
    for chunk in chunks_of(span):
        for channel in range(channels):
            row[chunk * channels + channel] = blank[channel]


@jit.inlined
def fill_beside(planes: Planes, span: Span, level: int) -> None:
    """Set the pixels to the left and right of a span to one level."""
    if span[1] - span[0] == planes.width:
        return
    for channel in range(planes.channels):
        plane = planes.address + channel * planes.pitch
        fill_bytes(plane, level, span[0])
        fill_bytes(plane + span[1], level, planes.width - span[1])


@jit.inlined
def write_out(planes: Planes, sample: int, y: int, out: Output) -> None:
    """Copy a finished row into the batch."""
    for channel in range(planes.channels):
        target = out.address + ((sample * out.channels + channel) * out.height + y) * out.row_bytes
        stream_bytes(target, planes.address + channel * planes.pitch, out.row_bytes)


@jit.inlined
def clear_rows(scratch: Scratch) -> None:
    """Zero all rows. A span's end chunks are computed whole, and stray bits could be slow."""
    fill_bytes(scratch.rows, 0, _ROW_COUNT * scratch.row_length * VECTOR_BYTES)


@jit.inlined
def row_in(scratch: Scratch, number: int) -> Row:
    return after(pointer_to(scratch.rows, FLOATS), number * scratch.row_length)


@jit.inlined
def lookups_in(scratch: Scratch) -> Lookups:
    offsets, count = pointer_to(scratch.lookups, INTS), scratch.chunk_count
    return Lookups(
        offsets, after(offsets, count), after(pointer_to(scratch.lookups, FLOATS), 2 * count)
    )


@jit.inlined
def upright_cache_in(scratch: Scratch, cell: int) -> UprightCache:
    address = scratch.upright_caches + cell * scratch.cell_length * VECTOR_BYTES
    count = scratch.chunk_count
    windows, even = pointer_to(address, INTS), after(pointer_to(address, FLOATS), 3 * count)
    resampled = even, after(even, scratch.row_length)
    numbers = after(pointer_to(scratch.row_numbers, types.int64), 2 * cell)
    return UprightCache(
        windows, after(windows, count), after(windows, 2 * count), resampled, numbers
    )
