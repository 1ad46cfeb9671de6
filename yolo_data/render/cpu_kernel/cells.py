"""Where a sample's cells lie in each row of the output, and how they are combined there."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, after, pointer_to
from yolo_data.devices.simd.vectors import (
    LANES,
    ceiling,
    full,
    lanes_with_bit,
    maximum,
    minimum,
    where,
)
from yolo_data.render.cpu_kernel.buffers import (
    BLANK,
    FIRST,
    INT_PAIR,
    MATRIX,
    QUADRUPLE,
    SECOND,
    TRIPLE,
    Matrix,
    Output,
    Planes,
    Quadruple,
    Row,
    Scratch,
    Span,
    Triple,
    chunks_of,
    fill_row,
    row_in,
    vectors_of,
)
from yolo_data.render.cpu_kernel.colour import Gains
from yolo_data.render.cpu_kernel.sampling import NO_ROW, SourceImage, is_upright
from yolo_data.render.scene import Scene

_PATCH = types.UniTuple(types.int64, 7)


class Tables(NamedTuple):
    """The addresses and sizes of those tables of a Scene that every recipe has."""

    canvas_from_pixel: int
    mix: int
    gains: int
    windows: int
    source_from_canvas: int
    patches: int
    source_wh: int
    addresses: int  # READ_PAST_END readable bytes must follow each image.
    sample_count: int
    layer_count: int
    cell_count: int
    paste_count: int
    patch_count: int
    # (0,) or (0, 1, 2). A tuple's length is part of its type, so LLVM unrolls loops over it.
    channels: tuple[int, ...]
    fill: int


def tables_of(
    scene: Scene, channels: tuple[int, ...], fill: int
) -> tuple[list[np.ndarray], Tables]:
    """Return arrays in just the form that a kernel reads. The Tables are valid while they live."""
    floats = (
        scene.canvas_from_pixel,
        scene.mix,
        scene.gains,
        scene.windows,
        scene.source_from_canvas,
    )
    ints = scene.patches, scene.source_wh, scene.addresses
    arrays: list[np.ndarray] = [np.ascontiguousarray(table, np.float64) for table in floats]
    arrays += [np.ascontiguousarray(table, np.int64) for table in ints]
    sample_count, layer_count = scene.canvas_from_pixel.shape[:2]
    cell_count, paste_count = scene.addresses.shape[1], scene.stencils.shape[1]
    counts = [sample_count, layer_count, cell_count, paste_count, scene.patches.shape[1]]
    return arrays, Tables._make([*(each.ctypes.data for each in arrays), *counts, channels, fill])


class Sample(NamedTuple):
    """One sample, ready for its rows. The mixed layers' cells come first, and then the pastes."""

    number: int
    cell_count: int
    per_layer: int
    first_paste: int
    height: int
    source_from_pixel: Pointer  # A Matrix for each cell.
    spans: Pointer  # For each cell and then each row, the Span that it covers.
    source_wh: Pointer
    addresses: Pointer
    channels: tuple[int, ...]
    mix: float
    gains: Gains
    patches: Pointer
    patch_count: int


@jit.inlined
def sample_of(
    tables: Tables, stencils: np.ndarray | None, number: int, scratch: Scratch, out: Output
) -> Sample:
    """Look up one sample of the tables, and work out its matrices and spans in the scratch."""
    count, layer_count = tables.cell_count, tables.layer_count
    first_cell, first_paste = number * count, count - tables.paste_count
    matrices, spans = pointer_to(scratch.matrices, MATRIX), pointer_to(scratch.spans, INT_PAIR)
    sample = Sample(
        number,
        count,
        first_paste // (layer_count - tables.paste_count),
        first_paste,
        out.height,
        matrices,
        spans,
        after(pointer_to(tables.source_wh, INT_PAIR), first_cell),
        after(pointer_to(tables.addresses, types.int64), first_cell),
        tables.channels,
        pointer_to(tables.mix, types.float64)[number],
        pointer_to(tables.gains, TRIPLE)[number],
        after(pointer_to(tables.patches, _PATCH), number * tables.patch_count),
        tables.patch_count,
    )
    canvas_from_pixel = after(pointer_to(tables.canvas_from_pixel, MATRIX), number * layer_count)
    source_from_canvas = after(pointer_to(tables.source_from_canvas, QUADRUPLE), first_cell)
    windows = after(pointer_to(tables.windows, QUADRUPLE), first_cell)
    for cell in range(count):
        matrix = canvas_from_pixel[layer_of(sample, cell)]
        cell_spans = after(spans, cell * out.height)
        matrices[cell] = _composed(source_from_canvas[cell], matrix)
        pointer_to(scratch.row_numbers, INT_PAIR)[cell] = NO_ROW, NO_ROW
        if cell < first_paste:
            _find_spans(matrix, windows[cell], out.width, out.height, cell_spans)
        elif stencils is not None:
            stencil = _stencil_of(stencils, number, cell - first_paste, 0)
            _find_pasted_spans(stencil, out.width, out.height, cell_spans)
    blank = row_in(scratch, BLANK)
    for channel in range(out.channels):
        blank[channel] = full(tables.fill)
    return sample


@jit.inlined
def layer_of(sample: Sample, cell: int) -> int:
    pastes_before = maximum(cell - sample.first_paste, 0)
    return minimum(cell, sample.first_paste) // sample.per_layer + pastes_before


@jit.inlined
def source_of(sample: Sample, cell: int) -> SourceImage:
    width, height = sample.source_wh[cell]
    return SourceImage(sample.addresses[cell], width, height, sample.channels)


@jit.inlined
def takes_upright_path(sample: Sample, cell: int) -> bool:
    """A paste never takes that path, since its spans differ from row to row."""
    return cell < sample.first_paste and is_upright(sample.source_from_pixel[cell])


