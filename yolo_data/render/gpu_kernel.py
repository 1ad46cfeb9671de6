"""The GPU's fused kernel. For each output pixel: locate, sample, mix, paste, recolour, store."""

# mypy: ignore-errors
# Triton compiles these functions from their source, and gives annotations a meaning of its own.

import triton
import triton.language as tl

from yolo_data.render.gpu_colour import distorted, mapped, recoloured
from yolo_data.render.gpu_sampling import sampled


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
    TILES: tl.constexpr,
    PATCHES: tl.constexpr,
    PASTES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program draws red, green and blue. Of other images, it draws one band, as `red`."""
    programs_per_sample = (WIDTH * HEIGHT + BLOCK - 1) // BLOCK
    sample = tl.program_id(0) // programs_per_sample
    band = 0
    if CHANNELS != 3:
        band = tl.program_id(1)
    pixel = tl.program_id(0) % programs_per_sample * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % WIDTH).to(tl.float32), (pixel // WIDTH).to(tl.float32)
    layer_length = 9 + 10 * (1 + TILES)
    first_paste, first_address = 5 + LAYERS * layer_length + 7 * PATCHES, 1 + LAYERS * (1 + TILES)
    row = table + sample * (first_paste + 29 * PASTES)
    own_addresses = addresses + sample * (first_address + 3 * PASTES)
    exists = pixel < WIDTH * HEIGHT
    if distortions is not None:
        distortions += sample * 6
    if taps is not None:
        taps += sample * 2 * (LAYERS + PASTES)

    red, green, blue = _layer(
        row + 5, own_addresses + 1, x, y, band, distortions, taps, 0, CHANNELS, TOP, TILES
    )
    if LAYERS == 2:
        mix = tl.load(row + 3)
        if mix > 0:  # A program lies within one sample, so all its threads branch alike.
            second, its_images = row + 5 + layer_length, own_addresses + 2 + TILES
            r, g, b = _layer(
                second, its_images, x, y, band, distortions, taps, 1, CHANNELS, TOP, TILES
            )
            red, green, blue = _mixed(red, r, mix), _mixed(green, g, mix), _mixed(blue, b, mix)
    for paste in tl.static_range(PASTES):
        images = own_addresses + first_address + 3 * paste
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
        red, green, blue = recoloured(red, green, blue, row)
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
        red, green, blue = mapped(red, green, blue, colour_maps + sample * 9)

    # Triton knows no alignment for an address from a table. If it did, it would widen the stores,
    # and pass every value through shared memory, between barriers, to line the pixels up for them.
    target = tl.load(own_addresses).to(tl.pointer_type(like_output.dtype.element_ty)) + pixel
    _store(target, red, exists, band, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)
    if CHANNELS == 3:
        _store(target, green, exists, 1, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)
        _store(target, blue, exists, 2, mean_and_std, WIDTH * HEIGHT, CHANNELS, TOP)


@triton.jit
def _layer(
    row,
    tile_addresses,
    x,
    y,
    band,
    distortion,
    taps,
    layer,
    CHANNELS: tl.constexpr,
    TOP: tl.constexpr,
    TILES: tl.constexpr,
):
    """Return one layer's red, green and blue at the pixels (x, y), or one band three times."""
    canvas_x, canvas_y = _on_canvas(row, x, y)
    chosen = tl.zeros(x.shape, tl.int32)
    for number in tl.static_range(1, 1 + TILES):
        chosen = tl.where(_is_inside(row + 9 + 10 * number, canvas_x, canvas_y), number, chosen)

    tile, image = row + 9 + 10 * chosen, tl.load(tile_addresses + chosen)
    if taps is None:
        red, green, blue = _at(tile, image, canvas_x, canvas_y, band, CHANNELS, TOP)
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
            r, g, b = _at(tile, image, tap_x, tap_y, band, CHANNELS, TOP)
            red, green, blue, tap = red + r * share, green + g * share, blue + b * share, tap + 1
    if distortion is not None:
        r, g, b = distorted(red, green, blue, distortion, CHANNELS)
        is_image = chosen > 0
        red, green = tl.where(is_image, r, red), tl.where(is_image, g, green)
        blue = tl.where(is_image, b, blue)
    return red, green, blue


@triton.jit
def _on_canvas(matrix, x, y):
    depth = _dot(matrix + 6, x, y)
    nearness = tl.where(depth > 0, 1 / depth, float("nan"))  # No tile lies behind the viewer.
    return _dot(matrix, x, y) * nearness, _dot(matrix + 3, x, y) * nearness


@triton.jit
def _at(tile, image, canvas_x, canvas_y, band, CHANNELS: tl.constexpr, TOP: tl.constexpr):
    u = canvas_x * tl.load(tile + 4) + tl.load(tile + 6)
    v = canvas_y * tl.load(tile + 5) + tl.load(tile + 7)
    return sampled(image, tl.load(tile + 8), tl.load(tile + 9), u, v, band, CHANNELS, TOP)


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
