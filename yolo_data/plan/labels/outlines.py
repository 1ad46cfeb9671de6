"""Carrying outlines from their images to the output, by the matrix that carries the pixels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.plan.labels.clipping import (
    CELL_SIDES,
    clipped,
    is_cut,
    projected,
    rectangle,
    rings_of,
    view_of,
    visible_points,
)
from yolo_data.plan.labels.polygons import area_of, extents, tightest_angle
from yolo_data.plan.samples import Placement


class Sources(NamedTuple):
    """M objects in their images. An object without points takes its rectangle as its outline."""

    owners: np.ndarray  # (M,) int64, each one's sample, in ascending order
    cells: np.ndarray  # (M,) int64
    rectangles: np.ndarray  # (M, 4) float64 corners, as fractions of the image
    point_ranges: np.ndarray  # (M, 2) int64, each one's start and stop in `points`
    points: np.ndarray  # As in Geometry.


class Outlines(NamedTuple):
    """What is in view of M objects, in pixels of the output."""

    angles: np.ndarray  # (M, D) float64: 0 and, for oriented boxes, each object's direction
    bounds: np.ndarray  # (M, D, 4) float64, the object's Extents in those directions
    shares: np.ndarray  # (M,) float64, the share in view of its area on the canvas
    ring_ranges: np.ndarray  # (M, 2) int64, its start and stop in `rings`
    rings: np.ndarray

    def only(self, chosen: np.ndarray) -> Outlines:
        angles, bounds, shares = self.angles[chosen], self.bounds[chosen], self.shares[chosen]
        return Outlines(angles, bounds, shares, self.ring_ranges[chosen], self.rings)


def carry_outlines(
    placement: Placement, sources: Sources, size: tuple[int, int], are_oriented: bool = False
) -> Outlines:
    count, directions = len(sources.owners), 2 if are_oriented else 1
    angles, bounds = np.zeros((count, directions)), np.zeros((count, directions, 4))
    columns = (angles, bounds, np.zeros(count), np.zeros((count, 2), np.int64))
    cells = (placement.placed, placement.windows, placement.output_from_canvas)
    return Outlines(*columns, _carry(*cells, *sources, (size[0], size[1]), *columns))


@jit.compiled
def _carry(
    placed: np.ndarray,
    windows: np.ndarray,
    output_from_canvas: np.ndarray,
    owners: np.ndarray,
    cells: np.ndarray,
    rectangles: np.ndarray,
    point_ranges: np.ndarray,
    points: np.ndarray,
    size: tuple[int, int],
    angles: np.ndarray,
    bounds: np.ndarray,
    shares: np.ndarray,
    ring_ranges: np.ndarray,
) -> np.ndarray:
    cells_per_layer = placed.shape[1] // output_from_canvas.shape[1]
    pieces, total = [], 0
    for row in range(len(owners)):
        sample, cell = owners[row], cells[row]
        start, stop = point_ranges[row]
        warp = output_from_canvas[sample, cell // cells_per_layer]
        matrix, planes = view_of(placed[sample, cell], windows[sample, cell], warp, size)
        x0, y0, x1, y1 = rectangles[row]
        whole = rings_of(points[start:stop]) if start < stop else rectangle(x0, y0, x1, y1)
        on_canvas = clipped(whole, planes[:CELL_SIDES])
        in_view = clipped(on_canvas, planes[CELL_SIDES:])
        if not len(in_view):
            continue
        shares[row] = 1
        if is_cut(on_canvas, planes[CELL_SIDES:]):
            shares[row] = area_of(in_view) / max(area_of(on_canvas), 1e-300)
        rings = projected(in_view, matrix)
        hull = projected(visible_points(whole, planes), matrix) if is_cut(whole, planes) else rings
        if not len(hull):
            continue
        if angles.shape[1] > 1:  # The whole outline gives the direction, so a cut cannot turn it.
            uncut = projected(whole, matrix)
            is_finite = extents(uncut, 0.5)[2] < np.inf  # No point lies behind the viewer.
            angles[row, 1] = tightest_angle(uncut if is_finite else hull)
        for direction in range(angles.shape[1]):
            for side, extent in enumerate(extents(hull, angles[row, direction])):
                bounds[row, direction, side] = extent
        pieces.append(rings)
        ring_ranges[row, 0], ring_ranges[row, 1] = total, total + len(rings)
        total += len(rings)
    return _joined(pieces, total)


@jit.compiled
def _joined(pieces: list[np.ndarray], total: int) -> np.ndarray:
    rings, count = np.empty((total, 2)), 0
    for piece in pieces:
        for i in range(len(piece)):
            rings[count, 0], rings[count, 1] = piece[i, 0], piece[i, 1]
            count += 1
    return rings
