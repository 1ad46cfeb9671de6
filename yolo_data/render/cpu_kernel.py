"""The CPU's fused pixel loop: locate, sample, recolour and store, a row at a time.

A row's intermediate values stay in the L1 cache, and each output byte is written to memory once.
"""

from __future__ import annotations

import numpy as np

from yolo_data import jit
from yolo_data.render.cpu_colour import store_row
from yolo_data.render.cpu_sampling import Source, sample_upright, sample_warped
from yolo_data.simd import (
    LANES,
    full,
    store,
)


@jit.compiled
def draw_samples(
    canvas_from_pixel: np.ndarray,
    gains: np.ndarray,
    windows: np.ndarray,
    source_from_canvas: np.ndarray,
    source_wh: np.ndarray,
    addresses: np.ndarray,
    fill: tuple[int, ...],
    out: np.ndarray,
) -> None:
    """Draw the tables of a Scene into contiguous (B, C, H, W) uint8 `out`.

    `fill` repeats its level for each channel. A tuple's length is part of its type, which lets
    LLVM unroll the loops over channels. The 8 bytes after each image must be readable.
    """
    _, channels, height, width = out.shape
    tile_count = windows.shape[1]
    pitch = (width + 2 * LANES - 1) // LANES * LANES  # A last vector may run past the row's end.
    row = np.empty(channels * pitch, np.float32)  # One plane for each channel of the source.
    offsets = np.empty((tile_count, pitch), np.int32)
    weights = np.empty((tile_count, 2 * pitch), np.float32)
    lines = np.empty((tile_count, 2, channels * pitch), np.float32)
    line_rows = np.empty((tile_count, 2), np.int64)
    scratch = (row, offsets, weights, lines, line_rows)
    for sample in range(len(out)):
        matrix = canvas_from_pixel[sample]
        line_rows[:] = -1
        matrices = _source_from_pixel(source_from_canvas[sample], matrix)
        spans = _spans(matrix, windows[sample], width, height)
        tiles = (matrices, spans, source_wh[sample], addresses[sample])
        sample_gains = (gains[sample, 0], gains[sample, 1], gains[sample, 2])
        _draw_sample(tiles, sample_gains, fill, scratch, out[sample])


@jit.inlined
def _draw_sample(
    tiles: tuple[np.ndarray, ...],
    gains: tuple[float, float, float],
    fill: tuple[int, ...],
    scratch: tuple[np.ndarray, ...],
    out: np.ndarray,
) -> None:
    row, offsets, weights, lines, line_rows = scratch
    matrices, spans, source_wh, addresses = tiles
    for y in range(out.shape[1]):
        for x in range(0, len(row), LANES):
            store(row, x, full(fill[0]))
        for tile in range(len(matrices)):
            span, matrix = (spans[tile, y, 0], spans[tile, y, 1]), matrices[tile]
            if span[0] == span[1]:
                continue
            source = Source(addresses[tile], source_wh[tile, 0], source_wh[tile, 1], len(fill))
            located = (offsets[tile], weights[tile])
            if matrix[0, 1] == matrix[1, 0] == matrix[2, 0] == matrix[2, 1] == 0:
                sample_upright(source, matrix, y, span, located, lines[tile], line_rows[tile], row)
            else:
                sample_warped(source, matrix, y, span, located, row)
        store_row(row, gains, out, y)


@jit.compiled
def _spans(matrix: np.ndarray, windows: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the (T, H, 2) range of columns in each row that `matrix` maps into each window.

    Two tiles that share an edge compute the same column for it, so no pixel falls between them.
    """
    spans = np.zeros((len(windows), height, 2), np.int64)
    for tile in range(len(windows)):
        if windows[tile, 2] <= windows[tile, 0] or windows[tile, 3] <= windows[tile, 1]:
            continue
        for y in range(height):
            start, stop = 0.0, float(width)
            depth = matrix[2, 1] * y + matrix[2, 2]
            for edge in range(4):
                # A pixel is past the edge where slope * x + level >= 0.
                axis, place, is_near = edge % 2, windows[tile, edge], edge < 2
                slope = matrix[axis, 0] - place * matrix[2, 0]
                level = matrix[axis, 1] * y + matrix[axis, 2] - place * depth
                if slope == 0:
                    stop = stop if (level >= 0) == is_near else 0.0
                elif (slope > 0) == is_near:
                    start = max(start, np.ceil(-level / slope))
                else:
                    stop = min(stop, np.ceil(-level / slope))
            if start < stop:
                spans[tile, y, 0], spans[tile, y, 1] = start, stop
    return spans


@jit.compiled
def _source_from_pixel(source_from_canvas: np.ndarray, canvas_from_pixel: np.ndarray) -> np.ndarray:
    matrices = np.empty((len(source_from_canvas), 3, 3))
    for tile in range(len(matrices)):
        for column in range(3):
            depth = matrices[tile, 2, column] = canvas_from_pixel[2, column]
            for axis in range(2):
                scale, shift = source_from_canvas[tile, axis], source_from_canvas[tile, axis + 2]
                matrices[tile, axis, column] = (
                    scale * canvas_from_pixel[axis, column] + shift * depth
                )
    return matrices
