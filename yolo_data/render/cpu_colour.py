"""The CPU renderer's last step: HSV, rounding, and the change to channel-first RGB."""

from __future__ import annotations

import numpy as np

from yolo_data import jit
from yolo_data.simd import (
    LANES,
    Floats,
    Ints,
    clamped,
    full,
    load,
    store_bytes,
    to_ints,
    where,
)


@jit.inlined
def store_row(row: np.ndarray, gains: tuple[float, float, float], out: np.ndarray, y: int) -> None:
    """Recolour a BGR or grey row, and round it into the RGB or grey planes of (C, H, W) `out`."""
    channels, _, width = out.shape
    pitch = len(row) // channels
    if channels == 1:
        for x in range(0, width, LANES):
            store_bytes(out[0, y], x, _rounded(min(load(row, x) * gains[2], 255)), width - x)
        return
    is_recoloured = gains[0] != 1 or gains[1] != 1 or gains[2] != 1
    reds, greens, blues = out[0, y], out[1, y], out[2, y]
    for x in range(0, width, LANES):
        blue, green, red = load(row, x), load(row, x + pitch), load(row, x + 2 * pitch)
        if is_recoloured:
            red, green, blue = _recoloured(red, green, blue, gains)
        store_bytes(reds, x, _rounded(red), width - x)
        store_bytes(greens, x, _rounded(green), width - x)
        store_bytes(blues, x, _rounded(blue), width - x)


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
        new_value - chroma * clamped(min(hue - 1, full(5) - hue), 1),
        new_value - chroma * clamped(max(full(1) - hue, hue - 3), 1),
        new_value - chroma * clamped(max(full(3) - hue, hue - 5), 1),
    )


@jit.inlined
def _rounded(values: Floats) -> Ints:
    return to_ints(values + 0.5)
