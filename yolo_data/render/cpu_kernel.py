"""The CPU's fused pixel loop: locate, sample, mix, recolour and store, a row at a time.

A row's intermediate values stay in the L1 cache, and each output byte is written to memory once.
"""

from __future__ import annotations

import numpy as np

from yolo_data import jit
from yolo_data.render.cpu_colour import store_row
from yolo_data.render.cpu_sampling import Source, sample_upright, sample_warped
from yolo_data.simd import LANES, full, load, store


@jit.compiled
def draw_samples(
    canvas_from_pixel: np.ndarray,
    mix: np.ndarray,
    gains: np.ndarray,
    patches: np.ndarray,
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
    rows = np.empty((2, channels * pitch), np.float32)  # By layer, with a plane for each channel.
    offsets = np.empty((tile_count, pitch), np.int32)
    weights = np.empty((tile_count, 2 * pitch), np.float32)
    lines = np.empty((tile_count, 2, channels * pitch), np.float32)
    line_rows = np.empty((tile_count, 2), np.int64)
    scratch = (rows, offsets, weights, lines, line_rows)
    tiles_per_layer = tile_count // canvas_from_pixel.shape[1]
    matrices, spans = np.empty((tile_count, 3, 3)), np.empty((tile_count, height, 2), np.int64)
    for sample in range(len(out)):
        line_rows[:] = -1
        for tile in range(tile_count):
            matrix = canvas_from_pixel[sample, tile // tiles_per_layer]
            _compose(source_from_canvas[sample, tile], matrix, matrices[tile])
            _find_spans(matrix, windows[sample, tile], width, spans[tile])
        tiles = (matrices, spans, source_wh[sample], addresses[sample])
        sample_gains = (gains[sample, 0], gains[sample, 1], gains[sample, 2])
        _draw_sample(tiles, tiles_per_layer, mix[sample], sample_gains, fill, scratch, out[sample])
        _paint(patches[sample], out[sample])


@jit.inlined
def _draw_sample(
    tiles: tuple[np.ndarray, ...],
    tiles_per_layer: int,
    mix: float,
    gains: tuple[float, float, float],
    fill: tuple[int, ...],
    scratch: tuple[np.ndarray, ...],
    out: np.ndarray,
) -> None:
    rows, offsets, weights, lines, line_rows = scratch
    matrices, spans, source_wh, addresses = tiles
    layer_count, first, second = 2 if mix > 0 else 1, rows[0], rows[1]
    for y in range(out.shape[1]):
        for layer in range(layer_count):
            for x in range(0, len(first), LANES):
                store(rows[layer], x, full(fill[0]))
        for tile in range(layer_count * tiles_per_layer):
            span, matrix = (spans[tile, y, 0], spans[tile, y, 1]), matrices[tile]
            if span[0] == span[1]:
                continue
            source = Source(addresses[tile], source_wh[tile, 0], source_wh[tile, 1], len(fill))
            located = (offsets[tile], weights[tile])
            row = first if tile < tiles_per_layer else second
            if matrix[0, 1] == matrix[1, 0] == matrix[2, 0] == matrix[2, 1] == 0:
                sample_upright(source, matrix, y, span, located, lines[tile], line_rows[tile], row)
            else:
                sample_warped(source, matrix, y, span, located, row)
        if layer_count == 2:
            for x in range(0, len(first), LANES):
                store(first, x, load(first, x) + (load(second, x) - load(first, x)) * mix)
        store_row(first, gains, out, y)


@jit.inlined
def _paint(patches: np.ndarray, out: np.ndarray) -> None:
    for patch in patches:
        for channel in range(len(out)):
            for y in range(patch[1], patch[3]):
                out[channel, y, patch[0] : patch[2]] = patch[4 + channel]


@jit.compiled
def _find_spans(matrix: np.ndarray, window: np.ndarray, width: int, spans: np.ndarray) -> None:
    """Fill (H, 2) `spans` with the range of columns in each row that `matrix` maps into `window`.

    Two tiles that share an edge compute the same column for it, so no pixel falls between them.
    """
    spans[:] = 0
    if window[2] <= window[0] or window[3] <= window[1]:
        return
    for y in range(len(spans)):
        start, stop = 0.0, float(width)
        depth = matrix[2, 1] * y + matrix[2, 2]
        for edge in range(4):
            # A pixel is past the edge where slope * x + level >= 0.
            axis, place, is_near = edge % 2, window[edge], edge < 2
            slope = matrix[axis, 0] - place * matrix[2, 0]
            level = matrix[axis, 1] * y + matrix[axis, 2] - place * depth
            if slope == 0:
                stop = stop if (level >= 0) == is_near else 0.0
            elif (slope > 0) == is_near:
                start = max(start, np.ceil(-level / slope))
            else:
                stop = min(stop, np.ceil(-level / slope))
        if start < stop:
            spans[y, 0], spans[y, 1] = start, stop


@jit.compiled
def _compose(
    source_from_canvas: np.ndarray, canvas_from_pixel: np.ndarray, source_from_pixel: np.ndarray
) -> None:
    for column in range(3):
        depth = source_from_pixel[2, column] = canvas_from_pixel[2, column]
        for axis in range(2):
            scale, shift = source_from_canvas[axis], source_from_canvas[axis + 2]
            source_from_pixel[axis, column] = (
                scale * canvas_from_pixel[axis, column] + shift * depth
            )