@jit.inlined
def render_row(
    sample: Sample,
    stencils: np.ndarray | None,
    y: int,
    wanted: Span,
    planes: Planes,
    scratch: Scratch,
    render_cell: Callable[..., None],
    colouring: Any,
) -> Span:
    """Render into the scratch's first row, and return the span that holds `wanted` and all images.

    `render_cell` renders one cell's span into a row, and changes no other pixel. It is handed
    `colouring`, which says what else to do to the cell's pixels.
    """
    layer_count, channels = 2 if sample.mix > 0 else 1, planes.channels
    (start, stop), covered = wanted, 0
    for cell in range(sample.cell_count):
        left, right = sample.spans[cell * sample.height + y]
        is_mixed = cell < layer_count * sample.per_layer
        if left < right and (is_mixed or cell >= sample.first_paste):
            start, stop = minimum(start, left), maximum(stop, right)
            if is_mixed:
                covered += right - left
    if start >= stop:
        return 0, 0
    rendered, first, second = (start, stop), row_in(scratch, FIRST), row_in(scratch, SECOND)
    for layer in range(layer_count):
        row = second if layer else first
        if layer_count == 2 or covered < stop - start:
            fill_row(row, channels, rendered, row_in(scratch, BLANK))
        for cell in range(layer * sample.per_layer, (layer + 1) * sample.per_layer):
            span = sample.spans[cell * sample.height + y]
            if span[0] < span[1]:
                render_cell(sample, cell, y, span, scratch, row, colouring)
    if layer_count == 2:
        for i in vectors_of(rendered, channels):
            first[i] = first[i] + (second[i] - first[i]) * sample.mix
    if stencils is not None:
        for cell in range(sample.first_paste, sample.cell_count):
            span = sample.spans[cell * sample.height + y]
            if span[0] < span[1]:
                render_cell(sample, cell, y, span, scratch, second, colouring)
                bits = _stencil_of(stencils, sample.number, cell - sample.first_paste, y)
                _paste_span(bits, span, channels, second, first)
    return rendered


@jit.inlined
def _find_spans(matrix: Matrix, window: Quadruple, width: int, height: int, spans: Pointer) -> None:
    """Fill `spans` with the range of columns in each row that `matrix` maps into `window`.

    Two cells that share an edge compute the same column for it, so no pixel falls between them.
    """
    (across, down, depths), (x0, y0, x1, y1) = matrix, window
    widest = np.float64(width) if x0 < x1 and y0 < y1 else 0.0
    for y in range(height):
        start, stop = _within_edge((0.0, widest), across, depths, y, x0, True)
        start, stop = _within_edge((start, stop), down, depths, y, y0, True)
        start, stop = _within_edge((start, stop), across, depths, y, x1, False)
        start, stop = _within_edge((start, stop), down, depths, y, y1, False)
        spans[y] = (np.int64(start), np.int64(stop)) if start < stop else (0, 0)


@jit.inlined
def _within_edge(
    span: tuple[float, float], axis: Triple, depths: Triple, y: int, edge: float, is_low_edge: bool
) -> tuple[float, float]:
    """Return the part of a span that lies within one edge of a window."""
    start, stop = span
    # A pixel is past the edge where slope * x + level >= 0.
    slope = axis[0] - edge * depths[0]
    level = axis[1] * y + axis[2] - edge * (depths[1] * y + depths[2])
    if slope == 0:
        return start, stop if (level >= 0) == is_low_edge else 0.0
    column = ceiling(-level / slope)
    if (slope > 0) == is_low_edge:
        return maximum(column, start), stop
    return start, minimum(column, stop)


@jit.inlined
def _composed(source_from_canvas: Quadruple, canvas_from_pixel: Matrix) -> Matrix:
    """Return the matrix from an output pixel to its cell's image."""
    scale_x, scale_y, shift_x, shift_y = source_from_canvas
    across, down, depths = canvas_from_pixel
    return (
        _scaled(across, scale_x, shift_x, depths),
        _scaled(down, scale_y, shift_y, depths),
        depths,
    )


@jit.inlined
def _scaled(axis: Triple, scale: float, shift: float, depths: Triple) -> Triple:
    return (
        scale * axis[0] + shift * depths[0],
        scale * axis[1] + shift * depths[1],
        scale * axis[2] + shift * depths[2],
    )


@jit.inlined
def _stencil_of(stencils: np.ndarray, sample: int, paste: int, y: int) -> Pointer:
    """Return one of a Scene's stencils from row `y` on. It has a uint16 for each chunk."""
    _, paste_count, height, pitch = stencils.shape
    row = (sample * paste_count + paste) * height + y
    return after(pointer_to(stencils, types.uint16), row * pitch // 2)


@jit.inlined
def _find_pasted_spans(stencil: Pointer, width: int, height: int, spans: Pointer) -> None:
    """Fill `spans` with the range of chunks in each row that have any bit."""
    chunk_count = (width + LANES - 1) // LANES
    for y in range(height):
        bits, first, stop = after(stencil, y * chunk_count), np.int64(0), chunk_count
        while first < stop and not bits[first]:
            first += 1
        while first < stop and not bits[stop - 1]:
            stop -= 1
        spans[y] = first * LANES, minimum(stop * LANES, width)


@jit.inlined
def _paste_span(bits: Pointer, span: Span, channels: int, pasted: Row, row: Row) -> None:
    for chunk in chunks_of(span):
        is_pasted = lanes_with_bit(bits[chunk])
        for i in range(chunk * channels, (chunk + 1) * channels):
            row[i] = where(is_pasted, pasted[i], row[i])
