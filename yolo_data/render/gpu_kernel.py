"""The GPU's fused kernel. For each output pixel: locate, sample, mix, paste, recolour, store.

The colour steps are those of `cpu_kernel/colour.py`, which explains them.
"""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl


@triton.jit
def draw_samples(
    # (B, ...) float32. A row is 3 gains, the mix, and whether it has patches. Then for each layer
    # a matrix, and each cell's window, scale, shift and size. Then the patches. Before its CELLS,
    # a layer has a blank one, for the pixels that no other covers. Last come the pastes, which
    # are each a layer of one cell.
    table,
    # (B, ...) int64: of the sample's (C, H, W) output, and then of each cell's image. A paste has a
    # third, of its stencil, which is 0 if the sample does not have that paste.
    addresses,
    # Each of these four is None where it is not in use, and is then compiled out.
    distortions,  # (B, 6) float32: a Scene's, and then the pivot of contrast
    colour_maps,  # (B, 3, 3) float32
    taps,  # (B, LAYERS + PASTES, 2) int32
    mean_and_std,  # (2, C) float32
    like_output,  # Only its dtype is used.
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,  # The images' highest value. Above 255, they have 16 bits.
    LAYERS: tl.constexpr,
    CELLS: tl.constexpr,
    PATCHES: tl.constexpr,
    PASTES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program renders red, green and blue or, of any other image, one band as `red`."""
    programs_per_sample = (WIDTH * HEIGHT + BLOCK - 1) // BLOCK
    sample = tl.program_id(0) // programs_per_sample
    band = 0
    if CHANNELS != 3:
        band = tl.program_id(1)
    pixel = tl.program_id(0) % programs_per_sample * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % WIDTH).to(tl.float32), (pixel // WIDTH).to(tl.float32)
    layer_length = 9 + 10 * (1 + CELLS)
    first_paste, first_address = 5 + LAYERS * layer_length + 7 * PATCHES, 1 + LAYERS * (1 + CELLS)
    row = table + sample * (first_paste + 29 * PASTES)
    sample_addresses = addresses + sample * (first_address + 3 * PASTES)
    exists = pixel < WIDTH * HEIGHT
    if distortions is not None:
        distortions += sample * 6
    if taps is not None:
        taps += sample * 2 * (LAYERS + PASTES)

    red, green, blue = _layer(
        row + 5, sample_addresses + 1, x, y, band, distortions, taps, 0, CHANNELS, TOP, CELLS
    )
    if LAYERS == 2:
        mix = tl.load(row + 3)
        if mix > 0:  # A program lies within one sample, so all its threads branch alike.
            second, second_images = row + 5 + layer_length, sample_addresses + 2 + CELLS
            r, g, b = _layer(
                second, second_images, x, y, band, distortions, taps, 1, CHANNELS, TOP, CELLS
            )
            red, green, blue = _mixed(red, r, mix), _mixed(green, g, mix), _mixed(blue, b, mix)
    for paste in tl.static_range(PASTES):
        images = sample_addresses + first_address + 3 * paste
        stencil = tl.load(images + 2)
        if stencil != 0:
            bit = pixel // WIDTH * ((WIDTH + 15) // 16 * 16) + pixel % WIDTH
            bits = tl.load(stencil.to(tl.pointer_type(tl.uint8)) + bit // 8, exists, 0)
            shows = (bits.to(tl.int32) >> bit % 8 & 1) != 0
            paste_row = row + first_paste + 29 * paste
            r, g, b = _layer(
                paste_row, images, x, y, band, distortions, taps, LAYERS + paste, CHANNELS, TOP, 1
            )
            red, green = tl.where(shows, r, red), tl.where(shows, g, green)
            blue = tl.where(shows, b, blue)
    if CHANNELS == 3:
        red, green, blue = _recoloured(red, green, blue, row)
    else:
        red = tl.minimum(red * tl.load(row + 2), 255.0) + 0.5
    if PATCHES > 0:  # noqa: SIM102 (this is decided when compiling, and the next when running)
        if tl.load(row + 4) > 0:
            for number in range(PATCHES):
                patch = row + 5 + LAYERS * layer_length + 7 * number
                is_covered = _is_inside(patch, x, y)
                red = tl.where(is_covered, tl.load(patch + 4 + band % 3) + 0.5, red)
                green = tl.where(is_covered, tl.load(patch + 5) + 0.5, green)
                blue = tl.where(is_covered, tl.load(patch + 6) + 0.5, blue)
    if colour_maps is not None:
        red, green, blue = _mapped(red, green, blue, colour_maps + sample * 9)

    # Triton knows no alignment for an address from a table. If it did, it would widen the stores,
    # and pass every value through shared memory, between barriers, to line the pixels up for them.
    target = tl.load(sample_addresses).to(tl.pointer_type(like_output.dtype.element_ty)) + pixel
    _store(target, red, exists, band, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)
    if CHANNELS == 3:
        _store(target, green, exists, 1, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)
        _store(target, blue, exists, 2, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)


@triton.jit
def measure_pivots(
    images,  # (B, CELLS, 3) int64: an address or 0, a width and a height
    distortions,  # (B, 6) float32, whose last column gets the mean grey of each sample's images
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,
    CELLS: tl.constexpr,
    GRID: tl.constexpr,
):
    distortion, point = distortions + 6 * tl.program_id(0), tl.arange(0, GRID * GRID)
    x, y = (point % GRID + 0.5) / GRID, (point // GRID + 0.5) / GRID
    brightness, total, count = tl.load(distortion), tl.zeros([GRID * GRID], tl.float32), 0
    for cell in range(CELLS):
        image = images + 3 * (tl.program_id(0) * CELLS + cell)
        address = tl.load(image)
        if address != 0:
            width, height = tl.load(image + 1).to(tl.float32), tl.load(image + 2).to(tl.float32)
            u, v = x * width - 0.5, y * height - 0.5
            for band in range(1 if CHANNELS == 3 else CHANNELS):
                r, g, b = _sampled(address, width, height, u, v, band, CHANNELS, TOP)
                r, g = tl.minimum(r * brightness, 255.0), tl.minimum(g * brightness, 255.0)
                total += _grey(r, g, tl.minimum(b * brightness, 255.0))
                count += 1
    tl.store(distortion + 5, tl.sum(total) / (tl.maximum(count, 1) * GRID * GRID))


@triton.jit
def _layer(
    row,
    cell_addresses,
    x,
    y,
    band,
    distortion,
    taps,
    layer,
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,
    CELLS: tl.constexpr,
):
    """Return one layer's red, green and blue at the pixels (x, y), or one band three times."""
    canvas_x, canvas_y = _on_canvas(row, x, y)
    chosen = tl.zeros(x.shape, tl.int32)
    for number in tl.static_range(1, 1 + CELLS):
        chosen = tl.where(_is_inside(row + 9 + 10 * number, canvas_x, canvas_y), number, chosen)

    cell, image = row + 9 + 10 * chosen, tl.load(cell_addresses + chosen)
    if taps is None:
        red, green, blue = _cell_levels(cell, image, canvas_x, canvas_y, band, CHANNELS, TOP)
    else:
        across, down = tl.load(taps + 2 * layer), tl.load(taps + 2 * layer + 1)
        red = tl.zeros(x.shape, tl.float32)
        green, blue, tap, share = red, red, 0, 1 / (across * down).to(tl.float32)
        while tap < across * down:
            tap_x, tap_y = _on_canvas(
                row,
                x + ((tap % across + 0.5) / across - 0.5),
                y + ((tap // across + 0.5) / down - 0.5),
            )
            r, g, b = _cell_levels(cell, image, tap_x, tap_y, band, CHANNELS, TOP)
            red, green, blue, tap = red + r * share, green + g * share, blue + b * share, tap + 1
    if distortion is not None:
        r, g, b = _distorted(red, green, blue, distortion, CHANNELS)
        is_image = chosen > 0
        red, green = tl.where(is_image, r, red), tl.where(is_image, g, green)
        blue = tl.where(is_image, b, blue)
    return red, green, blue


@triton.jit
def _on_canvas(matrix, x, y):
    depth = _dot(matrix + 6, x, y)
    inverse_depth = tl.where(depth > 0, 1 / depth, float("nan"))  # No cell lies behind the viewer.
    return _dot(matrix, x, y) * inverse_depth, _dot(matrix + 3, x, y) * inverse_depth


@triton.jit
def _cell_levels(cell, image, canvas_x, canvas_y, band, CHANNELS: tl.constexpr, TOP: tl.constexpr):
    u = canvas_x * tl.load(cell + 4) + tl.load(cell + 6)
    v = canvas_y * tl.load(cell + 5) + tl.load(cell + 7)
    return _sampled(image, tl.load(cell + 8), tl.load(cell + 9), u, v, band, CHANNELS, TOP)


@triton.jit
def _is_inside(rectangle, x, y):
    is_past_start = (x >= tl.load(rectangle)) & (y >= tl.load(rectangle + 1))
    return is_past_start & (x < tl.load(rectangle + 2)) & (y < tl.load(rectangle + 3))


@triton.jit
def _mixed(a, b, share_of_b):
    return a + (b - a) * share_of_b


@triton.jit
def _dot(matrix_row, x, y):
    return tl.load(matrix_row) * x + (tl.load(matrix_row + 1) * y + tl.load(matrix_row + 2))


@triton.jit
def _store(
    target,
    values,
    exists,
    channel,
    mean_and_std,
    PLANE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,
):
    """Cut 8-bit images to a whole level whatever the dtype, so that all show the same picture."""
    target += channel * PLANE
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, values.to(tl.int32).to(tl.uint8), exists)
    else:
        if TOP > 255:
            fractions = tl.minimum(tl.maximum(values - 0.5, 0.0), 255.0) / 255
        else:
            fractions = values.to(tl.int32).to(tl.float32) / 255
        if mean_and_std is not None:
            mean, std = tl.load(mean_and_std + channel), tl.load(mean_and_std + CHANNELS + channel)
            fractions = (fractions - mean) / std
        tl.store(target, fractions.to(target.dtype.element_ty), exists)


@triton.jit
def _sampled(address, width, height, u, v, band, CHANNELS: tl.constexpr, TOP: tl.constexpr):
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
def _split(coordinate, length):
    """Clamp a coordinate to an image. Return its pixel, and its fraction in 16384ths."""
    inside = tl.where(coordinate > 0, tl.minimum(coordinate, length - 1), 0.0)  # NaN gives 0 too.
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


@triton.jit
def _recoloured(red, green, blue, gains):
    """Apply the HSV gains, and add half a level."""
    hue, chroma, value = _hsv(red, green, blue)
    hue_gain = tl.load(gains)
    new_value = tl.minimum(value * tl.load(gains + 2), 255.0)
    chroma = tl.minimum(chroma * tl.load(gains + 1), value) * (new_value / value)
    return _rgb(hue * hue_gain + 3 * (hue_gain - 1), chroma, new_value + 0.5)


@triton.jit
def _distorted(red, green, blue, distortion, CHANNELS: tl.constexpr):
    brightness, pivot = tl.load(distortion), tl.load(distortion + 5)
    red, green = tl.minimum(red * brightness, 255.0), tl.minimum(green * brightness, 255.0)
    blue = tl.minimum(blue * brightness, 255.0)
    red, green, blue = _stretched(red, green, blue, pivot, tl.load(distortion + 1))
    if CHANNELS == 3:
        red, green, blue = _stretched(
            red, green, blue, _grey(red, green, blue), tl.load(distortion + 2)
        )
        hue, chroma, value = _hsv(red, green, blue)
        shift = tl.load(distortion + 3)
        red, green, blue = _rgb(hue + 6 * tl.where(shift < 0, shift + 1, shift), chroma, value)
    return _stretched(red, green, blue, pivot, tl.load(distortion + 4))


@triton.jit
def _mapped(red, green, blue, matrix):
    return (
        red * tl.load(matrix) + green * tl.load(matrix + 1) + blue * tl.load(matrix + 2),
        red * tl.load(matrix + 3) + green * tl.load(matrix + 4) + blue * tl.load(matrix + 5),
        red * tl.load(matrix + 6) + green * tl.load(matrix + 7) + blue * tl.load(matrix + 8),
    )


@triton.jit
def _grey(red, green, blue):
    return 0.299 * red + 0.587 * green + 0.114 * blue


@triton.jit
def _stretched(red, green, blue, grey, factor):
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
def _fade(from_primary):
    return tl.minimum(tl.maximum(from_primary, 1.0), 2.0)
