"""The kernel that moves decoded images into their slots: upright, shrunk by area, and BGR."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a special meaning.

import triton
import triton.language as tl


@triton.jit
def place_images(
    table,  # (n, 8) int64: source address, x stride, y stride, width, height; target address, size
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = table + tl.program_id(1) * 8
    source, target = _bytes_at(row), _bytes_at(row + 5)
    stride_x, stride_y = _number(row + 1), _number(row + 2)
    source_width, source_height = _number(row + 3), _number(row + 4)
    width, height = _number(row + 6), _number(row + 7)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = pixel < width * height
    x, y = pixel % width, pixel // width
    left, top = _first_tap(x, source_width, width), _first_tap(y, source_height, height)

    zeros = tl.zeros([BLOCK], tl.float32)
    first, second, third = zeros, zeros, zeros
    tap_y = 0
    while tap_y < _tap_count(source_height, height):
        share_y = _share(y, top + tap_y, source_height, height)
        tap_x = 0
        while tap_x < _tap_count(source_width, width):
            share = share_y * _share(x, left + tap_x, source_width, width)
            at = source + ((top + tap_y) * stride_y + (left + tap_x) * stride_x)
            counts = exists & (share > 0)  # A tap with no share may lie outside the image.
            first += share * tl.load(at, counts, 0).to(tl.float32)
            if CHANNELS == 3:
                second += share * tl.load(at + 1, counts, 0).to(tl.float32)
                third += share * tl.load(at + 2, counts, 0).to(tl.float32)
            tap_x += 1
        tap_y += 1

    tl.store(target + pixel * CHANNELS + (CHANNELS - 1), _level(first), exists)
    if CHANNELS == 3:
        tl.store(target + pixel * 3 + 1, _level(second), exists)
        tl.store(target + pixel * 3, _level(third), exists)


@triton.jit
def _bytes_at(entry):
    return tl.load(entry).to(tl.pointer_type(tl.uint8))


@triton.jit
def _number(entry):
    return tl.load(entry).to(tl.int32)


# Along an axis, lengths are counted in 1 / length of a source pixel, so that they are exact.


@triton.jit
def _first_tap(position, source_length, length):
    return (position.to(tl.uint32) * source_length.to(tl.uint32) // length.to(tl.uint32)).to(
        tl.int32
    )


@triton.jit
def _tap_count(source_length, length):
    return source_length // length + 2 * (source_length % length > 0).to(tl.int32)


@triton.jit
def _share(position, tap, source_length, length):
    """Return how much of a new pixel one source pixel covers."""
    near = tap * length - position * source_length  # Small, even where the products wrap round.
    overlap = tl.minimum(near + length, source_length) - tl.maximum(near, 0)
    return tl.maximum(overlap, 0).to(tl.float32) / source_length.to(tl.float32)


@triton.jit
def _level(values):
    return (values + 0.5).to(tl.int32).to(tl.uint8)
