"""Carrying outlines to the output with the pixels' matrix, and clipping them by half-planes.

The loops of this folder take an outline as "rings": (n, 2) float64 points, in which each polygon
repeats its first point and is then followed by a row of NaNs. So any two neighbours without a NaN
are an edge. A "bridge" is an edge that a polygon walks in both directions, to reach a hole.

A half-plane is a row (a, b, c), which holds the points with a * x + b * y + c >= 0. Clipping is
done in fractions of the image, before the division by depth. So a point behind the viewer is simply
outside, and needs no special case.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.devices import jit
from yolo_data.plan.labels.polygons import area_of, extents, tightest_angle
from yolo_data.plan.samples import Placement

_CELL_SIDES = 4  # The first half-planes of a view bound the cell, and the others the output.
_TOLERANCE = 1e-9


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
        whole = rings_of(points[start:stop]) if start < stop else _rectangle(x0, y0, x1, y1)
        on_canvas = clipped(whole, planes[:_CELL_SIDES])
        in_view = clipped(on_canvas, planes[_CELL_SIDES:])
        if not len(in_view):
            continue
        shares[row] = 1
        if is_cut(on_canvas, planes[_CELL_SIDES:]):
            shares[row] = area_of(in_view) / max(area_of(on_canvas), 1e-300)
        rings = projected(in_view, matrix)
        hull = projected(_visible_points(whole, planes), matrix) if is_cut(whole, planes) else rings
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


@jit.compiled
def view_of(
    placed: np.ndarray, window: np.ndarray, output_from_canvas: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a cell's matrix from its image to the output, and the (8, 3) half-planes in view."""
    matrix, planes = np.empty((3, 3)), np.zeros((2 * _CELL_SIDES, 3))
    for row in range(3):
        across, down, shift = output_from_canvas[row]
        matrix[row, 0] = across * (placed[2] - placed[0])
        matrix[row, 1] = down * (placed[3] - placed[1])
        matrix[row, 2] = across * placed[0] + down * placed[1] + shift
    for axis in range(2):
        extent = placed[axis + 2] - placed[axis]
        planes[axis, axis], planes[axis, 2] = 1, (placed[axis] - window[axis]) / extent
        planes[axis + 2, axis], planes[axis + 2, 2] = -1, (window[axis + 2] - placed[axis]) / extent
        for column in range(3):
            planes[axis + 4, column] = matrix[axis, column]
            planes[axis + 6, column] = size[axis] * matrix[2, column] - matrix[axis, column]
    return matrix, planes


