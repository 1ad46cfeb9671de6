"""Painting outlines into masks."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.plan.shapes.spans import pixel_count, spans_of
from yolo_data.plan.shapes.stencils import shows


@jit.compiled
def paint_masks(
    runs: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    layers: np.ndarray,
    stencils: np.ndarray,
    ratio: int,
    margin: float,
    planes: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Paint each object's value into its plane of (n, h, w) `out`, the largest first."""
    height, width = out.shape[1:]
    spans = [_grown(rings[run[0] : run[1]], margin, float(ratio), width, height) for run in runs]
    order = np.empty(len(runs), np.int64)
    for row in range(len(runs)):
        order[row] = (planes[row] << 40) - pixel_count(spans[row])
    for row in np.argsort(order, kind="mergesort"):
        own, plane, own_stencils = spans[row], out[planes[row]], stencils[owners[row]]
        layer, value = layers[row], values[row]
        for i in range(len(own)):
            y, x0, x1 = own[i, 0], own[i, 1], own[i, 2]
            if not len(own_stencils):
                plane[y, x0:x1] = value
                continue
            for x in range(x0, x1):
                if shows(own_stencils, layer, y * ratio + ratio // 2, x * ratio + ratio // 2):
                    plane[y, x] = value


@jit.compiled
def _grown(rings: np.ndarray, margin: float, cell: float, width: int, height: int) -> np.ndarray:
    """Return the spans of an outline, and of its copies that lie `margin` to each side."""
    spans = spans_of(rings, cell, width, height)
    for side in range(4 if margin else 0):
        moved = rings.copy()
        moved[:, side // 2] += margin if side % 2 else -margin
        spans = np.concatenate((spans, spans_of(moved, cell, width, height)))
    return spans
