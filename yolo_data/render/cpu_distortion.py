"""The CPU renderer's photometric distortion. Each step clips, as it would in an 8-bit image."""

from __future__ import annotations

from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, address_of, pointer_to
from yolo_data.devices.simd.vectors import LANES, Floats, clamped, full, minimum
from yolo_data.layout.levels import LUMA
from yolo_data.render.cpu_colour import bgr_of, hsv_of
from yolo_data.render.cpu_rows import (
    Pixels,
    Row,
    Span,
    blocks_of,
    pixels_at,
    store_pixels,
    vectors_of,
)
from yolo_data.render.cpu_sampling import Bands, Places, SourceImage, sample_bands
from yolo_data.render.scene import PIVOT_GRID


@jit.inlined
def mean_grey(
    source: SourceImage, bands: Bands, brightness: float, places: Places, row: Row
) -> float:
    """Return an image's mean level once it is brightened. `places` and `row` are scratch."""
    across, down = source.width / PIVOT_GRID, source.height / PIVOT_GRID
    matrix = (across, 0.0, across / 2 - 0.5), (0.0, down, down / 2 - 0.5), (0.0, 0.0, 1.0)
    levels, total = pointer_to(address_of(row), types.float32), 0.0
    for y in range(PIVOT_GRID):
        sample_bands(source, bands, matrix, y, (0, PIVOT_GRID), places, row)
        for i in range(bands.number * PIVOT_GRID):
            share = LUMA[2 - i // LANES % 3] if bands.number == 3 else 1 / bands.number
            total += minimum(levels[i] * brightness, 255) * share
    return total / PIVOT_GRID**2


@jit.inlined
def distort(row: Row, channels: int, span: Span, distortion: Pointer, pivot: float) -> None:
    """Change the blocks of a span in place. Only BGR has saturation and hue."""
    brightness, contrast, saturation = distortion[0], distortion[1], distortion[2]
    hue_shift, late_contrast, grey = distortion[3] % 1 * 6, distortion[4], full(pivot)
    for i in vectors_of(span, channels):
        row[i] = _away(minimum(row[i] * brightness, 255), grey, contrast)
    if channels == 3 and saturation != 1:
        for block in blocks_of(span):
            store_pixels(row, block, _saturated(pixels_at(row, block), saturation))
    if channels == 3 and distortion[3]:
        for block in blocks_of(span):
            hue, chroma, value = hsv_of(pixels_at(row, block))
            store_pixels(row, block, bgr_of(hue + hue_shift, chroma, value))
    if late_contrast != 1:
        for i in vectors_of(span, channels):
            row[i] = _away(row[i], grey, late_contrast)


@jit.inlined
def _saturated(pixels: Pixels, factor: float) -> Pixels:
    blue, green, red = pixels
    grey = red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]
    return _away(blue, grey, factor), _away(green, grey, factor), _away(red, grey, factor)


@jit.inlined
def _away(levels: Floats, grey: Floats, factor: float) -> Floats:
    return clamped(grey + (levels - grey) * factor, 255)