@jit.compiled
def rings_of(points: np.ndarray) -> np.ndarray:
    """Turn an outline, as Geometry keeps it, into rings."""
    rings, count, first = np.empty((len(points) + len(points) // 4, 2)), 0, 0
    for i in range(len(points)):
        if np.isnan(points[i, 0]):
            count = first = _close_ring(rings, first, count)
        else:
            count = _append(rings, count, points[i, 0], points[i, 1])
    return rings[:count]


@jit.compiled
def _rectangle(x0: float, y0: float, x1: float, y1: float) -> np.ndarray:
    rings = np.empty((6, 2))
    for i, (x, y) in enumerate(((x0, y0), (x1, y0), (x1, y1), (x0, y1))):
        _append(rings, i, x, y)
    _close_ring(rings, 0, 4)
    return rings


@jit.compiled
def is_cut(rings: np.ndarray, planes: np.ndarray) -> bool:
    """Say whether any point lies outside any half-plane."""
    for number in range(len(planes)):
        for i in range(len(rings)):
            if _inset(planes[number], rings[i, 0], rings[i, 1]) < 0:
                return True
    return False


@jit.compiled
def clipped(rings: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Clip as Sutherland and Hodgman do. Parts that fall apart stay joined along the cut."""
    for number in range(len(planes)):
        if not is_cut(rings, planes[number : number + 1]):
            continue
        plane, kept = planes[number], np.empty((2 * len(rings), 2))
        count = first = 0
        for i in range(len(rings) - 1):
            x, y, next_x, next_y = rings[i, 0], rings[i, 1], rings[i + 1, 0], rings[i + 1, 1]
            if np.isnan(next_x):
                if count > first:
                    count = _close_ring(kept, first, count)
                first = count
            elif not np.isnan(x):
                start_inset, end_inset = _inset(plane, x, y), _inset(plane, next_x, next_y)
                if start_inset >= 0:
                    count = _append(kept, count, x, y)
                if (start_inset >= 0) != (end_inset >= 0):
                    # This gives one point in both directions, so that a bridge keeps no width.
                    inside, outside = (i, i + 1) if start_inset >= 0 else (i + 1, i)
                    share = max(start_inset, end_inset) / abs(start_inset - end_inset)
                    count = _append_between(kept, count, rings, inside, outside, share)
        rings = kept[:count]
    return rings


@jit.compiled
def _visible_points(rings: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return points whose hull is that of the part in view.

    The points of `clipped` will not do, since its edges along a cut may enclose nothing.
    """
    corners = clipped(_rectangle(0.0, 0.0, 1.0, 1.0), planes)
    points, count = np.empty((2 * len(rings) + len(corners), 2)), 0
    for i in range(len(rings) - 1):
        enters, leaves = _part_in_view(rings, i, planes)
        if enters < leaves and (leaves - enters == 1 or not _is_bridge(rings, i)):
            count = _append_between(points, count, rings, i, i + 1, enters)
            count = _append_between(points, count, rings, i, i + 1, leaves)
    for i in range(len(corners) - 2):
        if _contains(rings, corners[i, 0], corners[i, 1]):
            count = _append(points, count, corners[i, 0], corners[i, 1])
    return points[:count]


@jit.compiled
def projected(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Map points to the output. One that lies behind the viewer becomes infinite."""
    result = np.empty((len(points), 2))
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        depth = _dot(matrix[2], x, y)
        for axis in range(2):
            result[i, axis] = np.inf if depth <= 0 else _dot(matrix[axis], x, y) / depth
    return result


@jit.inlined
def _part_in_view(rings: np.ndarray, i: int, planes: np.ndarray) -> tuple[float, float]:
    """Return where an edge enters and leaves the view, as shares of its length."""
    if np.isnan(rings[i, 0] + rings[i + 1, 0]):
        return 0.0, 0.0
    enters, leaves = 0.0, 1.0
    for number in range(len(planes)):
        start_inset = _inset(planes[number], rings[i, 0], rings[i, 1])
        end_inset = _inset(planes[number], rings[i + 1, 0], rings[i + 1, 1])
        if start_inset < 0 and end_inset < 0:
            return 0.0, 0.0
        if start_inset < 0:
            enters = max(enters, start_inset / (start_inset - end_inset))
        elif end_inset < 0:
            leaves = min(leaves, start_inset / (start_inset - end_inset))
    return enters, leaves


@jit.inlined
def _is_bridge(rings: np.ndarray, edge: int) -> bool:
    """Tell whether an edge's polygon also walks it in the other direction."""
    i = edge
    while i and not np.isnan(rings[i - 1, 0]):
        i -= 1
    while not np.isnan(rings[i + 1, 0]):
        if _is_same(rings, i, edge + 1) and _is_same(rings, i + 1, edge):
            return True
        i += 1
    return False


@jit.inlined
def _contains(rings: np.ndarray, x: float, y: float) -> bool:
    is_inside = False
    for i in range(len(rings) - 1):
        x0, y0, x1, y1 = rings[i, 0], rings[i, 1], rings[i + 1, 0], rings[i + 1, 1]
        if np.isnan(x1) and is_inside:
            return True
        if (y0 <= y < y1 or y1 <= y < y0) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            is_inside = not is_inside
    return False


@jit.inlined
def _is_same(points: np.ndarray, i: int, j: int) -> bool:
    return bool(points[i, 0] == points[j, 0] and points[i, 1] == points[j, 1])


@jit.inlined
def _dot(row: np.ndarray, x: float, y: float) -> float:
    return float(row[0] * x + row[1] * y + row[2])


@jit.inlined
def _inset(plane: np.ndarray, x: float, y: float) -> float:
    """Say how far a point lies within a half-plane. Outside, the result is negative."""
    return _dot(plane, x, y) + _TOLERANCE


@jit.inlined
def _append(points: np.ndarray, count: int, x: float, y: float) -> int:
    """Append a point to the first `count` of `points`, and return the new count."""
    points[count, 0], points[count, 1] = x, y
    return count + 1


@jit.inlined
def _append_between(
    points: np.ndarray, count: int, rings: np.ndarray, start: int, end: int, share: float
) -> int:
    x, y = rings[start, 0], rings[start, 1]
    return _append(points, count, x + (rings[end, 0] - x) * share, y + (rings[end, 1] - y) * share)


@jit.inlined
def _close_ring(rings: np.ndarray, first: int, count: int) -> int:
    return _append(rings, _append(rings, count, rings[first, 0], rings[first, 1]), np.nan, np.nan)
