"""The loop for 8-bit grey or RGB images: locate, sample, mix, paste, recolour and store."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import fill_bytes, finish_streaming
from yolo_data.devices.simd.vectors import LANES, in_span, minimum, where
from yolo_data.render.cpu_kernel.buffers import (
    BLANK,
    FIRST,
    KEPT,
    Output,
    Planes,
    Row,
    Scratch,
    Span,
    clear_rows,
    fill_beside,
    lookups_in,
    row_in,
    upright_cache_in,
    write_out,
)
from yolo_data.render.cpu_kernel.cells import (
    Sample,
    Tables,
    render_row,
    sample_of,
    source_of,
    takes_upright_path,
)
from yolo_data.render.cpu_kernel.colour import (
    NEUTRAL,
    Gains,
    is_neutral,
    needs_hsv,
    store_span,
    to_hsv,
)
from yolo_data.render.cpu_kernel.sampling import (
    copy_span,
    is_whole_shift,
    sample_upright,
    sample_warped,
)


@jit.compiled
def render_basic(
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
                    sample, stencils, y, no_span, planes, scratch, _render_cell, cell_gains
                )
                store_span(first, span, gains, is_hsv, planes)
            fill_beside(planes, span, background)
            _paint_patches(planes, y, sample)
            write_out(planes, number, y, out)
    finish_streaming()


@jit.inlined
def _render_cell(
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
        sample_upright(
            source, matrix, y, span, lookups, upright_cache_in(scratch, cell), gains, row
        )
    else:
        sample_warped(source, matrix, y, span, lookups, row)
        if needs_hsv(step, gains):
            to_hsv(row, span, gains)
    for channel in range(step):
        i, j = head * step + channel, tail * step + channel
        row[i] = where(in_span(head, span), row[i], kept[channel])
        row[j] = where(in_span(tail, span), row[j], kept[step + channel])


@jit.inlined
def _paint_patches(planes: Planes, y: int, sample: Sample) -> None:
    for number in range(sample.patch_count):
        patch = sample.patches[number]
        if patch[1] <= y < patch[3] and patch[0] < patch[2]:
            for channel in range(planes.channels):
                start = planes.address + channel * planes.pitch + patch[0]
                fill_bytes(start, patch[4 + channel], patch[2] - patch[0])
