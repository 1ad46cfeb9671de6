"""Which pixels show a paste, and what that leaves of each object.

A sample's (K, H, pitch) stencils have a bit for each pixel, with the lowest bit first. No pixel is
set in two. An object keeps the pixels in which its own layer shows: 0 for the picture under the
pastes, and k + 1 for paste k.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.index import Index
from yolo_data.plan.labels.boxes import KeptBoxes
from yolo_data.plan.labels.outlines import Outlines
from yolo_data.plan.labels.polygons import NOWHERE, including, pixel_count, spans_of
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, Samples

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_COUNT, _LOWEST = _BITS.sum(axis=1, dtype=np.int64), _BITS.argmax(axis=1)
_HIGHEST = 7 - _BITS[:, ::-1].argmax(axis=1)
_MOST_COVER = 0.3  # Of another object's box, for a mirror image. Ultralytics has the same limit.
_GOLDEN_STEP = (5**0.5 - 1) / 2  # Its multiples spread evenly, so few objects get a fair share.


def blank_stencils(count: int, paste_count: int, size: tuple[int, int]) -> np.ndarray:
    """A row has whole pairs of bytes, since the CPU renderer takes 16 pixels at a time."""
    return np.zeros((count, paste_count, size[1], -(-size[0] // 16) * 2), np.uint8)


def draw_stencils(
    outlines: Outlines, owners: np.ndarray, paste: int, width: int, stencils: np.ndarray
) -> None:
    """Lay outlines over all that earlier pastes have drawn."""
    _draw(outlines.runs, outlines.rings, owners, paste, width, stencils)


def cover(
    outlines: Outlines, owners: np.ndarray, layers: np.ndarray, width: int, stencils: np.ndarray
) -> np.ndarray:
    """Shrink the bounds of objects in place, and return the share of its pixels that each keeps."""
    left = np.ones(len(owners))
    angles, bounds, _, runs, rings = outlines
    has_pastes = stencils.view(np.uint16).max(axis=(1, 2, 3), initial=0) > 0
    _cover(angles, bounds, runs, rings, owners, layers, width, stencils, has_pastes, left)
    return left


@jit.inlined
def shows(stencils: np.ndarray, layer: int, y: int, x: int) -> bool:
    return bool(_shown_bits(stencils, layer, y, x >> 3) >> (x & 7) & 1)


@jit.compiled
def _draw(
    runs: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    paste: int,
    width: int,
    stencils: np.ndarray,
) -> None:
    for row in range(len(owners)):
        own = stencils[owners[row]]
        spans = spans_of(rings[runs[row, 0] : runs[row, 1]], 1.0, width, own.shape[1])
        for i in range(len(spans)):
            y, x0, x1 = spans[i, 0], spans[i, 1], spans[i, 2]
            for byte in range(x0 >> 3, (x1 + 7) >> 3):
                bits = _span_bits(x0, x1, byte)
                own[paste, y, byte] |= bits
                for lower in range(paste):
                    own[lower, y, byte] &= ~bits


@jit.compiled
def _cover(
    angles: np.ndarray,
    bounds: np.ndarray,
    runs: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    layers: np.ndarray,
    width: int,
    stencils: np.ndarray,
    has_pastes: np.ndarray,
    left: np.ndarray,
) -> None:
    for row in range(len(owners)):
        if not has_pastes[owners[row]]:
            left[row] = layers[row] == 0
            continue
        own = stencils[owners[row]]
        spans = spans_of(rings[runs[row, 0] : runs[row, 1]], 1.0, width, own.shape[1])
        shown, kept, count = spans.copy(), 0, pixel_count(spans)
        for i in range(len(spans)):
            kept += _narrow(own, layers[row], shown[i])
        left[row] = kept / count if count else layers[row] == 0
        for direction in range(angles.shape[1] if 0 < kept < count else 0):
            before = _extents(spans, angles[row, direction])
            after, own_bounds = _extents(shown, angles[row, direction]), bounds[row, direction]
            for near in range(2):  # A side that has lost no pixel stays exact.
                if after[near] > before[near]:
                    own_bounds[near] = max(own_bounds[near], after[near] - 0.5)
                if after[near + 2] < before[near + 2]:
                    own_bounds[near + 2] = min(own_bounds[near + 2], after[near + 2] + 0.5)


@jit.inlined
def _narrow(stencils: np.ndarray, layer: int, span: np.ndarray) -> int:
    """Narrow a span to its first and last pixel that show, and count all that do."""
    y, x0, x1, count = span[0], span[1], span[2], 0
    span[2] = x0
    for byte in range(x0 >> 3, (x1 + 7) >> 3):
        bits = _shown_bits(stencils, layer, y, byte) & _span_bits(x0, x1, byte)
        if bits:
            span[1] = span[1] if count else 8 * byte + _LOWEST[bits]
            span[2] = 8 * byte + _HIGHEST[bits] + 1
            count += _COUNT[bits]
    return count


@jit.inlined
def _extents(spans: np.ndarray, angle: float) -> tuple[float, float, float, float]:
    found, cos, sin = NOWHERE, np.cos(angle), np.sin(angle)
    for i in range(len(spans)):
        if spans[i, 1] < spans[i, 2]:
            for x in (spans[i, 1] + 0.5, spans[i, 2] - 0.5):
                found = including(found, x, spans[i, 0] + 0.5, cos, sin)
    return found


@jit.inlined
def _shown_bits(stencils: np.ndarray, layer: int, y: int, byte: int) -> int:
    if layer:
        return int(np.int64(stencils[layer - 1, y, byte]))
    bits = 255
    for paste in range(len(stencils)):
        bits -= stencils[paste, y, byte]
    return bits


@jit.inlined
def _span_bits(x0: int, x1: int, byte: int) -> int:
    return (1 << min(x1 - 8 * byte, 8)) - (1 << max(x0 - 8 * byte, 0))


def chosen_objects(
    kept: KeptBoxes, layers: np.ndarray, samples: Samples, index: Index, recipe: Recipe
) -> np.ndarray:
    """Return a mask of the rows of `kept`, given the pasted layer that each lies in."""
    owners, is_offered = kept.owners, layers > bool(recipe.cutmix)
    numbers = kept.source_rows - index.box_offsets[samples.image_ids[owners, kept.cells]]
    draws = samples.pastes[owners, layers - 1, 4]
    if recipe.mirror_count:
        is_drawn = (draws / 2**CHOICE_BITS + numbers * _GOLDEN_STEP) % 1 < recipe.copy_paste
        is_chosen = is_offered & is_drawn
        _drop_covering_pastes(np.ascontiguousarray(kept.boxes), owners, layers == 0, is_chosen)
        return np.asarray(is_chosen)
    # Each of a donor's objects goes by the toss of a coin, and all do if that chooses none.
    is_chosen = is_offered & (draws.astype(np.int64) >> numbers % CHOICE_BITS & 1 == 1)
    has_none = np.bincount(owners[is_chosen], minlength=len(samples)) == 0
    return np.asarray(is_chosen | (is_offered & has_none[owners]))


@jit.compiled
def _drop_covering_pastes(
    boxes: np.ndarray, owners: np.ndarray, is_present: np.ndarray, is_chosen: np.ndarray
) -> None:
    """Take back each choice that would cover too much of a box that the sample already has."""
    for row in np.flatnonzero(is_chosen):
        for other in range(np.searchsorted(owners, owners[row]), row):
            covered = 1.0
            for axis in range(2):
                own, side = boxes[row, axis + 2], boxes[other, axis + 2]
                shared = (own + side) / 2 - abs(boxes[row, axis] - boxes[other, axis])
                covered *= max(min(shared, own, side), 0) / side
            if is_present[other] and covered >= _MOST_COVER:
                is_chosen[row] = False
