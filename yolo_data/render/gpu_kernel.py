"""The GPU's fused kernel. For each output pixel: find the tile, sample, mix, recolour and store."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_row"])
def draw_batch(
    # (B, ...) float32. A row is 3 gains, the mix, and whether it has patches. Then for each layer
    # a matrix, and each tile's window, scale, shift and size. Then the patches.
    table,
    addresses,  # (B, LAYERS * TILES) int64
    first_row,  # Where this batch starts in those two.
    out,  # (B, CHANNELS, HEIGHT, WIDTH)
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHANNELS: tl.constexpr,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
    PATCHES: tl.constexpr,
    FILL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    programs_per_sample = (WIDTH * HEIGHT + BLOCK - 1) // BLOCK
    sample = tl.program_id(0) // programs_per_sample
    pixel = tl.program_id(0) % programs_per_sample * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % WIDTH).to(tl.float32), (pixel // WIDTH).to(tl.float32)
    layer_length = 9 + 10 * TILES
    row = table + (first_row + sample) * (5 + LAYERS * layer_length + 7 * PATCHES)
    sources = addresses + (first_row + sample) * (LAYERS * TILES)

    red, green, blue = _layer(row + 5, sources, x, y, CHANNELS, TILES, FILL, BLOCK)
    if LAYERS == 2:
        mix = tl.load(row + 3)
        if mix > 0:  # A program lies within one sample, so all its threads branch alike.
            second = row + 5 + layer_length
            r, g, b = _layer(second, sources + TILES, x, y, CHANNELS, TILES, FILL, BLOCK)
            red, green, blue = _mixed(red, r, mix), _mixed(green, g, mix), _mixed(blue, b, mix)
    if CHANNELS == 1:
        red = tl.minimum(red * tl.load(row + 2), 255.0)
    else:
        red, green, blue = _recoloured(red, green, blue, row)
    if PATCHES > 0:  # noqa: SIM102 (this is decided when compiling, and the next when running)
        if tl.load(row + 4) > 0:
            for number in range(PATCHES):
                patch = row + 5 + LAYERS * layer_length + 7 * number
                is_covered = _is_inside(patch, x, y)
                red = tl.where(is_covered, tl.load(patch + 4), red)
                green = tl.where(is_covered, tl.load(patch + 5), green)
                blue = tl.where(is_covered, tl.load(patch + 6), blue)

    target = out + sample.to(tl.int64) * (CHANNELS * WIDTH * HEIGHT) + pixel
    exists = pixel < WIDTH * HEIGHT
    _store(target, red, exists)
    if CHANNELS == 3:
        _store(target + WIDTH * HEIGHT, green, exists)
        _store(target + 2 * WIDTH * HEIGHT, blue, exists)


@triton.jit
def _layer(
    row,
    tile_addresses,
    x,
    y,
    CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
    FILL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Return one layer's red, green and blue at the pixels (x, y), or its grey three times."""
    depth = _dot(row + 6, x, y)
    canvas_x, canvas_y = _dot(row, x, y) / depth, _dot(row + 3, x, y) / depth

    u, v = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    width, height = tl.full([BLOCK], 1, tl.float32), tl.full([BLOCK], 1, tl.float32)
    address = tl.zeros([BLOCK], tl.int64)
    for number in tl.static_range(TILES):
        tile = row + 9 + 10 * number
        inside = (depth > 0) & _is_inside(tile, canvas_x, canvas_y)
        u = tl.where(inside, canvas_x * tl.load(tile + 4) + tl.load(tile + 6), u)
        v = tl.where(inside, canvas_y * tl.load(tile + 5) + tl.load(tile + 7), v)
        width = tl.where(inside, tl.load(tile + 8), width)
        height = tl.where(inside, tl.load(tile + 9), height)
        address = tl.where(inside, tl.load(tile_addresses + number), address)

    u, v = _clamped(u, width - 1), _clamped(v, height - 1)
    left, top = u.to(tl.int32), v.to(tl.int32)
    across, down = u - left, v - top
    row_bytes = width.to(tl.int32) * CHANNELS
    source = address.to(tl.pointer_type(tl.uint8)) + (top * row_bytes + left * CHANNELS)
    # A neighbour with no weight may lie outside the image, so it is not read.
    right, below = tl.where(across > 0, CHANNELS, 0), tl.where(down > 0, row_bytes, 0)
    covered = address != 0

    blue = _bilinear(source, right, below, across, down, covered, FILL)
    red, green = blue, blue
    if CHANNELS == 3:
        green = _bilinear(source + 1, right, below, across, down, covered, FILL)
        red = _bilinear(source + 2, right, below, across, down, covered, FILL)
    return red, green, blue


@triton.jit
def _is_inside(rectangle, x, y):
    is_past_near = (x >= tl.load(rectangle)) & (y >= tl.load(rectangle + 1))
    return is_past_near & (x < tl.load(rectangle + 2)) & (y < tl.load(rectangle + 3))


@triton.jit
def _mixed(a, b, share_of_b):
    return a + (b - a) * share_of_b


@triton.jit
def _dot(matrix_row, x, y):
    return tl.load(matrix_row) * x + tl.load(matrix_row + 1) * y + tl.load(matrix_row + 2)


@triton.jit
def _clamped(values, highest):
    return tl.minimum(tl.maximum(values, 0.0), highest)


@triton.jit
def _bilinear(source, right, below, across, down, covered, FILL: tl.constexpr):
    top_left = tl.load(source, covered, FILL).to(tl.float32)
    top_right = tl.load(source + right, covered, FILL).to(tl.float32)
    bottom_left = tl.load(source + below, covered, FILL).to(tl.float32)
    bottom_right = tl.load(source + below + right, covered, FILL).to(tl.float32)
    top, bottom = _mixed(top_left, top_right, across), _mixed(bottom_left, bottom_right, across)
    return _mixed(top, bottom, down)


@triton.jit
def _recoloured(red, green, blue, gains):
    """The same steps as in `cpu_colour.py`, which explains them."""
    value = tl.maximum(red, tl.maximum(green, blue))
    chroma = value - tl.minimum(red, tl.minimum(green, blue))
    is_red, is_green = value == red, value == green
    lean = tl.where(is_red, green - blue, tl.where(is_green, blue - red, red - green))
    primary = tl.where(is_red, tl.where(green < blue, 6.0, 0.0), tl.where(is_green, 2.0, 4.0))
    hue = (primary + lean / tl.maximum(chroma, 1e-6)) * tl.load(gains)
    hue = tl.where(hue < 6, hue, hue - 6)
    new_value = tl.minimum(value * tl.load(gains + 2), 255.0)
    chroma = tl.minimum(chroma * tl.load(gains + 1), value) * new_value / tl.maximum(value, 1e-6)
    return (
        new_value - chroma * _clamped(tl.minimum(hue - 1, 5 - hue), 1.0),
        new_value - chroma * _clamped(tl.maximum(1 - hue, hue - 3), 1.0),
        new_value - chroma * _clamped(tl.maximum(3 - hue, hue - 5), 1.0),
    )


@triton.jit
def _store(target, values, exists):
    """Round to a whole level whatever the dtype, so that all dtypes show the same picture."""
    levels = (values + 0.5).to(tl.int32)
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, levels.to(tl.uint8), exists)
    else:
        tl.store(target, (levels.to(tl.float32) / 255).to(target.dtype.element_ty), exists)
