"""What the CPU renderer works out about a sample and its tiles, before it draws the first row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.devices.simd.memory import Pointer, after, pointer_to
from yolo_data.devices.simd.vectors import full, maximum, minimum
from yolo_data.render.cpu_colour import Gains
from yolo_data.render.cpu_pasting import find_pasted_spans, stencil_of
from yolo_data.render.cpu_rows import Output
from yolo_data.render.cpu_sampling import SourceImage
from yolo_data.render.cpu_scratch import BLANK, Scratch, row_in
from yolo_data.render.cpu_spans import INT_PAIR, MATRIX, QUADRUPLE, TRIPLE, composed, find_spans
from yolo_data.render.cpu_upright import NO_ROW, is_upright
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
    tile_count: int
    paste_count: int
    patch_count: int
    # Those of a grey or BGR picture. A tuple's length is part of its type, so LLVM unrolls loops.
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
    lengths = (scene.canvas_from_pixel, scene.addresses, scene.stencils, scene.patches)
    counts = [len(scene.mix), *(table.shape[1] for table in lengths)]
    return arrays, Tables._make([*(each.ctypes.data for each in arrays), *counts, channels, fill])


class Sample(NamedTuple):
    """Its tiles are those of each mixed layer in turn, and then one for each paste."""

    number: int
    tile_count: int
    per_layer: int
    first_paste: int
    height: int
    source_from_pixel: Pointer  # A Matrix for each tile.
    spans: Pointer  # For each tile and then each row, the Span that it covers.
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
    count, layer_count = tables.tile_count, tables.layer_count
    first_tile, first_paste = number * count, count - tables.paste_count
    matrices, spans = pointer_to(scratch.matrices, MATRIX), pointer_to(scratch.spans, INT_PAIR)
    sample = Sample(
        number,
        count,
        first_paste // (layer_count - tables.paste_count),
        first_paste,
        out.height,
        matrices,
        spans,
        after(pointer_to(tables.source_wh, INT_PAIR), first_tile),
        after(pointer_to(tables.addresses, types.int64), first_tile),
        tables.channels,
        pointer_to(tables.mix, types.float64)[number],
        pointer_to(tables.gains, TRIPLE)[number],
        after(pointer_to(tables.patches, _PATCH), number * tables.patch_count),
        tables.patch_count,
    )
    canvas_from_pixel = after(pointer_to(tables.canvas_from_pixel, MATRIX), number * layer_count)
    source_from_canvas = after(pointer_to(tables.source_from_canvas, QUADRUPLE), first_tile)
    windows = after(pointer_to(tables.windows, QUADRUPLE), first_tile)
    for tile in range(count):
        matrix, tile_spans = (
            canvas_from_pixel[layer_of(sample, tile)],
            after(spans, tile * out.height),
        )
        matrices[tile] = composed(source_from_canvas[tile], matrix)
        pointer_to(scratch.line_numbers, INT_PAIR)[tile] = NO_ROW, NO_ROW
        if tile < first_paste:
            find_spans(matrix, windows[tile], out.width, out.height, tile_spans)
        elif stencils is not None:
            stencil = stencil_of(stencils, number, tile - first_paste, 0)
            find_pasted_spans(stencil, out.width, out.height, tile_spans)
    blank = row_in(scratch, BLANK)
    for channel in range(out.channels):
        blank[channel] = full(tables.fill)
    return sample


@jit.inlined
def layer_of(sample: Sample, tile: int) -> int:
    pastes_before = maximum(tile - sample.first_paste, 0)
    return minimum(tile, sample.first_paste) // sample.per_layer + pastes_before


@jit.inlined
def source_of(sample: Sample, tile: int) -> SourceImage:
    width, height = sample.source_wh[tile]
    return SourceImage(sample.addresses[tile], width, height, sample.channels)


@jit.inlined
def takes_upright_path(sample: Sample, tile: int) -> bool:
    """A paste cannot, since its spans differ from row to row."""
    return tile < sample.first_paste and is_upright(sample.source_from_pixel[tile])
