"""The CPU renderer's photometric distortion. Each step clips, as it would in an 8-bit image."""

from __future__ import annotations

import numpy as np

from yolo_data.batching.levels import LUMA
from yolo_data.devices import jit
from yolo_data.devices.simd import LANES, Floats, clamped, full, load, store
from yolo_data.render.cpu_colour import Pixels, bgr_of, hsv_of, pixels_at, store_pixels
from yolo_data.render.cpu_sampling import Bands, Places, SourceImage, sample_bands
from yolo_data.render.scene import PIVOT_GRID


@jit.compiled
def mean_grey(
    source_wh: np.ndarray, addresses: np.ndarray, bands: Bands, brightness: float
) -> float:
    """Return the mean level of a sample's (T,) images once they are brightened."""
    numbers = np.empty((2, PIVOT_GRID), np.int32)
    places = Places(numbers[0], numbers[1], np.empty(PIVOT_GRID, np.float32))
    row, matrix = np.empty(bands.number * PIVOT_GRID, np.float32), np.zeros((3, 3))
    total, count = 0.0, 0
    for tile in range(len(addresses)):
        if addresses[tile] == 0:
            continue
        source = SourceImage(addresses[tile], source_wh[tile, 0], source_wh[tile, 1], (0,))
        matrix[2, 2], count = 1, count + 1
        for axis in range(2):
            matrix[axis, axis] = source_wh[tile, axis] / PIVOT_GRID
            matrix[axis, 2] = matrix[axis, axis] / 2 - 0.5
        for y in range(PIVOT_GRID):
            sample_bands(source, bands, matrix, y, (0, PIVOT_GRID), places, row)
            for i in range(len(row)):
                share = LUMA[2 - i // PIVOT_GRID] if bands.number == 3 else 1 / bands.number
                total += min(row[i] * brightness, 255) * share
    return total / (max(count, 1) * PIVOT_GRID**2)


@jit.inlined
def distort(
    row: np.ndarray, channels: int, span: tuple[int, int], distortion: np.ndarray, pivot: float
) -> None:
    """Change a span in place, and up to a vector after it. Only BGR has saturation and hue."""
    brightness, contrast, saturation, hue_shift, late_contrast = distortion
    pitch, grey = len(row) // channels, full(pivot)
    for x in range(span[0], span[1], LANES):
        for at in range(x, len(row), pitch):
            store(row, at, _away(min(load(row, at) * brightness, 255), grey, contrast))
    for x in range(span[0], span[1] if channels == 3 and saturation != 1 else 0, LANES):
        store_pixels(row, x, _saturated(pixels_at(row, x), saturation))
    for x in range(span[0], span[1] if channels == 3 and hue_shift else 0, LANES):
        hue, chroma, value = hsv_of(pixels_at(row, x))
        store_pixels(row, x, bgr_of(hue + hue_shift % 1 * 6, chroma, value))
    for x in range(span[0], span[1] if late_contrast != 1 else 0, LANES):
        for at in range(x, len(row), pitch):
            store(row, at, _away(load(row, at), grey, late_contrast))


@jit.inlined
def _saturated(pixels: Pixels, factor: float) -> Pixels:
    blue, green, red = pixels
    grey = red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]
    return _away(blue, grey, factor), _away(green, grey, factor), _away(red, grey, factor)


@jit.inlined
def _away(levels: Floats, grey: Floats, factor: float) -> Floats:
    return clamped(grey + (levels - grey) * factor, 255)
