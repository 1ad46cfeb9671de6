"""The CPU's fused pixel loop: locate, sample, mix, paste, recolour and store, row by row.

A row's intermediate values stay in the L1 cache, and each output byte is written to memory once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import LANES, full, load, store, store_bytes, to_bytes
from yolo_data.render.cpu_colour import Gains, is_neutral, store_span
from yolo_data.render.cpu_extras import (
    Extras,
    SampleExtras,
    finish_row,
    is_plain_picture,
    look_of,
    place_span,
    sample_averaged,
    taps_of,
)
from yolo_data.render.cpu_pasting import find_pasted_spans, paste_span
from yolo_data.render.cpu_sampling import Places, SourceImage, sample_warped
from yolo_data.render.cpu_spans import compose, find_spans
from yolo_data.render.cpu_upright import (
    LONGEST_STEP,
    Lines,
    copy_span,
    is_upright,
    is_whole_shift,
    sample_upright,
)


class _Tiles(NamedTuple):
    """The T tiles of one sample."""

    source_from_pixel: np.ndarray  # (T, 3, 3) float64
    spans: np.ndarray  # (T, H, 2) int64, the columns that each covers in each row
    source_wh: np.ndarray
    addresses: np.ndarray
    stencils: np.ndarray  # (K, H, pitch) uint8, for the last K tiles
    per_layer: int
    channels: tuple[int, ...]


class _Scratch(NamedTuple):
    rows: np.ndarray  # (2, C * pitch) float32: for each layer, a row with a plane for each channel
    planes: np.ndarray
    # The fields of Places, and then of Lines, for each tile.
    pixels: np.ndarray
    across: np.ndarray
    down: np.ndarray
    resampled: np.ndarray
    line_rows: np.ndarray
    columns: np.ndarray
    group_starts: np.ndarray
    neighbours: np.ndarray


@jit.compiled
def draw_samples(
    canvas_from_pixel: np.ndarray,
    mix: np.ndarray,
    gains: np.ndarray,
    patches: np.ndarray,
    windows: np.ndarray,
    source_from_canvas: np.ndarray,
    source_wh: np.ndarray,
    addresses: np.ndarray,
    stencils: np.ndarray,
    extras: Extras | None,
    channels: tuple[int, ...],
    fill: int,
    width: int,
    out: np.ndarray,
) -> None:
    """Draw the tables of a Scene into the bytes of contiguous (B, C, H, W) `out`.

    `channels` numbers those of a grey or BGR picture. A tuple's length is part of its type, which
    lets LLVM unroll the loops over them. The READ_PAST_END bytes after each image must be readable.
    """
    count, (band_count, height) = windows.shape[1], out.shape[1:3]
    pitch = (width + 2 * LANES - 1) // LANES * LANES  # A last vector may run past the row's end.
    scratch = _Scratch(
        rows=np.empty((2, band_count * pitch), np.float32),
        planes=np.empty((len(channels), LONGEST_STEP * pitch + LANES), np.uint8),
        pixels=np.empty((count, pitch), np.int32),
        across=np.empty((count, pitch), np.int32),
        down=np.empty((count, pitch), np.float32),
        resampled=np.empty((count, 2, len(channels) * pitch), np.float32),
        line_rows=np.empty((count, 2), np.int64),
        columns=np.empty((count, 2), np.int64),
        group_starts=np.empty((count, pitch), np.uint32),
        neighbours=np.empty((count, 2 * pitch), np.uint8),
    )
    first_paste, mixed_layers = (
        count - stencils.shape[1],
        canvas_from_pixel.shape[1] - stencils.shape[1],
    )
    per_layer = first_paste // mixed_layers
    matrices, spans = np.empty((count, 3, 3)), np.empty((count, height, 2), np.int64)
    for sample in range(len(out)):
        for tile in range(count):
            paste = tile - first_paste
            matrix = canvas_from_pixel[
                sample, tile // per_layer if paste < 0 else mixed_layers + paste
            ]
            compose(source_from_canvas[sample, tile], matrix, matrices[tile])
            if paste < 0:
                find_spans(matrix, windows[sample, tile], width, spans[tile])
            else:
                find_pasted_spans(stencils[sample, paste], width, spans[tile])
        tiles = _Tiles(
            matrices,
            spans,
            source_wh[sample],
            addresses[sample],
            stencils[sample],
            per_layer,
            channels,
        )
        own_gains = (gains[sample, 0], gains[sample, 1], gains[sample, 2])
        scratch.line_rows[:] = -1
        if extras is None:
            if count == 1 and is_neutral(own_gains) and is_whole_shift(matrices[0]):
                _copy_sample(tiles, fill, out[sample])
            else:
                _draw_sample(tiles, mix[sample], own_gains, None, fill, width, scratch, out[sample])
            _paint(patches[sample], out[sample])
        else:
            look = look_of(extras, sample, tiles.source_wh, tiles.addresses, patches[sample], pitch)
            _draw_sample(tiles, mix[sample], own_gains, look, fill, width, scratch, out[sample])


@jit.inlined
def _copy_sample(tiles: _Tiles, fill: int, out: np.ndarray) -> None:
    for y in range(out.shape[1]):
        span = (tiles.spans[0, y, 0], tiles.spans[0, y, 1])
        copy_span(_source(tiles, 0), tiles.source_from_pixel[0], y, span, out)
        _fill_beside(span, fill, out, y)


@jit.inlined
def _draw_sample(
    tiles: _Tiles,
    mix: float,
    gains: Gains,
    look: SampleExtras | None,
    fill: int,
    width: int,
    scratch: _Scratch,
    out: np.ndarray,
) -> None:
    layer_count, first, second = 2 if mix > 0 else 1, scratch.rows[0], scratch.rows[1]
    pastes = range(len(tiles.spans) - len(tiles.stencils), len(tiles.spans))
    for y in range(out.shape[1]):
        # Only the part of a row from its first image to its last is worked on.
        start, stop, covered = width, 0, 0
        for tile in range(layer_count * tiles.per_layer):
            left, right = tiles.spans[tile, y, 0], tiles.spans[tile, y, 1]
            if left < right:
                start, stop, covered = min(start, left), max(stop, right), covered + right - left
        for tile in pastes:
            left, right = tiles.spans[tile, y, 0], tiles.spans[tile, y, 1]
            if left < right:
                start, stop = min(start, left), max(stop, right)
        if look is not None:
            start, stop = 0, width
        span = (start, max(start, stop))
        for layer in range(layer_count):
            if layer_count == 2 or covered < stop - start:
                for x in range(0, len(first), LANES):
                    store(scratch.rows[layer], x, full(fill))
            for tile in range(layer * tiles.per_layer, (layer + 1) * tiles.per_layer):
                if tiles.spans[tile, y, 0] >= tiles.spans[tile, y, 1]:
                    continue
                if look is None:
                    _sample_tile(tiles, tile, y, scratch, scratch.rows[layer])
                else:
                    _sample_with_look(tiles, tile, y, scratch, look, scratch.rows[layer])
        if layer_count == 2:
            for x in range(0, len(first), LANES):
                store(first, x, load(first, x) + (load(second, x) - load(first, x)) * mix)
        for tile in pastes:
            pasted = (tiles.spans[tile, y, 0], tiles.spans[tile, y, 1])
            if pasted[0] < pasted[1]:
                if look is None:
                    source, places = _source(tiles, tile), _places(scratch, tile)
                    sample_warped(source, tiles.source_from_pixel[tile], y, pasted, places, second)
                else:
                    _sample_with_look(tiles, tile, y, scratch, look, second)
                paste_span(tiles.stencils[tile - pastes.start, y], pasted, len(out), second, first)
        if look is None:
            store_span(first, span, gains, out, y)
            _fill_beside(span, fill * gains[2], out, y)  # Grey has no hue or saturation.
        else:
            finish_row(first, width, gains, look, out, y)


@jit.inlined
def _sample_tile(tiles: _Tiles, tile: int, y: int, scratch: _Scratch, row: np.ndarray) -> None:
    source, matrix = _source(tiles, tile), tiles.source_from_pixel[tile]
    span, pitch = (tiles.spans[tile, y, 0], tiles.spans[tile, y, 1]), scratch.pixels.shape[1]
    places = _places(scratch, tile)
    # Sampling writes whole vectors. Putting back what follows the span is cheaper than masking.
    last = (len(tiles.channels) - 1) * pitch
    kept = load(row, span[1]), load(row, span[1] + last // 2), load(row, span[1] + last)
    if is_upright(matrix):
        sample_upright(source, matrix, y, span, places, _lines(scratch, tile), scratch.planes, row)
    else:
        sample_warped(source, matrix, y, span, places, row)
    for channel in range(len(tiles.channels)):
        store(row, span[1] + channel * pitch, kept[channel])


@jit.inlined
def _sample_with_look(
    tiles: _Tiles, tile: int, y: int, scratch: _Scratch, look: SampleExtras, row: np.ndarray
) -> None:
    source, matrix = _source(tiles, tile), tiles.source_from_pixel[tile]
    span, places = (tiles.spans[tile, y, 0], tiles.spans[tile, y, 1]), _places(scratch, tile)
    from_end = tile - len(tiles.spans)
    is_paste = -from_end <= len(tiles.stencils)  # Its spans differ from row to row.
    taps = taps_of(look, from_end if is_paste else tile // tiles.per_layer)
    if taps == (1, 1) and is_plain_picture(source, look) and is_upright(matrix) and not is_paste:
        lines = _lines(scratch, tile)
        sample_upright(source, matrix, y, span, places, lines, scratch.planes, look.rows[0])
    else:
        sample_averaged(source, matrix, y, span, places, taps, look)
    place_span(look, span, row)


@jit.inlined
def _lines(scratch: _Scratch, tile: int) -> Lines:
    return Lines(
        scratch.resampled[tile],
        scratch.line_rows[tile],
        scratch.columns[tile],
        scratch.group_starts[tile],
        scratch.neighbours[tile],
    )


@jit.inlined
def _places(scratch: _Scratch, tile: int) -> Places:
    return Places(scratch.pixels[tile], scratch.across[tile], scratch.down[tile])


@jit.inlined
def _source(tiles: _Tiles, tile: int) -> SourceImage:
    width, height = tiles.source_wh[tile, 0], tiles.source_wh[tile, 1]
    return SourceImage(tiles.addresses[tile], width, height, tiles.channels)


@jit.inlined
def _fill_beside(span: tuple[int, int], level: float, out: np.ndarray, y: int) -> None:
    levels = to_bytes(full(level + 0.5))
    for channel in range(len(out)):
        for start, stop in ((0, span[0]), (span[1], out.shape[2])):
            for x in range(start, stop, LANES):
                store_bytes(out[channel, y], x, levels, stop - x)


@jit.inlined
def _paint(patches: np.ndarray, out: np.ndarray) -> None:
    for patch in patches:
        for channel in range(len(out)):
            for y in range(patch[1], patch[3]):
                out[channel, y, patch[0] : patch[2]] = patch[4 + channel]
