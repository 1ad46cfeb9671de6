"""The loop that carries boxes from their images to the output, and filters them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.devices.simd.vectors import maximum, minimum
from yolo_data.layout.boxes import BoxLimits
from yolo_data.plan.samples import NO_IMAGE, Placement

ALL_WHOLE = np.empty(0, np.float32)  # As `shares`: no box has been cut.
_NO_LIMITS = BoxLimits()
_HORIZON = 1e-6  # A point with less depth than this lies at infinity, or behind the viewer.
_SMALLEST_SIDE = 1e-20  # So that a real row's width is above 0 as a float32 too.


class KeptBoxes(NamedTuple):
    """The M boxes that B samples keep, sample by sample, and where each came from."""

    boxes: np.ndarray  # (M, 4) cx, cy, w, h, as fractions of the output
    source_rows: np.ndarray  # (M,) int64, each one's position among the labels that were given
    cells: np.ndarray  # (M,) int64, the cell of its sample in which it lies
    counts: np.ndarray  # (B,) int64

    @property
    def owners(self) -> np.ndarray:
        """The (M,) sample that each box belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def only(self, chosen: np.ndarray) -> KeptBoxes:
        """Keep the boxes of an (M,) mask, or of sorted positions."""
        counts = np.bincount(self.owners[chosen], minlength=len(self.counts))
        return KeptBoxes(self.boxes[chosen], self.source_rows[chosen], self.cells[chosen], counts)


def carry_boxes(
    placement: Placement,
    box_rows: np.ndarray,
    box_offsets: np.ndarray,
    output_wh: tuple[int, int],
    limits: BoxLimits = _NO_LIMITS,
    shares: np.ndarray = ALL_WHOLE,
) -> KeptBoxes:
    """Carry labels, which are laid out as in an Index, to the output. They keep their dtype.

    `shares` say how much of each box was left when a large image was cut into tiles.
    """
    images = placement.image_ids[placement.image_ids != NO_IMAGE]
    most = (box_offsets[images + 1] - box_offsets[images]).sum()
    boxes, sources = np.empty((most, 4), box_rows.dtype), np.empty((most, 2), np.int64)
    counts = np.empty(len(placement.image_ids), np.int64)
    # Numba takes plain tuples far more quickly than named ones.
    wh = (output_wh[0], output_wh[1])
    bounds = (max(limits.min_side, _SMALLEST_SIDE), limits.max_aspect, limits.min_visible)
    kept = _carry(*placement, box_rows, box_offsets, shares, wh, bounds, boxes, sources, counts)
    return KeptBoxes(boxes[:kept], sources[:kept, 0], sources[:kept, 1], counts)


@jit.inlined
def passes_filter(
    short: Any, long: Any, visible_area: Any, whole_area: Any, limits: tuple[float, float, float]
) -> Any:
    """The box filter, for one box in compiled code or for arrays in Python. See BoxLimits."""
    min_side, max_aspect, min_visible = limits
    is_large, is_compact = short > min_side, long < max_aspect * short
    return is_large & is_compact & (visible_area > min_visible * whole_area)


@jit.compiled
def _carry(
    image_ids: np.ndarray,
    placed: np.ndarray,
    windows: np.ndarray,
    output_from_canvas: np.ndarray,
    zoom: np.ndarray,
    box_rows: np.ndarray,
    box_offsets: np.ndarray,
    shares: np.ndarray,
    output_wh: tuple[int, int],
    limits: tuple[float, float, float],
    boxes: np.ndarray,
    sources: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Fill the last three arrays, and return how many boxes are kept. A source is (row, cell)."""
    output_width, output_height = output_wh
    cells_per_layer = image_ids.shape[1] // zoom.shape[1]
    kept = 0
    for sample in range(len(image_ids)):
        kept_before = kept
        for cell in range(image_ids.shape[1]):
            image = image_ids[sample, cell]
            if image < 0:
                continue
            layer = cell // cells_per_layer
            matrix = output_from_canvas[sample, layer]
            for row in range(box_offsets[image], box_offsets[image + 1]):
                x0, x1 = _on_canvas(box_rows, row, placed, windows, sample, cell, 0)
                y0, y1 = _on_canvas(box_rows, row, placed, windows, sample, cell, 1)
                whole_area = (x1 - x0) * (y1 - y0) * zoom[sample, layer] ** 2
                if len(shares):
                    whole_area /= shares[row]
                left, top, right, bottom = _hull(matrix, x0, y0, x1, y1)
                left, top = maximum(left, 0.0), maximum(top, 0.0)
                width = minimum(right, output_width) - left
                height = minimum(bottom, output_height) - top
                short, long = minimum(width, height), maximum(width, height)
                # With no area, the canvas's edge has left a line, whose hull may still have one.
                if whole_area > 0 and passes_filter(short, long, short * long, whole_area, limits):
                    boxes[kept, 0] = (left + width / 2) / output_width
                    boxes[kept, 1] = (top + height / 2) / output_height
                    boxes[kept, 2], boxes[kept, 3] = width / output_width, height / output_height
                    sources[kept, 0], sources[kept, 1] = row, cell
                    kept += 1
        counts[sample] = kept - kept_before
    return kept


@jit.inlined
def _on_canvas(
    box_rows: np.ndarray,
    row: int,
    placed: np.ndarray,
    windows: np.ndarray,
    sample: int,
    cell: int,
    axis: int,
) -> tuple[float, float]:
    """Return a box's two edges along one axis, clipped to its image's window."""
    origin = placed[sample, cell, axis]
    extent = placed[sample, cell, axis + 2] - origin
    centre, half = origin + box_rows[row, 1 + axis] * extent, box_rows[row, 3 + axis] * extent / 2
    low, high = windows[sample, cell, axis], windows[sample, cell, axis + 2]
    return minimum(maximum(centre - half, low), high), minimum(maximum(centre + half, low), high)


@jit.inlined
def _hull(
    matrix: np.ndarray, x0: float, y0: float, x1: float, y1: float
) -> tuple[float, float, float, float]:
    """Return the upright hull of a warped rectangle, or an empty one if none of it can be seen.

    A corner behind the viewer would be mirrored back into the picture by its negative depth. So
    the outline is cut where it crosses the horizon.
    """
    hull = (np.inf, np.inf, -np.inf, -np.inf)
    last_x, last_y, last_depth = _warped(matrix, x0, y1)
    for corner_x, corner_y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1)):
        x, y, depth = _warped(matrix, corner_x, corner_y)
        if depth >= _HORIZON:
            hull = _including(hull, x / depth, y / depth)
        if (depth >= _HORIZON) != (last_depth >= _HORIZON):
            share = (_HORIZON - depth) / (last_depth - depth)
            crossing_x, crossing_y = x + (last_x - x) * share, y + (last_y - y) * share
            hull = _including(hull, crossing_x / _HORIZON, crossing_y / _HORIZON)
        last_x, last_y, last_depth = x, y, depth
    return hull


@jit.inlined
def _warped(matrix: np.ndarray, x: float, y: float) -> tuple[float, float, float]:
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2],
    )


@jit.inlined
def _including(
    hull: tuple[float, float, float, float], x: float, y: float
) -> tuple[float, float, float, float]:
    return minimum(hull[0], x), minimum(hull[1], y), maximum(hull[2], x), maximum(hull[3], y)
