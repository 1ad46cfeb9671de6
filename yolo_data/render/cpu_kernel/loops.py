"""The two loops over a scene's samples, and the choice between them.

The basic loop is for 8-bit grey or RGB images: locate, sample, mix, paste, recolour and store. The
full loop adds distortion, smoothing, any bands, and floats as output. With two loops, the usual
recipe need not compile the steps that it does not use.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    Pointer,
    address_of,
    after,
    fill_bytes,
    finish_streaming,
    pointer_to,
    store,
)
from yolo_data.devices.simd.vectors import (
    LANES,
    VECTOR_BYTES,
    clamped,
    full,
    in_span,
    minimum,
    to_bytes,
    to_floats,
    to_ints,
    where,
)
from yolo_data.layout.levels import LUMA, PIVOT_GRID
from yolo_data.render.cpu_kernel.buffers import (
    BLANK,
    FIRST,
    INT_PAIR,
    KEPT,
    MATRIX,
    SAMPLED,
    TAP,
    Lookups,
    Matrix,
    Output,
    Planes,
    Row,
    Scratch,
    Span,
    Triple,
    chunks_of,
    clear_rows,
    fill_beside,
    lookups_in,
    new_scratch,
    pixels_at,
    row_in,
    store_pixels,
    upright_cache_in,
    vectors_of,
    write_out,
)
from yolo_data.render.cpu_kernel.cells import (
    Sample,
    Tables,
    layer_of,
    render_row,
    sample_of,
    source_of,
    tables_of,
    takes_upright_path,
)
from yolo_data.render.cpu_kernel.colour import (
    NEUTRAL,
    Gains,
    distort,
    is_neutral,
    needs_hsv,
    recolour,
    store_span,
    to_hsv,
)
from yolo_data.render.cpu_kernel.sampling import (
    Bands,
    SourceImage,
    copy_span,
    is_whole_shift,
    sample_bands,
    sample_upright,
    sample_warped,
)
from yolo_data.render.scene import Scene


class Extras(NamedTuple):
    """The arguments for the steps that the basic loop lacks."""

    distortions: np.ndarray  # The first three are as in a Scene.
    colour_maps: np.ndarray
    taps: np.ndarray
    bands: Bands
    mean_and_std: np.ndarray  # (2, C) float32 if the output is float32, and else (0, C)


def render_scene(
    scene: Scene, extras: Extras | None, channels: tuple[int, ...], fill: int, out: np.ndarray
) -> None:
    """Render into contiguous (B, C, H, W) `out`, with the loop that has just the steps needed."""
    assert out.flags.c_contiguous and len(out) == len(scene.mix)
    _, band_count, height, width = out.shape
    output = Output(out.ctypes.data, band_count, height, width, width * out.itemsize)
    # The loops get only addresses. These two variables keep the memory alive meanwhile.
    _memory, scratch = new_scratch(scene.addresses.shape[1], out.shape[1:])
    _arrays, tables = tables_of(scene, channels, fill)
    # Given None, a loop is compiled without pasting.
    stencils = np.ascontiguousarray(scene.stencils) if scene.stencils.size else None
    if extras is None:
        _render_basic(tables, stencils, scratch, output)
    else:
        _render_full(tables, stencils, scratch, output, extras)


@jit.compiled
def _render_basic(
    tables: Tables, stencils: np.ndarray | None, scratch: Scratch, out: Output
) -> None:
    planes = Planes(scratch.planes, scratch.pitch, len(tables.channels), out.width)
    first, no_span = row_in(scratch, FIRST), (out.width, 0)
    clear_rows(scratch)
    for number in range(tables.sample_count):
        sample = sample_of(tables, stencils, number, scratch, out)
        gains, matrix = sample.gains, sample.source_from_pixel[0]
        is_copy = sample.cell_count == 1 and is_neutral(gains) and is_whole_shift(matrix)
        # Unless layers are blended, each cell can go to HSV as it is sampled, which is faster.
        is_hsv = needs_hsv(planes.channels, gains) and sample.mix == 0
        cell_gains = gains if is_hsv else NEUTRAL
        if is_hsv:
            to_hsv(row_in(scratch, BLANK), (0, LANES), gains)
        # Grey has no hue or saturation.
        background = minimum(np.int64(np.float32(tables.fill * gains[2] + 0.5)), 255)
        for y in range(out.height):
            if is_copy:
                span = sample.spans[y]
                copy_span(source_of(sample, 0), matrix, y, span, planes)
            else:
                span = render_row(
                    sample, stencils, y, no_span, planes, scratch, _render_basic_cell, cell_gains
                )
                store_span(first, span, gains, is_hsv, planes)
            fill_beside(planes, span, background)
            _paint_patches_on_bytes(planes, y, sample)
            write_out(planes, number, y, out)
    finish_streaming()


@jit.inlined
def _render_basic_cell(
    sample: Sample, cell: int, y: int, span: Span, scratch: Scratch, row: Row, gains: Gains
) -> None:
    """Sample one cell's span into `row`, and leave the pixels beside it as they are.

    Sampling writes whole chunks. To restore the two end chunks costs less than to mask each chunk.
    """
    source, matrix = source_of(sample, cell), sample.source_from_pixel[cell]
    lookups, kept, step = lookups_in(scratch), row_in(scratch, KEPT), len(sample.channels)
    head, tail = span[0] // LANES, (span[1] - 1) // LANES
    for channel in range(step):
        kept[channel], kept[step + channel] = row[head * step + channel], row[tail * step + channel]
    if takes_upright_path(sample, cell):
        cache = upright_cache_in(scratch, cell)
        sample_upright(source, matrix, y, span, lookups, cache, gains, row)
    else:
        sample_warped(source, matrix, y, span, lookups, row)
        if needs_hsv(step, gains):
            to_hsv(row, span, gains)
    for channel in range(step):
        i, j = head * step + channel, tail * step + channel
        row[i] = where(in_span(head, span), row[i], kept[channel])
        row[j] = where(in_span(tail, span), row[j], kept[step + channel])


@jit.inlined
def _paint_patches_on_bytes(planes: Planes, y: int, sample: Sample) -> None:
    for number in range(sample.patch_count):
        patch = sample.patches[number]
        if patch[1] <= y < patch[3] and patch[0] < patch[2]:
            for channel in range(planes.channels):
                start = planes.address + channel * planes.pitch + patch[0]
                fill_bytes(start, patch[4 + channel], patch[2] - patch[0])


class _Effects(NamedTuple):
    """The Extras of one sample, and two rows of scratch."""

    is_distorted: bool
    distortion: Pointer
    pivot: float  # The grey that contrast leaves as it is.
    maps_colours: bool
    colour_map: Pointer
    is_smoothed: bool
    taps: Pointer  # For each layer.
    bands: Bands
    is_float: bool
    mean_and_std: Pointer
    sampled: Row
    tap_row: Row


@jit.compiled
def _render_full(
    tables: Tables, stencils: np.ndarray | None, scratch: Scratch, out: Output, extras: Extras
) -> None:
    planes = Planes(scratch.planes, scratch.pitch, out.channels, out.width)
    whole = (0, out.width)
    clear_rows(scratch)
    for number in range(tables.sample_count):
        sample = sample_of(tables, stencils, number, scratch, out)
        effects = _effects_of(extras, number, sample, scratch)
        for y in range(out.height):
            render_row(sample, stencils, y, whole, planes, scratch, _render_full_cell, effects)
            _finish_row(row_in(scratch, FIRST), y, sample, effects, planes)
            write_out(planes, number, y, out)
    finish_streaming()


@jit.inlined
def _effects_of(extras: Extras, number: int, sample: Sample, scratch: Scratch) -> _Effects:
    lookups, sampled = lookups_in(scratch), row_in(scratch, SAMPLED)
    distortion_count, layer_count = extras.distortions.shape[1], extras.taps.shape[1]
    distortion = after(pointer_to(extras.distortions, types.float64), number * distortion_count)
    total, image_count = 0.0, 0
    if distortion_count and distortion[1] * distortion[4] != 1:
        for cell in range(sample.cell_count):
            if sample.addresses[cell]:
                source = source_of(sample, cell)
                total += _mean_grey(source, extras.bands, distortion[0], lookups, sampled)
                image_count += 1
    return _Effects(
        distortion_count > 0,
        distortion,
        total / image_count if image_count else 0.0,
        extras.colour_maps.shape[1] > 0,
        after(pointer_to(extras.colour_maps, MATRIX), number),
        layer_count > 0,
        after(pointer_to(extras.taps, INT_PAIR), number * layer_count),
        extras.bands,
        len(extras.mean_and_std) > 0,
        pointer_to(extras.mean_and_std, types.float32),
        sampled,
        row_in(scratch, TAP),
    )


@jit.inlined
def _render_full_cell(
    sample: Sample, cell: int, y: int, span: Span, scratch: Scratch, row: Row, effects: _Effects
) -> None:
    """Sample and distort one cell's span into `row`, and leave the pixels beside it as they are."""
    source, matrix = source_of(sample, cell), sample.source_from_pixel[cell]
    lookups = lookups_in(scratch)
    taps = effects.taps[layer_of(sample, cell)] if effects.is_smoothed else (1, 1)
    is_plain = taps[0] * taps[1] == 1 and _is_8_bit_grey_or_rgb(source, effects)
    if is_plain and takes_upright_path(sample, cell):
        cache = upright_cache_in(scratch, cell)
        sample_upright(source, matrix, y, span, lookups, cache, NEUTRAL, effects.sampled)
    else:
        _sample_averaged(source, matrix, y, span, lookups, taps, effects)
    _copy_distorted(effects, span, row)


