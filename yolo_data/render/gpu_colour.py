"""The GPU kernel's changes of colour. `cpu_colour.py` and `cpu_distortion.py` explain the steps."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl

from yolo_data.render.gpu_sampling import sampled


@triton.jit
def recoloured(red, green, blue, gains):
    """Apply the HSV gains, and add half a level."""
    hue, chroma, value = _hsv(red, green, blue)
    hue_gain = tl.load(gains)
    new_value = tl.minimum(value * tl.load(gains + 2), 255.0)
    chroma = tl.minimum(chroma * tl.load(gains + 1), value) * (new_value / value)
    return _rgb(hue * hue_gain + 3 * (hue_gain - 1), chroma, new_value + 0.5)


@triton.jit
def distorted(red, green, blue, distortion, CHANNELS: tl.constexpr):
    brightness, pivot = tl.load(distortion), tl.load(distortion + 5)
    red, green = tl.minimum(red * brightness, 255.0), tl.minimum(green * brightness, 255.0)
    blue = tl.minimum(blue * brightness, 255.0)
    red, green, blue = _away(red, green, blue, pivot, tl.load(distortion + 1))
    if CHANNELS == 3:
        red, green, blue = _away(red, green, blue, _grey(red, green, blue), tl.load(distortion + 2))
        hue, chroma, value = _hsv(red, green, blue)
        shift = tl.load(distortion + 3)
        red, green, blue = _rgb(hue + 6 * tl.where(shift < 0, shift + 1, shift), chroma, value)
    return _away(red, green, blue, pivot, tl.load(distortion + 4))


@triton.jit
def mapped(red, green, blue, matrix):
    return (
        red * tl.load(matrix) + green * tl.load(matrix + 1) + blue * tl.load(matrix + 2),
        red * tl.load(matrix + 3) + green * tl.load(matrix + 4) + blue * tl.load(matrix + 5),
        red * tl.load(matrix + 6) + green * tl.load(matrix + 7) + blue * tl.load(matrix + 8),
    )


@triton.jit
def measure_pivots(
    images,  # (B, TILES, 3) int64: an address or 0, a width and a height
    distortions,  # (B, 6) float32, whose last column gets the mean grey of each sample's images
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,
    TILES: tl.constexpr,
    GRID: tl.constexpr,
):
    distortion, point = distortions + 6 * tl.program_id(0), tl.arange(0, GRID * GRID)
    x, y = (point % GRID + 0.5) / GRID, (point // GRID + 0.5) / GRID
    brightness, total, count = tl.load(distortion), tl.zeros([GRID * GRID], tl.float32), 0
    for tile in range(TILES):
        image = images + 3 * (tl.program_id(0) * TILES + tile)
        address = tl.load(image)
        if address != 0:
            width, height = tl.load(image + 1).to(tl.float32), tl.load(image + 2).to(tl.float32)
            u, v = x * width - 0.5, y * height - 0.5
            for band in range(1 if CHANNELS == 3 else CHANNELS):
                r, g, b = sampled(address, width, height, u, v, band, CHANNELS, TOP)
                r, g = tl.minimum(r * brightness, 255.0), tl.minimum(g * brightness, 255.0)
                total += _grey(r, g, tl.minimum(b * brightness, 255.0))
                count += 1
    tl.store(distortion + 5, tl.sum(total) / (tl.maximum(count, 1) * GRID * GRID))


@triton.jit
def _grey(red, green, blue):
    return 0.299 * red + 0.587 * green + 0.114 * blue


@triton.jit
def _away(red, green, blue, grey, factor):
    return (
        _clipped(grey + (red - grey) * factor),
        _clipped(grey + (green - grey) * factor),
        _clipped(grey + (blue - grey) * factor),
    )


@triton.jit
def _clipped(levels):
    return tl.minimum(tl.maximum(levels, 0.0), 255.0)


@triton.jit
def _hsv(red, green, blue):
    value = tl.maximum(red, tl.maximum(green, blue)) + 1e-4
    chroma = value - tl.minimum(red, tl.minimum(green, blue))
    from_cyan = (value + chroma + (red - green - blue)) / chroma
    return tl.where(green < blue, from_cyan, -from_cyan), chroma, value


@triton.jit
def _rgb(hue, chroma, value):
    hue, top = tl.where(hue < 3, hue, hue - 6), value + chroma
    return (
        top - chroma * _fade(3 - tl.abs(hue)),
        top - chroma * _fade(tl.abs(hue + 1)),
        top - chroma * _fade(tl.abs(hue - 1)),
    )


@triton.jit
def _fade(way_from_primary):
    return tl.minimum(tl.maximum(way_from_primary, 1.0), 2.0)
