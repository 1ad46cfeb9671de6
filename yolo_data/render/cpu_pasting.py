"""The CPU renderer's pasting: a row takes the pixels of another wherever a stencil has a bit."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd import LANES, full, load, store, to_floats, to_ints, where

_LANE_BITS = (1 << np.arange(LANES)).astype(np.int32)


@jit.inlined
def find_pasted_spans(stencil: np.ndarray, width: int, spans: np.ndarray) -> None:
    """Fill (H, 2) `spans` with the range of vectors in each row that have any bit."""
    for y in range(len(spans)):
        start, stop = 0, -(-width // LANES) * LANES
        while start < stop and not _bits_at(stencil[y], start):
            start += LANES
        while start < stop and not _bits_at(stencil[y], stop - LANES):
            stop -= LANES
        spans[y, 0], spans[y, 1] = start, min(stop, width)


@jit.inlined
def paste_span(
    bits: np.ndarray, span: tuple[int, int], channels: int, pasted: np.ndarray, row: np.ndarray
) -> None:
    pitch = len(row) // channels
    for x in range(span[0], span[1], LANES):
        is_kept = to_floats(to_ints(full(_bits_at(bits, x))) & load(_LANE_BITS, 0)) < 1
        for channel in range(channels):
            at = channel * pitch + x
            store(row, at, where(is_kept, load(row, at), load(pasted, at)))


@jit.inlined
def _bits_at(bits: np.ndarray, x: int) -> int:
    return int(np.int64(bits[x // 8]) + 256 * np.int64(bits[x // 8 + 1]))
