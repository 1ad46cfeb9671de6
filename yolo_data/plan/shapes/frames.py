"""The rectangles that enclose points: in a given direction, or in that of the least area."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from yolo_data.devices import jit

Extents = Tuple[float, float, float, float]  # The least along and across, and then the most.
NOWHERE = (np.inf, np.inf, -np.inf, -np.inf)


@jit.inlined
def including(so_far: Extents, x: float, y: float, cos: float, sin: float) -> Extents:
    along, across = x * cos + y * sin, y * cos - x * sin
    low, high = (min(so_far[0], along), min(so_far[1], across)), so_far[2:]
    return low[0], low[1], max(high[0], along), max(high[1], across)


@jit.inlined
def extents(points: np.ndarray, angle: float) -> Extents:
    found, cos, sin = NOWHERE, np.cos(angle), np.sin(angle)
    for i in range(len(points)):
        if not np.isnan(points[i, 0]):
            found = including(found, points[i, 0], points[i, 1], cos, sin)
    return found


@jit.compiled
def tightest_angle(points: np.ndarray) -> float:
    """The smallest rectangle lies along an edge of the hull, so wrap the points and try each."""
    first = 0
    for i in range(len(points)):
        if (points[i, 0], points[i, 1]) < (points[first, 0], points[first, 1]):
            first = i
    corner, least_area, best = first, np.inf, 0.0
    for _ in range(len(points)):
        following = _next_on_hull(points, corner)
        angle = np.arctan2(
            points[following, 1] - points[corner, 1], points[following, 0] - points[corner, 0]
        )
        low, near, high, far = extents(points, angle)
        if (high - low) * (far - near) < least_area:
            least_area, best = (high - low) * (far - near), angle
        corner = following
        if points[corner, 0] == points[first, 0] and points[corner, 1] == points[first, 1]:
            break
    return best


@jit.inlined
def _next_on_hull(points: np.ndarray, corner: int) -> int:
    best, best_x, best_y = corner, 0.0, 0.0
    for i in range(len(points)):
        x, y = points[i, 0] - points[corner, 0], points[i, 1] - points[corner, 1]
        turn = best_x * y - best_y * x
        if turn < 0 or (turn == 0 and x * x + y * y > best_x * best_x + best_y * best_y):
            best, best_x, best_y = i, x, y
    return best


def oriented_boxes(angles: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Turn (n,) directions and their (n, 4) extents into the rows of a batch's `oriented`."""
    (along, across), (length, breadth) = (bounds[:, :2] + bounds[:, 2:]).T / 2, sides_of(bounds).T
    cos, sin = np.cos(angles), np.sin(angles)
    of_long_side = (angles + (breadth > length) * np.pi / 2 + np.pi / 4) % np.pi - np.pi / 4
    # As float32, the ends of the range would round to just outside it.
    of_long_side = of_long_side.clip(-np.pi / 4 + 1e-7, 3 * np.pi / 4 - 3e-7)
    sides = np.maximum(length, breadth), np.minimum(length, breadth)
    centre = along * cos - across * sin, along * sin + across * cos
    return np.column_stack([*centre, *sides, of_long_side]).astype(np.float32)


def sides_of(bounds: np.ndarray) -> np.ndarray:
    return np.asarray(bounds[:, 2:] - bounds[:, :2])