@jit.inlined
def _is_8_bit_grey_or_rgb(source: SourceImage, effects: _Effects) -> bool:
    return effects.bands.size == 1 and effects.bands.number == len(source.channels)


@jit.inlined
def _sample_averaged(
    source: SourceImage,
    matrix: Matrix,
    y: int,
    span: Span,
    lookups: Lookups,
    taps: tuple[int, int],
    effects: _Effects,
) -> None:
    """Average a grid of taps within each pixel, into `effects.sampled`."""
    total, count = effects.sampled, taps[0] * taps[1]
    for tap in range(count):
        step = (tap % taps[0] + 0.5) / taps[0] - 0.5, (tap // taps[0] + 0.5) / taps[1] - 0.5
        shifted = _moved(matrix[0], step), _moved(matrix[1], step), _moved(matrix[2], step)
        row = effects.tap_row if tap else total
        if _is_8_bit_grey_or_rgb(source, effects):
            sample_warped(source, shifted, y, span, lookups, row)
        else:
            sample_bands(source, effects.bands, shifted, y, span, lookups, row)
        if tap:
            scale = 1 / count if tap == count - 1 else 1.0
            for i in vectors_of(span, effects.bands.number):
                total[i] = (total[i] + row[i]) * scale


@jit.inlined
def _moved(axis: Triple, step: tuple[float, float]) -> Triple:
    return axis[0], axis[1], axis[2] + step[0] * axis[0] + step[1] * axis[1]


@jit.inlined
def _copy_distorted(effects: _Effects, span: Span, row: Row) -> None:
    """Distort a span of `effects.sampled`, and copy it into `row`."""
    sampled, channels = effects.sampled, effects.bands.number
    if effects.is_distorted:
        distort(sampled, channels, span, effects.distortion, effects.pivot)
    for chunk in chunks_of(span):
        is_inside = in_span(chunk, span)
        for i in range(chunk * channels, (chunk + 1) * channels):
            row[i] = where(is_inside, sampled[i], row[i])


@jit.inlined
def _finish_row(row: Row, y: int, sample: Sample, effects: _Effects, planes: Planes) -> None:
    """Recolour and paint a whole row, and store it in `planes` as bytes or floats."""
    channels, whole = planes.channels, (0, planes.width)
    recolour(row, channels, whole, sample.gains)
    _paint_patches(row, channels, y, sample)
    if effects.maps_colours:
        _map_colours(row, whole, effects.colour_map[0])
    for channel in range(channels):
        plane, item = planes.address + channel * planes.pitch, channels - 1 - channel
        if not effects.is_float:
            for chunk in chunks_of(whole):
                store(plane + chunk * LANES, to_bytes(row[chunk * channels + item]))
            continue
        mean = full(effects.mean_and_std[channel])
        std = full(effects.mean_and_std[channels + channel])
        for chunk in chunks_of(whole):
            levels = row[chunk * channels + item]
            # An 8-bit image is cut to whole levels, so that every dtype shows the same picture.
            levels = levels - 0.5 if effects.bands.size > 1 else to_floats(to_ints(levels))
            store(plane + chunk * VECTOR_BYTES, (clamped(levels, 255) / 255 - mean) / std)


@jit.inlined
def _paint_patches(row: Row, channels: int, y: int, sample: Sample) -> None:
    for number in range(sample.patch_count):
        patch = sample.patches[number]
        span = patch[0], patch[2]
        if patch[1] <= y < patch[3] and span[0] < span[1]:
            for chunk in chunks_of(span):
                for channel in range(channels):
                    i = (chunk + 1) * channels - 1 - channel
                    row[i] = where(in_span(chunk, span), patch[4 + channel % 3] + 0.5, row[i])


@jit.inlined
def _map_colours(row: Row, span: Span, rgb_map: Matrix) -> None:
    to_red, to_green, to_blue = rgb_map
    if to_red[0] == 1 and to_green[1] == 1 and to_blue[2] == 1:
        return
    for chunk in chunks_of(span):
        blue, green, red = pixels_at(row, chunk)
        mapped = (
            red * to_blue[0] + green * to_blue[1] + blue * to_blue[2],
            red * to_green[0] + green * to_green[1] + blue * to_green[2],
            red * to_red[0] + green * to_red[1] + blue * to_red[2],
        )
        store_pixels(row, chunk, mapped)


@jit.inlined
def _mean_grey(
    source: SourceImage, bands: Bands, brightness: float, lookups: Lookups, row: Row
) -> float:
    """Return an image's mean level once it is brightened. `lookups` and `row` are scratch."""
    across, down = source.width / PIVOT_GRID, source.height / PIVOT_GRID
    matrix = (across, 0.0, across / 2 - 0.5), (0.0, down, down / 2 - 0.5), (0.0, 0.0, 1.0)
    levels, total = pointer_to(address_of(row), types.float32), 0.0
    for y in range(PIVOT_GRID):
        sample_bands(source, bands, matrix, y, (0, PIVOT_GRID), lookups, row)
        for i in range(bands.number * PIVOT_GRID):
            share = LUMA[2 - i // LANES % 3] if bands.number == 3 else 1 / bands.number
            total += minimum(levels[i] * brightness, 255) * share
    return total / PIVOT_GRID**2
