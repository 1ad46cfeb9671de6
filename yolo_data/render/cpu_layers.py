"""Putting one row of a sample together from its tiles, layers and pastes."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.vectors import maximum, minimum
from yolo_data.render.cpu_pasting import paste_span, stencil_of
from yolo_data.render.cpu_rows import Planes, Span, fill_row, vectors_of
from yolo_data.render.cpu_scratch import BLANK, FIRST, SECOND, Scratch, row_in
from yolo_data.render.cpu_tiles import Sample


@jit.inlined
def draw_row(
    sample: Sample,
    stencils: np.ndarray | None,
    y: int,
    wanted: Span,
    planes: Planes,
    scratch: Scratch,
    draw_tile: Callable[..., None],
    colouring: Any,
) -> Span:
    """Draw into the scratch's first row, and return the span that holds `wanted` and all images.

    `draw_tile` draws one tile's span into a row, and changes no other pixel. It is handed
    `colouring`, which says what else to do to the tile's pixels.
    """
    layer_count, channels = 2 if sample.mix > 0 else 1, planes.channels
    (start, stop), covered = wanted, 0
    for tile in range(sample.tile_count):
        left, right = sample.spans[tile * sample.height + y]
        is_mixed = tile < layer_count * sample.per_layer
        if left < right and (is_mixed or tile >= sample.first_paste):
            start, stop = minimum(start, left), maximum(stop, right)
            covered += right - left if is_mixed else 0
    if start >= stop:
        return 0, 0
    drawn, first, second = (start, stop), row_in(scratch, FIRST), row_in(scratch, SECOND)
    for layer in range(layer_count):
        row = second if layer else first
        if layer_count == 2 or covered < stop - start:
            fill_row(row, channels, drawn, row_in(scratch, BLANK))
        for tile in range(layer * sample.per_layer, (layer + 1) * sample.per_layer):
            span = sample.spans[tile * sample.height + y]
            if span[0] < span[1]:
                draw_tile(sample, tile, y, span, scratch, row, colouring)
    if layer_count == 2:
        for i in vectors_of(drawn, channels):
            first[i] = first[i] + (second[i] - first[i]) * sample.mix
    if stencils is not None:
        for tile in range(sample.first_paste, sample.tile_count):
            span = sample.spans[tile * sample.height + y]
            if span[0] < span[1]:
                draw_tile(sample, tile, y, span, scratch, second, colouring)
                bits = stencil_of(stencils, sample.number, tile - sample.first_paste, y)
                paste_span(bits, span, channels, second, first)
    return drawn
