"""Pastes: which objects copy-paste takes, which pixels show them, and what they cover.

A stencil is a binary mask of the pixels in which a paste shows. A sample's (K, H, pitch) stencils
have a bit for each pixel, with the lowest bit first. No pixel is set in two. An object keeps the
pixels in which its layer shows: layer 0 is the picture under the pastes, and k + 1 is paste k.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.index import Index
from yolo_data.plan.labels.boxes import KeptBoxes
from yolo_data.plan.labels.outlines import Outlines
from yolo_data.plan.labels.polygons import EMPTY_EXTENTS, including, pixel_count, spans_of
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, Samples

# For each value of a byte: its bits, how many are set, and the lowest and highest of those.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_COUNT, _LOWEST = _BITS.sum(axis=1, dtype=np.int64), _BITS.argmax(axis=1)
_HIGHEST = 7 - _BITS[:, ::-1].argmax(axis=1)
_MOST_COVER = 0.3  # The share of a box that a mirrored object may cover, as in Ultralytics.
_GOLDEN_STEP = (5**0.5 - 1) / 2  # Its multiples spread evenly, so few objects get a fair share.


def blank_stencils(count: int, paste_count: int, size: tuple[int, int]) -> np.ndarray:
    """A row has whole pairs of bytes, since the CPU renderer takes 16 pixels at a time."""
    return np.zeros((count, paste_count, size[1], -(-size[0] // 16) * 2), np.uint8)


def chosen_objects(
    kept: KeptBoxes, layers: np.ndarray, samples: Samples, index: Index, recipe: Recipe
) -> np.ndarray:
    """Return a mask of the objects that copy-paste takes, given the layer that each lies in."""
    owners = kept.owners
    is_offered = layers > (1 if recipe.cutmix else 0)
    in_image = kept.source_rows - index.box_offsets[samples.image_ids[owners, kept.cells]]
    random_bits = samples.pastes[owners, layers - 1, 4]
    if recipe.mirror_count:
        uniform = (random_bits / 2**CHOICE_BITS + in_image * _GOLDEN_STEP) % 1
        is_chosen = is_offered & (uniform < recipe.copy_paste)
        _drop_covering_pastes(np.ascontiguousarray(kept.boxes), owners, layers == 0, is_chosen)
        return np.asarray(is_chosen)
    # One bit decides on each of the pasted image's objects. If that chooses none, all are taken.
    bits = (random_bits.astype(np.int64) >> (in_image % CHOICE_BITS)) & 1
    is_chosen = is_offered & (bits == 1)
    has_none = np.bincount(owners[is_chosen], minlength=len(samples)) == 0
    return np.asarray(is_chosen | (is_offered & has_none[owners]))


def cover_objects(
    outlines: Outlines, owners: np.ndarray, layers: np.ndarray, width: int, stencils: np.ndarray
) -> np.ndarray:
    """Shrink the bounds of objects in place, and return the share of its pixels that each keeps."""
    shares = np.ones(len(owners))
    angles, bounds, _, ring_ranges, rings = outlines
    has_pastes = stencils.view(np.uint16).max(axis=(1, 2, 3), initial=0) > 0
    _cover(angles, bounds, ring_ranges, rings, owners, layers, width, stencils, has_pastes, shares)
    return shares


@jit.inlined
def shows(stencils: np.ndarray, layer: int, y: int, x: int) -> bool:
    """Say whether a layer shows in a pixel of one sample."""
    return bool(_shown_bits(stencils, layer, y, x >> 3) >> (x & 7) & 1)


@jit.compiled
def fill_stencils(
    ring_ranges: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    paste: int,
    width: int,
    stencils: np.ndarray,
) -> None:
    """Set the outlines' pixels in one paste's stencils, and clear them in those of earlier ones."""
    for row in range(len(owners)):
        sample_stencils = stencils[owners[row]]
        outline = rings[ring_ranges[row, 0] : ring_ranges[row, 1]]
        spans = spans_of(outline, 1.0, width, stencils.shape[2])
        for i in range(len(spans)):
            y, x0, x1 = spans[i, 0], spans[i, 1], spans[i, 2]
            for byte in range(x0 >> 3, (x1 + 7) >> 3):
                bits = _span_bits(x0, x1, byte)
                sample_stencils[paste, y, byte] |= bits
                for lower in range(paste):
                    sample_stencils[lower, y, byte] &= ~bits


@jit.compiled
def _cover(
    angles: np.ndarray,
    bounds: np.ndarray,
    ring_ranges: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    layers: np.ndarray,
    width: int,
    stencils: np.ndarray,
    has_pastes: np.ndarray,
    shares: np.ndarray,
) -> None:
    for row in range(len(owners)):
        if not has_pastes[owners[row]]:
            shares[row] = 1 if layers[row] == 0 else 0
            continue
        sample_stencils = stencils[owners[row]]
        outline = rings[ring_ranges[row, 0] : ring_ranges[row, 1]]
        spans = spans_of(outline, 1.0, width, stencils.shape[2])
        shown, kept, count = spans.copy(), 0, pixel_count(spans)
        for i in range(len(spans)):
            kept += _narrow(sample_stencils, layers[row], shown[i])
        if count:
            shares[row] = kept / count
        else:  # The object is too small to hold a pixel's centre.
            shares[row] = 1 if layers[row] == 0 else 0
        if kept == 0 or kept == count:
            continue
        for direction in range(angles.shape[1]):
            before = _extents(spans, angles[row, direction])
            after, exact = _extents(shown, angles[row, direction]), bounds[row, direction]
            for axis in range(2):  # A side that has lost no pixel stays exact.
                if after[axis] > before[axis]:
                    exact[axis] = max(exact[axis], after[axis] - 0.5)
                if after[axis + 2] < before[axis + 2]:
                    exact[axis + 2] = min(exact[axis + 2], after[axis + 2] + 0.5)


@jit.inlined
def _narrow(stencils: np.ndarray, layer: int, span: np.ndarray) -> int:
    """Narrow a span to its first and last pixel that show, and count all that do."""
    y, x0, x1, count = span[0], span[1], span[2], 0
    span[2] = x0
    for byte in range(x0 >> 3, (x1 + 7) >> 3):
        bits = _shown_bits(stencils, layer, y, byte) & _span_bits(x0, x1, byte)
        if bits:
            if not count:
                span[1] = 8 * byte + _LOWEST[bits]
            span[2] = 8 * byte + _HIGHEST[bits] + 1
            count += _COUNT[bits]
    return count


@jit.inlined
def _extents(spans: np.ndarray, angle: float) -> tuple[float, float, float, float]:
    found, cos, sin = EMPTY_EXTENTS, np.cos(angle), np.sin(angle)
    for i in range(len(spans)):
        if spans[i, 1] < spans[i, 2]:
            for x in (spans[i, 1] + 0.5, spans[i, 2] - 0.5):
                found = including(found, x, spans[i, 0] + 0.5, cos, sin)
    return found


@jit.inlined
def _shown_bits(stencils: np.ndarray, layer: int, y: int, byte: int) -> int:
    """Return the bits of the eight pixels of one byte in which a layer shows."""
    if layer:
        return int(np.int64(stencils[layer - 1, y, byte]))
    bits = 255
    for paste in range(len(stencils)):
        bits -= stencils[paste, y, byte]
    return bits


@jit.inlined
def _span_bits(x0: int, x1: int, byte: int) -> int:
    """Return the bits of one byte of a row that stand for the pixels from x0 up to x1."""
    return (1 << min(x1 - 8 * byte, 8)) - (1 << max(x0 - 8 * byte, 0))


@jit.compiled
def _drop_covering_pastes(
    boxes: np.ndarray, owners: np.ndarray, is_present: np.ndarray, is_chosen: np.ndarray
) -> None:
    """Take back each choice that would cover too much of a box that the sample already has."""
    for row in np.flatnonzero(is_chosen):
        for other in range(np.searchsorted(owners, owners[row]), row):
            covered = 1.0
            for axis in range(2):
                pasted_side, side = boxes[row, axis + 2], boxes[other, axis + 2]
                shared = (pasted_side + side) / 2 - abs(boxes[row, axis] - boxes[other, axis])
                covered *= max(min(shared, pasted_side, side), 0) / side
            if is_present[other] and covered >= _MOST_COVER:
                is_chosen[row] = False
