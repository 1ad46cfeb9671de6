"""The GPU kernel's bilinear sampling."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl


@triton.jit
def sampled(address, width, height, u, v, band, CHANNELS: tl.constexpr, TOP: tl.constexpr):
    """Return the levels of red, green and blue at (u, v), or those of one band three times."""
    left, across = _split(u, width)
    top, down = _split(v, height)
    row_length = width.to(tl.int32) * CHANNELS
    if TOP > 255:
        image = address.to(tl.pointer_type(tl.uint16))
    else:
        image = address.to(tl.pointer_type(tl.uint8))
    upper = image + (top * row_length + left * CHANNELS)
    lower = upper + tl.where(down > 0, row_length, 0)  # Under the last row there is none.
    share = down.to(tl.float32) * (1 / 16384**2)  # It also undoes the scale of `_across`.

    first = CHANNELS - 1 - band
    red = _bilinear(upper + first, lower + first, across, share, CHANNELS, TOP)
    green, blue = red, red
    if CHANNELS == 3:
        green = _bilinear(upper + 1, lower + 1, across, share, CHANNELS, TOP)
        blue = _bilinear(upper, lower, across, share, CHANNELS, TOP)
    return red, green, blue


@triton.jit
def _split(place, length):
    """Clamp a place to an image. Return its pixel, and the 16384ths of the way to the next."""
    inside = tl.where(place > 0, tl.minimum(place, length - 1), 0.0)  # A NaN becomes 0 too.
    fixed = (inside * 16384 + 0.5).to(tl.uint32)
    return (fixed >> 14).to(tl.int32), (fixed & 16383).to(tl.int32)


@triton.jit
def _bilinear(upper, lower, across, share, CHANNELS: tl.constexpr, TOP: tl.constexpr):
    top, bottom = _across(upper, across, CHANNELS), _across(lower, across, CHANNELS)
    return (top * (1 / 16384 - share) + bottom * share) * (255 / TOP)


@triton.jit
def _across(source, across, CHANNELS: tl.constexpr):
    """Interpolate in integers, since a GPU turns a byte into a float at an eighth of its speed."""
    near, far = tl.load(source).to(tl.int32), tl.load(source + CHANNELS).to(tl.int32)
    return (near * (16384 - across) + far * across).to(tl.float32)
