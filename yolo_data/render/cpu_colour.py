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
def is_neutral(gains: Gains) -> bool:
    return gains[0] == gains[1] == gains[2] == 1


@jit.inlined
def _to_hsv(row: np.ndarray, span: tuple[int, int], gains: Gains) -> None:
    """Replace blue, green and red with hue, chroma and value, and apply the gains.

    Hue is in sixths of a turn from cyan, so red is -3 or 3, green is -1 and blue is 1.
    """
    pitch = len(row) // 3
    for x in range(span[0], span[1], LANES):
        blue, green, red = load(row, x), load(row, x + pitch), load(row, x + 2 * pitch)
        value = max(red, max(green, blue)) + _TINY
        chroma = value - min(red, min(green, blue))
        # One sum gives the way from cyan in all six sectors, so no lane has to choose among them.
        from_cyan = (value + chroma + (red - green - blue)) / chroma
        store(row, x, negated_by(from_cyan, green - blue) * -gains[0] + 3 * (gains[0] - 1))
        new_value = min(value * gains[2], 255)
        # Saturation is chroma over value.
        store(row, x + pitch, min(chroma * gains[1], value) * (new_value / value))
        store(row, x + 2 * pitch, new_value)


@jit.inlined
def _store_as_rgb(row: np.ndarray, span: tuple[int, int], out: np.ndarray, y: int) -> None:
    (start, stop), pitch = span, len(row) // 3
    reds, greens, blues = out[0, y], out[1, y], out[2, y]
    for x in range(start, stop, LANES):
        hue, chroma = load(row, x), load(row, x + pitch)
        hue = hue - where(hue < 3, 0, 6)
        top = load(row, x + 2 * pitch) + 0.5 + chroma
        store_bytes(reds, x, to_bytes(top - chroma * _fade(full(3) - magnitude(hue))), stop - x)
        store_bytes(greens, x, to_bytes(top - chroma * _fade(magnitude(hue + 1))), stop - x)
        store_bytes(blues, x, to_bytes(top - chroma * _fade(magnitude(hue - 1))), stop - x)


@jit.inlined
def _fade(way_from_primary: Floats) -> Floats:
    """A channel is full within a sixth of a turn of its primary, and fades over the next sixth."""
    return min(max(way_from_primary, 1), 2)
