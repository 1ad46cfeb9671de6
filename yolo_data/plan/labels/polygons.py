"""Measuring outlines: the rectangles around them, their pixels and their area.

A span is a stretch of one row of pixels: y, x0 and x1. A pixel is in an outline if its centre is.
`rings` is an outline in the form that `outlines.py` describes.
"""

from __future__ import annotations

from typing import Tuple

import numpy as np

from yolo_data.devices import jit

# A rectangle that is turned by an angle: x0, y0, x1, y1 on axes that are turned by that angle.
Extents = Tuple[float, float, float, float]
EMPTY_EXTENTS = (np.inf, np.inf, -np.inf, -np.inf)
_AREA_COLUMNS, _AREA_ROWS = 4096, 64


@jit.inlined
def including(so_far: Extents, x: float, y: float, cos: float, sin: float) -> Extents:
    """Grow extents until they include a point."""
    along, across = x * cos + y * sin, y * cos - x * sin
    x0, y0, x1, y1 = so_far
    return min(x0, along), min(y0, across), max(x1, along), max(y1, across)


@jit.inlined
def extents(points: np.ndarray, angle: float) -> Extents:
    found, cos, sin = EMPTY_EXTENTS, np.cos(angle), np.sin(angle)
    for i in range(len(points)):
        if not np.isnan(points[i, 0]):
            found = including(found, points[i, 0], points[i, 1], cos, sin)
    return found


@jit.compiled
def tightest_angle(points: np.ndarray) -> float:
    """Return the direction of the smallest rectangle around some points.

    That lies along an edge of their convex hull, so this walks the hull and tries each edge.
    """
    first = 0  # The leftmost point, which is surely on the hull.
    for i in range(len(points)):
        if (points[i, 0], points[i, 1]) < (points[first, 0], points[first, 1]):
            first = i
    corner, least_area, best_angle = first, np.inf, 0.0
    for _ in range(len(points)):
        following = _next_on_hull(points, corner)
        angle = np.arctan2(
            points[following, 1] - points[corner, 1], points[following, 0] - points[corner, 0]
        )
        x0, y0, x1, y1 = extents(points, angle)
        area = (x1 - x0) * (y1 - y0)
        if area < least_area:
            least_area, best_angle = area, angle
        corner = following
        if points[corner, 0] == points[first, 0] and points[corner, 1] == points[first, 1]:
            break
    return best_angle


@jit.inlined
def _next_on_hull(points: np.ndarray, corner: int) -> int:
    best, best_x, best_y = corner, 0.0, 0.0
    for i in range(len(points)):
        x, y = points[i, 0] - points[corner, 0], points[i, 1] - points[corner, 1]
        turn = best_x * y - best_y * x
        if turn < 0 or (turn == 0 and x * x + y * y > best_x * best_x + best_y * best_y):
            best, best_x, best_y = i, x, y
    return best


@jit.compiled
def spans_of(rings: np.ndarray, pixel_side: float, width: int, height: int) -> np.ndarray:
    """Return the (n, 3) spans of an outline, on a grid of pixels whose side is `pixel_side`.

    The work grows with the outline's length, and not with its area. Two polygons' spans may
    overlap.
    """
    # Count each row's crossings, and then put each crossing among those of its row.
    ends = np.zeros(height + 2, np.int64)
    for i in range(len(rings) - 1):
        top, bottom = _rows_crossed(rings, i, pixel_side, height)
        ends[top + 1] += 1
        ends[bottom + 1] -= 1
    in_row = total = 0
    for y in range(height + 1):
        in_row += ends[y]
        total += in_row
        ends[y] = total
    starts, keys, polygon = ends.copy(), np.empty(total, np.int64), 0
    for i in range(len(rings) - 1):
        if np.isnan(rings[i, 0]):
            polygon += 1
        top, bottom = _rows_crossed(rings, i, pixel_side, height)
        upper, lower = (i, i + 1) if rings[i, 1] < rings[i + 1, 1] else (i + 1, i)
        x0, y0 = rings[upper, 0] / pixel_side, rings[upper, 1] / pixel_side
        slope = (rings[lower, 0] - rings[upper, 0]) / (rings[lower, 1] - rings[upper, 1])
        for y in range(top, bottom):
            # An insertion sort, by polygon and then by column.
            key = polygon << 32 | _first_centre(x0 + (y + 0.5 - y0) * slope, width)
            at = ends[y]
            while at > starts[y] and keys[at - 1] > key:
                keys[at], at = keys[at - 1], at - 1
            keys[at] = key
            ends[y] += 1
    spans = np.empty((total // 2, 3), np.int64)
    for y in range(height):
        for i in range(starts[y] // 2, ends[y] // 2):
            spans[i, 0] = y
            spans[i, 1], spans[i, 2] = keys[2 * i] & 0xFFFFFFFF, keys[2 * i + 1] & 0xFFFFFFFF
    return spans


@jit.inlined
def pixel_count(spans: np.ndarray) -> int:
    count = 0
    for i in range(len(spans)):
        count += spans[i, 2] - spans[i, 1]
    return count


@jit.compiled
def area_of(rings: np.ndarray) -> float:
    """Estimate an area on a grid, since the shoelace formula ignores the even-odd rule."""
    left, top, right, bottom = extents(rings, 0.0)
    if not (left < right and top < bottom):
        return 0.0
    step_x, step_y = (right - left) / _AREA_COLUMNS, (bottom - top) / _AREA_ROWS
    scaled = np.empty_like(rings)
    for i in range(len(rings)):
        scaled[i, 0], scaled[i, 1] = (rings[i, 0] - left) / step_x, (rings[i, 1] - top) / step_y
    return pixel_count(spans_of(scaled, 1.0, _AREA_COLUMNS, _AREA_ROWS)) * step_x * step_y


@jit.inlined
def _rows_crossed(rings: np.ndarray, i: int, pixel_side: float, height: int) -> tuple[int, int]:
    y0, y1 = rings[i, 1] / pixel_side, rings[i + 1, 1] / pixel_side
    if np.isnan(y0 + y1):
        return 0, 0
    return _first_centre(min(y0, y1), height), _first_centre(max(y0, y1), height)


@jit.inlined
def _first_centre(edge: float, count: int) -> int:
    """Return the first of `count` pixels whose centre is not before `edge`."""
    return int(min(np.ceil(edge - 0.5), count)) if edge > 0 else 0
