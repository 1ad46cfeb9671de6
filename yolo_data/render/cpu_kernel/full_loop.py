"""The CPU's pixel loop with all steps: distortion, smoothing, any bands, and floats as output."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import (
    Pointer,
    address_of,
    after,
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
    FIRST,
    INT_PAIR,
    MATRIX,
    SAMPLED,
    TAP,
    Matrix,
    Output,
    Places,
    Planes,
    Row,
    Scratch,
    Span,
    Triple,
    blocks_of,
    clear_rows,
    lines_in,
    pixels_at,
    places_in,
    row_in,
    store_pixels,
    vectors_of,
    write_out,
)
from yolo_data.render.cpu_kernel.cells import (
    Sample,
    Tables,
    draw_row,
    layer_of,
    sample_of,
    source_of,
    takes_upright_path,
)
from yolo_data.render.cpu_kernel.colour import NEUTRAL, distort, recolour
from yolo_data.render.cpu_kernel.sampling import (
    Bands,
    SourceImage,
    sample_bands,
    sample_upright,
    sample_warped,
)


class Extras(NamedTuple):
    distortions: np.ndarray  # The first three are as in a Scene.
    colour_maps: np.ndarray
    taps: np.ndarray
    bands: Bands
    mean_and_std: np.ndarray  # (2, C) float32 if the output is float32, and else (0, C)


class _Look(NamedTuple):
    """The Extras of one sample, with room to work in."""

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
def draw_with_extras(
    tables: Tables, stencils: np.ndarray | None, scratch: Scratch, out: Output, extras: Extras
) -> None:
    planes = Planes(scratch.planes, scratch.pitch, out.channels, out.width)
    clear_rows(scratch)
    for number in range(tables.sample_count):
        sample = sample_of(tables, stencils, number, scratch, out)
        look = _look_of(extras, number, sample, scratch)
        for y in range(out.height):
            draw_row(sample, stencils, y, (0, out.width), planes, scratch, _draw_cell, look)
            _finish_row(row_in(scratch, FIRST), y, sample, look, planes)
            write_out(planes, number, y, out)
    finish_streaming()


@jit.inlined
def _look_of(extras: Extras, number: int, sample: Sample, scratch: Scratch) -> _Look:
    places, sampled = places_in(scratch), row_in(scratch, SAMPLED)
    distortion_count, layer_count = extras.distortions.shape[1], extras.taps.shape[1]
    distortion = after(pointer_to(extras.distortions, types.float64), number * distortion_count)
    total, image_count = 0.0, 0
    if distortion_count and distortion[1] * distortion[4] != 1:
        for cell in range(sample.cell_count):
            if sample.addresses[cell]:
                source = source_of(sample, cell)
                total += mean_grey(source, extras.bands, distortion[0], places, sampled)
                image_count += 1
    return _Look(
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
def _draw_cell(
    sample: Sample, cell: int, y: int, span: Span, scratch: Scratch, row: Row, look: _Look
) -> None:
    source, matrix = source_of(sample, cell), sample.source_from_pixel[cell]
    places = places_in(scratch)
    taps = look.taps[layer_of(sample, cell)] if look.is_smoothed else (1, 1)
    is_plain = taps[0] * taps[1] == 1 and _is_plain_picture(source, look)
    if is_plain and takes_upright_path(sample, cell):
        sample_upright(
            source, matrix, y, span, places, lines_in(scratch, cell), NEUTRAL, look.sampled
        )
    else:
        _sample_averaged(source, matrix, y, span, places, taps, look)
    _place_span(look, span, row)


@jit.inlined
def _is_plain_picture(source: SourceImage, look: _Look) -> bool:
    return look.bands.size == 1 and look.bands.number == len(source.channels)


@jit.inlined
def _sample_averaged(
    source: SourceImage,
    matrix: Matrix,
    y: int,
    span: Span,
    places: Places,
    taps: tuple[int, int],
    look: _Look,
) -> None:
    """Put the mean of a grid of samples within each pixel into `look.sampled`."""
    total, count = look.sampled, taps[0] * taps[1]
    for tap in range(count):
        step = (tap % taps[0] + 0.5) / taps[0] - 0.5, (tap // taps[0] + 0.5) / taps[1] - 0.5
        shifted = _moved(matrix[0], step), _moved(matrix[1], step), _moved(matrix[2], step)
        row = look.tap_row if tap else total
        if _is_plain_picture(source, look):
            sample_warped(source, shifted, y, span, places, row)
        else:
            sample_bands(source, look.bands, shifted, y, span, places, row)
        if tap:
            scale = 1 / count if tap == count - 1 else 1.0
            for i in vectors_of(span, look.bands.number):
                total[i] = (total[i] + row[i]) * scale


@jit.inlined
def _moved(axis: Triple, step: tuple[float, float]) -> Triple:
    return axis[0], axis[1], axis[2] + step[0] * axis[0] + step[1] * axis[1]


@jit.inlined
def _place_span(look: _Look, span: Span, row: Row) -> None:
    """Distort a span of `look.sampled`, and copy it into `row`."""
    sampled, channels = look.sampled, look.bands.number
    if look.is_distorted:
        distort(sampled, channels, span, look.distortion, look.pivot)
    for block in blocks_of(span):
        is_inside = in_span(block, span)
        for i in range(block * channels, (block + 1) * channels):
            row[i] = where(is_inside, sampled[i], row[i])


@jit.inlined
def _finish_row(row: Row, y: int, sample: Sample, look: _Look, planes: Planes) -> None:
    """Recolour and paint a whole row, and store it in `planes` as bytes or floats."""
    channels, whole = planes.channels, (0, planes.width)
    recolour(row, channels, whole, sample.gains)
    _paint(row, channels, y, sample)
    if look.maps_colours:
        _map_colours(row, whole, look.colour_map[0])
    for channel in range(channels):
        plane, item = planes.address + channel * planes.pitch, channels - 1 - channel
        if not look.is_float:
            for block in blocks_of(whole):
                store(plane + block * LANES, to_bytes(row[block * channels + item]))
            continue
        mean, std = full(look.mean_and_std[channel]), full(look.mean_and_std[channels + channel])
        for block in blocks_of(whole):
            levels = row[block * channels + item]
            levels = levels - 0.5 if look.bands.size > 1 else to_floats(to_ints(levels))
            store(plane + block * VECTOR_BYTES, (clamped(levels, 255) / 255 - mean) / std)


@jit.inlined
def _paint(row: Row, channels: int, y: int, sample: Sample) -> None:
    for number in range(sample.patch_count):
        patch = sample.patches[number]
        span = patch[0], patch[2]
        if patch[1] <= y < patch[3] and span[0] < span[1]:
            for block in blocks_of(span):
                for channel in range(channels):
                    i = (block + 1) * channels - 1 - channel
                    row[i] = where(in_span(block, span), patch[4 + channel % 3] + 0.5, row[i])


@jit.inlined
def _map_colours(row: Row, span: Span, rgb_map: Matrix) -> None:
    to_red, to_green, to_blue = rgb_map
    if to_red[0] == to_green[1] == to_blue[2] == 1:
        return
    for block in blocks_of(span):
        blue, green, red = pixels_at(row, block)
        mapped = (
            red * to_blue[0] + green * to_blue[1] + blue * to_blue[2],
            red * to_green[0] + green * to_green[1] + blue * to_green[2],
            red * to_red[0] + green * to_red[1] + blue * to_red[2],
        )
        store_pixels(row, block, mapped)


@jit.inlined
def mean_grey(
    source: SourceImage, bands: Bands, brightness: float, places: Places, row: Row
) -> float:
    """Return an image's mean level once it is brightened. `places` and `row` are scratch."""
    across, down = source.width / PIVOT_GRID, source.height / PIVOT_GRID
    matrix = (across, 0.0, across / 2 - 0.5), (0.0, down, down / 2 - 0.5), (0.0, 0.0, 1.0)
    levels, total = pointer_to(address_of(row), types.float32), 0.0
    for y in range(PIVOT_GRID):
        sample_bands(source, bands, matrix, y, (0, PIVOT_GRID), places, row)
        for i in range(bands.number * PIVOT_GRID):
            share = LUMA[2 - i // LANES % 3] if bands.number == 3 else 1 / bands.number
            total += minimum(levels[i] * brightness, 255) * share
    return total / PIVOT_GRID**2
