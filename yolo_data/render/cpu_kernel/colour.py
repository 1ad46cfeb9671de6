"""Changes of colour: HSV gains, photometric distortion, and rounding to channel-first RGB."""

from __future__ import annotations

from typing import Tuple

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, store
from yolo_data.devices.simd.vectors import (
    LANES,
    Floats,
    clamped,
    full,
    magnitude,
    maximum,
    minimum,
    negated_by,
    to_bytes,
    where,
)
from yolo_data.layout.levels import LUMA
from yolo_data.render.cpu_kernel.buffers import (
    Pixels,
    Planes,
    Row,
    Span,
    chunks_of,
    pixels_at,
    store_pixels,
    vectors_of,
)

Gains = Tuple[float, float, float]  # Factors for hue, saturation and value.
NEUTRAL = (1.0, 1.0, 1.0)
_TINY = 1e-4  # Keeps value and chroma above 0, and is not lost when it is added to 255.


@jit.inlined
def store_span(row: Row, span: Span, gains: Gains, is_hsv: bool, planes: Planes) -> None:
    """Recolour the chunks of a span of a row, and round them into `planes`.

    With `is_hsv`, the row has been through `to_hsv` already. HSV takes two loops in any case, since
    the steps of a single one would wait for each other's results.
    """
    if needs_hsv(planes.channels, gains):
        if not is_hsv:
            to_hsv(row, span, gains)
        _store_as_rgb(row, span, planes)
        return
    for chunk in chunks_of(span):
        for channel in range(planes.channels):
            plane = planes.address + (planes.channels - 1 - channel) * planes.pitch
            levels = row[chunk * planes.channels + channel] * gains[2] + 0.5
            store(plane + chunk * LANES, to_bytes(levels))


@jit.inlined
def recolour(row: Row, channels: int, span: Span, gains: Gains) -> None:
    """Apply the gains to a span in place, and add half a level for the later rounding."""
    if needs_hsv(channels, gains):
        to_hsv(row, span, gains)
        for chunk in chunks_of(span):
            store_pixels(row, chunk, _from_hsv_row(row, chunk))
        return
    for i in vectors_of(span, channels):
        row[i] = minimum(row[i] * gains[2], 255) + 0.5


@jit.inlined
def is_neutral(gains: Gains) -> bool:
    return gains[0] == 1 and gains[1] == 1 and gains[2] == 1


@jit.inlined
def needs_hsv(channels: int, gains: Gains) -> bool:
    return channels == 3 and not is_neutral(gains)


@jit.inlined
def hsv_of(pixels: Pixels) -> Pixels:
    """Turn blue, green and red into hue, chroma and value.

    Hue is in sixths of a turn from cyan, so red is -3 or 3, green is -1 and blue is 1.
    """
    blue, green, red = pixels
    value = maximum(red, maximum(green, blue)) + _TINY
    chroma = value - minimum(red, minimum(green, blue))
    # One sum gives the distance from cyan in all six sectors, so no lane has to choose among them.
    from_cyan = (value + chroma + (red - green - blue)) / chroma
    return negated_by(from_cyan, green - blue) * -1, chroma, value


@jit.inlined
def bgr_of(hue: Floats, chroma: Floats, value: Floats) -> Pixels:
    """Undo `hsv_of`. The hue may be up to a turn too high."""
    hue, top = hue - where(hue < 3, 0, 6), value + chroma
    return (
        top - chroma * _fade(magnitude(hue - 1)),
        top - chroma * _fade(magnitude(hue + 1)),
        top - chroma * _fade(full(3) - magnitude(hue)),
    )


@jit.inlined
def gained_hsv_of(pixels: Pixels, gains: Gains) -> Pixels:
    hue, chroma, value = hsv_of(pixels)
    new_value = minimum(value * gains[2], 255)
    # Saturation is chroma over value.
    new_chroma = minimum(chroma * gains[1], value) * (new_value / value)
    return hue * gains[0] + 3 * (gains[0] - 1), new_chroma, new_value


@jit.inner_loop
def to_hsv(row: Row, span: Span, gains: Gains) -> None:
    """Replace blue, green and red with hue, chroma and value, and apply the gains."""
    for chunk in chunks_of(span):
        store_pixels(row, chunk, gained_hsv_of(pixels_at(row, chunk), gains))


@jit.inner_loop
def _store_as_rgb(hsv_row: Row, span: Span, planes: Planes) -> None:
    for chunk in chunks_of(span):
        blue, green, red = _from_hsv_row(hsv_row, chunk)
        reds = planes.address + chunk * LANES
        store(reds, to_bytes(red))
        store(reds + planes.pitch, to_bytes(green))
        store(reds + 2 * planes.pitch, to_bytes(blue))


@jit.inlined
def _from_hsv_row(hsv_row: Row, chunk: int) -> Pixels:
    hue, chroma, value = pixels_at(hsv_row, chunk)
    return bgr_of(hue, chroma, value + 0.5)


@jit.inlined
def _fade(from_primary: Floats) -> Floats:
    """A channel is full within a sixth of a turn of its primary, and fades over the next sixth."""
    return minimum(maximum(from_primary, 1), 2)


@jit.inlined
def distort(row: Row, channels: int, span: Span, distortion: Pointer, pivot: float) -> None:
    """Apply a photometric distortion in place. Each step clips, as in an 8-bit image."""
    brightness, contrast, saturation = distortion[0], distortion[1], distortion[2]
    hue_shift, late_contrast, grey = distortion[3] % 1 * 6, distortion[4], full(pivot)
    for i in vectors_of(span, channels):
        row[i] = _stretched(minimum(row[i] * brightness, 255), grey, contrast)
    if channels == 3 and saturation != 1:
        for chunk in chunks_of(span):
            store_pixels(row, chunk, _saturated(pixels_at(row, chunk), saturation))
    if channels == 3 and distortion[3]:
        for chunk in chunks_of(span):
            hue, chroma, value = hsv_of(pixels_at(row, chunk))
            store_pixels(row, chunk, bgr_of(hue + hue_shift, chroma, value))
    if late_contrast != 1:
        for i in vectors_of(span, channels):
            row[i] = _stretched(row[i], grey, late_contrast)


@jit.inlined
def _saturated(pixels: Pixels, factor: float) -> Pixels:
    blue, green, red = pixels
    grey = red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]
    return (
        _stretched(blue, grey, factor),
        _stretched(green, grey, factor),
        _stretched(red, grey, factor),
    )


@jit.inlined
def _stretched(levels: Floats, grey: Floats, factor: float) -> Floats:
    """Multiply the distance of levels from a grey."""
    return clamped(grey + (levels - grey) * factor, 255)
