"""The CPU's fused pixel loop: locate, sample, recolour and store, a row at a time.

A row's intermediate values stay in the L1 cache, and each output byte is written to memory once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from yolo_data import jit
from yolo_data.simd import (
    LANES,
    full,
    gather,
    lane_numbers,
    load,
    store,
    store_bytes,
    to_floats,
    to_ints,
    where,
)

# Vectors, which exist only in compiled code.
Floats = Any
Ints = Any


@jit.compiled
def draw_samples(
    canvas_from_pixel: np.ndarray,
    gains: np.ndarray,
    windows: np.ndarray,
    source_from_canvas: np.ndarray,
    source_wh: np.ndarray,
    addresses: np.ndarray,
    fill: int,
    out: np.ndarray,
) -> None:
    """Draw the tables of a Scene into contiguous (B, C, H, W) uint8 `out`.

    The 8 bytes after each image must be readable.
    """
    _, channels, height, width = out.shape
    pitch = (width + 2 * LANES - 1) // LANES * LANES  # A last vector may run past the row's end.
    row = np.empty(channels * pitch, np.float32)  # One plane for each channel of the source.
    weights, offsets = np.empty(2 * pitch, np.float32), np.empty(pitch, np.int32)
    flat_out = out.reshape(-1)
    for sample in range(len(out)):
        matrix, tile_windows = canvas_from_pixel[sample], windows[sample]
        tile_matrices = _source_from_pixel(source_from_canvas[sample], matrix)
        spans = _spans(matrix, tile_windows, width, height)
        sample_gains = (gains[sample, 0], gains[sample, 1], gains[sample, 2])
        for y in range(height):
            for x in range(0, channels * pitch, LANES):
                store(row, x, full(fill))
            for tile in range(len(tile_windows)):
                start, stop = spans[tile, y, 0], spans[tile, y, 1]
                if start < stop:
                    wh = (source_wh[sample, tile, 0], source_wh[sample, tile, 1])
                    _locate(tile_matrices, tile, y, start, stop, wh, channels, offsets, weights)
                    _sample(
                        addresses[sample, tile], wh, channels, offsets, weights, start, stop, row
                    )
            first_byte = (sample * channels * height + y) * width
            _store_row(row, channels, sample_gains, flat_out, first_byte, width, height * width)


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


@jit.inlined
def _locate(
    matrices: np.ndarray,
    tile: int,
    y: int,
    start: int,
    stop: int,
    source_wh: tuple[int, int],
    channels: int,
    offsets: np.ndarray,
    weights: np.ndarray,
) -> None:
    """For a span of pixels, find the byte of each top left source pixel, and two weights."""
    width, height = source_wh
    du, dv, dw = matrices[tile, 0, 0], matrices[tile, 1, 0], matrices[tile, 2, 0]
    u0 = du * start + matrices[tile, 0, 1] * y + matrices[tile, 0, 2]
    v0 = dv * start + matrices[tile, 1, 1] * y + matrices[tile, 1, 2]
    w0 = dw * start + matrices[tile, 2, 1] * y + matrices[tile, 2, 2]
    for i in range(0, stop - start, LANES):
        x = lane_numbers() + i
        nearness = full(1) / (x * dw + w0)
        u = _clamped((x * du + u0) * nearness, width - 1)
        v = _clamped((x * dv + v0) * nearness, height - 1)
        left, top = to_ints(u), to_ints(min(v, max(height - 2, 0)))  # The row below must exist.
        store(offsets, i, (top * width + left) * channels)
        store(weights, 2 * i, u - to_floats(left))
        store(weights, 2 * i + LANES, v - to_floats(top))


@jit.inlined
def _sample(
    address: int,
    source_wh: tuple[int, int],
    channels: int,
    offsets: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    row: np.ndarray,
) -> None:
    """Interpolate a located span into `row`. One load fetches a pixel and the next one."""
    pitch = len(offsets)
    below = address + (source_wh[0] * channels if source_wh[1] > 1 else 0)
    for i in range(0, stop - start, LANES):
        upper, lower = gather(address, offsets, i), gather(below, offsets, i)
        weight = (load(weights, 2 * i), load(weights, 2 * i + LANES))
        inside, x = lane_numbers() < stop - start - i, start + i
        if channels == 1:
            _put(row, x, inside, _bilinear(upper, lower, 0, 1, weight))
        else:
            _put(row, x, inside, _bilinear(upper, lower, 0, 3, weight))
            _put(row, x + pitch, inside, _bilinear(upper, lower, 1, 4, weight))
            _put(row, x + 2 * pitch, inside, _bilinear(upper, lower, 2, 5, weight))


@jit.inlined
def _bilinear(
    upper: tuple[Ints, Ints],
    lower: tuple[Ints, Ints],
    left_byte: int,
    right_byte: int,
    weight: tuple[Floats, Floats],
) -> Floats:
    across, down = weight
    top = _mixed(_byte(upper, left_byte), _byte(upper, right_byte), across)
    bottom = _mixed(_byte(lower, left_byte), _byte(lower, right_byte), across)
    return _mixed(top, bottom, down)


@jit.inlined
def _store_row(
    row: np.ndarray,
    channels: int,
    gains: tuple[float, float, float],
    out: np.ndarray,
    first_byte: int,
    width: int,
    plane_bytes: int,
) -> None:
    """Recolour a BGR or grey row, and round it into the RGB or grey planes of the output."""
    pitch = len(row) // channels
    is_recoloured = gains[0] != 1 or gains[1] != 1 or gains[2] != 1
    for x in range(0, width, LANES):
        place, room = first_byte + x, width - x
        if channels == 1:
            store_bytes(out, place, _rounded(min(load(row, x) * gains[2], 255)), room)
            continue
        blue, green, red = load(row, x), load(row, x + pitch), load(row, x + 2 * pitch)
        if is_recoloured:
            red, green, blue = _recoloured(red, green, blue, gains)
        store_bytes(out, place, _rounded(red), room)
        store_bytes(out, place + plane_bytes, _rounded(green), room)
        store_bytes(out, place + 2 * plane_bytes, _rounded(blue), room)


@jit.inlined
def _recoloured(
    red: Floats, green: Floats, blue: Floats, gains: tuple[float, float, float]
) -> tuple[Floats, Floats, Floats]:
    """Multiply hue, saturation and value. Hue is in sixths of a turn: red 0, green 2, blue 4."""
    value = max(red, max(green, blue))
    chroma = value - min(red, min(green, blue))
    is_red, is_green = value == red, value == green
    lean = where(is_red, green - blue, where(is_green, blue - red, red - green))
    primary = where(is_red, where(green < blue, 6, 0), where(is_green, 2, 4))
    hue = (primary + lean / max(chroma, 1e-6)) * gains[0]
    hue = where(hue < 6, hue, hue - 6)
    # Saturation is chroma over value, so scaling it needs no division.
    new_value = min(value * gains[2], 255)
    chroma = min(chroma * gains[1], value) * new_value / max(value, 1e-6)
    # A channel is full within a sixth of a turn of its primary, and fades over the next sixth.
    return (
        new_value - chroma * _clamped(min(hue - 1, full(5) - hue), 1),
        new_value - chroma * _clamped(max(full(1) - hue, hue - 3), 1),
        new_value - chroma * _clamped(max(full(3) - hue, hue - 5), 1),
    )


@jit.inlined
def _put(row: np.ndarray, x: int, inside: Any, values: Floats) -> None:
    store(row, x, where(inside, values, load(row, x)))


@jit.inlined
def _byte(words: tuple[Ints, Ints], number: int) -> Floats:
    return to_floats((words[0] if number < 4 else words[1]) >> number % 4 * 8 & 255)


@jit.inlined
def _mixed(a: Floats, b: Floats, share_of_b: Floats) -> Floats:
    return a + (b - a) * share_of_b


@jit.inlined
def _clamped(values: Floats, highest: float) -> Floats:
    return min(max(values, 0), highest)


@jit.inlined
def _rounded(values: Floats) -> Ints:
    return to_ints(values + 0.5)
