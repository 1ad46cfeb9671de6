"""The GPU's fused kernel. For each output pixel: locate, sample, mix, paste, recolour, store."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl


@triton.jit
def draw_samples(
    # (B, ...) float32. A row is 3 gains, the mix, and whether it has patches. Then for each layer
    # a matrix, and each tile's window, scale, shift and size. Then the patches. Before its TILES,
    # a layer has a blank one, for the pixels that no other covers. Last come the pastes, which
    # are each a layer of one tile.
    table,
    # (B, ...) int64: of the sample's (C, H, W) output, and then of each tile's image. A paste has a
    # third, of its stencil, which is 0 if the sample does not have that paste.
    addresses,
    like_output,  # Only its dtype is used.
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHANNELS: tl.constexpr,
    LAYERS: tl.constexpr,
    TILES: tl.constexpr,
    PATCHES: tl.constexpr,
    PASTES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    programs_per_sample = (WIDTH * HEIGHT + BLOCK - 1) // BLOCK
    sample = tl.program_id(0) // programs_per_sample
    pixel = tl.program_id(0) % programs_per_sample * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % WIDTH).to(tl.float32), (pixel // WIDTH).to(tl.float32)
    layer_length = 9 + 10 * (1 + TILES)
    first_paste, first_address = 5 + LAYERS * layer_length + 7 * PATCHES, 1 + LAYERS * (1 + TILES)
    row = table + sample * (first_paste + 29 * PASTES)
    own_addresses = addresses + sample * (first_address + 3 * PASTES)
    exists = pixel < WIDTH * HEIGHT

    red, green, blue = _layer(row + 5, own_addresses + 1, x, y, CHANNELS, TILES, BLOCK)
    if LAYERS == 2:
        mix = tl.load(row + 3)
        if mix > 0:  # A program lies within one sample, so all its threads branch alike.
            second = row + 5 + layer_length
            r, g, b = _layer(second, own_addresses + 2 + TILES, x, y, CHANNELS, TILES, BLOCK)
            red, green, blue = _mixed(red, r, mix), _mixed(green, g, mix), _mixed(blue, b, mix)
    for paste in tl.static_range(PASTES):
        images = own_addresses + first_address + 3 * paste
        stencil = tl.load(images + 2)
        if stencil != 0:
            bit = pixel // WIDTH * ((WIDTH + 15) // 16 * 16) + pixel % WIDTH
            bits = tl.load(stencil.to(tl.pointer_type(tl.uint8)) + bit // 8, exists, 0)
            shows = (bits.to(tl.int32) >> bit % 8 & 1) != 0
            over = _layer(row + first_paste + 29 * paste, images, x, y, CHANNELS, 1, BLOCK)
            red, green = tl.where(shows, over[0], red), tl.where(shows, over[1], green)
            blue = tl.where(shows, over[2], blue)
    if CHANNELS == 1:
        red = tl.minimum(red * tl.load(row + 2), 255.0) + 0.5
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

    # Triton knows no alignment for an address from a table. If it did, it would widen the stores,
    # and pass every value through shared memory, between barriers, to line the pixels up for them.
    target = tl.load(own_addresses).to(tl.pointer_type(like_output.dtype.element_ty)) + pixel
    _store(target, red, exists)
    if CHANNELS == 3:
        _store(target + WIDTH * HEIGHT, green, exists)
        _store(target + 2 * WIDTH * HEIGHT, blue, exists)


@triton.jit
def _layer(
    row, tile_addresses, x, y, CHANNELS: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr
):
    """Return one layer's red, green and blue at the pixels (x, y), or its grey three times."""
    depth = _dot(row + 6, x, y)
    nearness = tl.where(depth > 0, 1 / depth, float("nan"))  # No tile lies behind the viewer.
    canvas_x, canvas_y = _dot(row, x, y) * nearness, _dot(row + 3, x, y) * nearness
    chosen = tl.zeros([BLOCK], tl.int32)
    for number in tl.static_range(1, 1 + TILES):
        chosen = tl.where(_is_inside(row + 9 + 10 * number, canvas_x, canvas_y), number, chosen)

    tile = row + 9 + 10 * chosen
    width, height = tl.load(tile + 8), tl.load(tile + 9)
    left, across = _split(canvas_x * tl.load(tile + 4) + tl.load(tile + 6), width)
    top, down = _split(canvas_y * tl.load(tile + 5) + tl.load(tile + 7), height)
    row_bytes = width.to(tl.int32) * CHANNELS
    image = tl.load(tile_addresses + chosen).to(tl.pointer_type(tl.uint8))
    upper = image + (top * row_bytes + left * CHANNELS)
    lower = upper + tl.where(down > 0, row_bytes, 0)  # Under the last row there is none.
    share = down.to(tl.float32) * (1 / 16384**2)  # It also undoes the scale of `_across`.

    blue = _bilinear(upper, lower, across, share, CHANNELS)
    red, green = blue, blue
    if CHANNELS == 3:
        green = _bilinear(upper + 1, lower + 1, across, share, CHANNELS)
        red = _bilinear(upper + 2, lower + 2, across, share, CHANNELS)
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
    return tl.load(matrix_row) * x + (tl.load(matrix_row + 1) * y + tl.load(matrix_row + 2))


