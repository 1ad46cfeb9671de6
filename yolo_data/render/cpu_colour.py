"""The CPU renderer's last step: HSV, rounding, and the change to channel-first RGB."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import (
    LANES,
    Floats,
    full,
    load,
    magnitude,
    negated_by,
    store,
    store_bytes,
    to_bytes,
    where,
)

Gains = Tuple[float, float, float]  # Factors for hue, saturation and value.
Pixels = Tuple[Floats, Floats, Floats]
_TINY = 1e-4  # Keeps value and chroma above 0, and is not lost when it is added to 255.


@jit.inlined
def store_span(
    row: np.ndarray, span: tuple[int, int], gains: Gains, out: np.ndarray, y: int
) -> None:
    """Recolour a span of a BGR or grey row, and round it into the planes of (C, H, W) `out`."""
    (start, stop), pitch = span, len(row) // len(out)
    if len(out) == 3 and not is_neutral(gains):
        _to_hsv(row, span, gains)
        _store_as_rgb(row, span, out, y)
        return
    for channel in range(len(out)):
        plane = out[len(out) - 1 - channel, y]
        for x in range(start, stop, LANES):
            levels = load(row, channel * pitch + x) * gains[2] + 0.5
            store_bytes(plane, x, to_bytes(levels), stop - x)


@jit.inlined
def recolour(row: np.ndarray, channels: int, width: int, gains: Gains) -> None:
    """Do as `store_span` does to a whole row, but in place. It adds the half level for rounding."""
    if channels == 3 and not is_neutral(gains):
        _to_hsv(row, (0, width), gains)
        for x in range(0, width, LANES):
            store_pixels(row, x, _from_hsv_row(row, x))
        return
    for x in range(0, len(row), LANES):
        store(row, x, min(load(row, x) * gains[2], 255) + 0.5)


@jit.inlined
def is_neutral(gains: Gains) -> bool:
    return gains[0] == gains[1] == gains[2] == 1


@jit.inlined
def pixels_at(row: np.ndarray, x: int) -> Pixels:
    pitch = len(row) // 3
    return load(row, x), load(row, x + pitch), load(row, x + 2 * pitch)


@jit.inlined
def store_pixels(row: np.ndarray, x: int, pixels: Pixels) -> None:
    for channel in range(3):
        store(row, x + channel * (len(row) // 3), pixels[channel])


@jit.inlined
def hsv_of(pixels: Pixels) -> Pixels:
    """Turn blue, green and red into hue, chroma and value.

    Hue is in sixths of a turn from cyan, so red is -3 or 3, green is -1 and blue is 1.
    """
    blue, green, red = pixels
    value = max(red, max(green, blue)) + _TINY
    chroma = value - min(red, min(green, blue))
    # One sum gives the way from cyan in all six sectors, so no lane has to choose among them.
    from_cyan = (value + chroma + (red - green - blue)) / chroma
    return negated_by(from_cyan, green - blue) * -1, chroma, value


@jit.inlined
def bgr_of(hue: Floats, chroma: Floats, value: Floats) -> Pixels:
    """The hue may be up to a turn too high."""
    hue, top = hue - where(hue < 3, 0, 6), value + chroma
    return (
        top - chroma * _fade(magnitude(hue - 1)),
        top - chroma * _fade(magnitude(hue + 1)),
        top - chroma * _fade(full(3) - magnitude(hue)),
    )


@jit.inlined
def _to_hsv(row: np.ndarray, span: tuple[int, int], gains: Gains) -> None:
    """Replace blue, green and red with hue, chroma and value, and apply the gains."""
    for x in range(span[0], span[1], LANES):
        hue, chroma, value = hsv_of(pixels_at(row, x))
        new_value = min(value * gains[2], 255)
        # Saturation is chroma over value.
        new_chroma = min(chroma * gains[1], value) * (new_value / value)
        store_pixels(row, x, (hue * gains[0] + 3 * (gains[0] - 1), new_chroma, new_value))


@jit.inlined
def _from_hsv_row(row: np.ndarray, x: int) -> Pixels:
    hue, chroma, value = pixels_at(row, x)
    return bgr_of(hue, chroma, value + 0.5)


@jit.inlined
def _store_as_rgb(row: np.ndarray, span: tuple[int, int], out: np.ndarray, y: int) -> None:
    (start, stop), reds, greens, blues = span, out[0, y], out[1, y], out[2, y]
    for x in range(start, stop, LANES):
        blue, green, red = _from_hsv_row(row, x)
        store_bytes(reds, x, to_bytes(red), stop - x)
        store_bytes(greens, x, to_bytes(green), stop - x)
        store_bytes(blues, x, to_bytes(blue), stop - x)


@jit.inlined
def _fade(way_from_primary: Floats) -> Floats:
    """A channel is full within a sixth of a turn of its primary, and fades over the next sixth."""
    return min(max(way_from_primary, 1), 2)