@triton.jit
def _split(place, length):
    """Clamp a place to an image. Return its pixel, and the 16384ths of the way to the next."""
    inside = tl.where(place > 0, tl.minimum(place, length - 1), 0.0)  # A NaN becomes 0 too.
    fixed = (inside * 16384 + 0.5).to(tl.uint32)
    return (fixed >> 14).to(tl.int32), (fixed & 16383).to(tl.int32)


@triton.jit
def _bilinear(upper, lower, across, share, CHANNELS: tl.constexpr):
    top, bottom = _across(upper, across, CHANNELS), _across(lower, across, CHANNELS)
    return top * (1 / 16384 - share) + bottom * share


@triton.jit
def _across(source, across, CHANNELS: tl.constexpr):
    """Interpolate in integers, since a GPU turns a byte into a float at an eighth of its speed."""
    near, far = tl.load(source).to(tl.int32), tl.load(source + CHANNELS).to(tl.int32)
    return (near * (16384 - across) + far * across).to(tl.float32)


@triton.jit
def _recoloured(red, green, blue, gains):
    """The same steps as in `cpu_colour.py`, which explains them. It adds half a level, too."""
    value = tl.maximum(red, tl.maximum(green, blue)) + 1e-4
    chroma = value - tl.minimum(red, tl.minimum(green, blue))
    from_cyan = (value + chroma + (red - green - blue)) / chroma
    hue_gain = tl.load(gains)
    hue = from_cyan * tl.where(green < blue, hue_gain, -hue_gain) + 3 * (hue_gain - 1)
    hue = tl.where(hue < 3, hue, hue - 6)
    new_value = tl.minimum(value * tl.load(gains + 2), 255.0)
    chroma = tl.minimum(chroma * tl.load(gains + 1), value) * (new_value / value)
    top = new_value + 0.5 + chroma
    return (
        top - chroma * _fade(3 - tl.abs(hue)),
        top - chroma * _fade(tl.abs(hue + 1)),
        top - chroma * _fade(tl.abs(hue - 1)),
    )


@triton.jit
def _fade(way_from_primary):
    return tl.minimum(tl.maximum(way_from_primary, 1.0), 2.0)


@triton.jit
def _store(target, values, exists):
    """Cut to a whole level whatever the dtype, so that all dtypes show the same picture."""
    levels = values.to(tl.int32)
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, levels.to(tl.uint8), exists)
    else:
        tl.store(target, (levels.to(tl.float32) / 255).to(target.dtype.element_ty), exists)
