"""The geometry of scoring: which boxes touch, and the areas that oriented boxes share.

An oriented box is a row of cx, cy, w, h and angle, as in `batch.oriented`.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit

_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], np.float64)
# Each of eight cuts adds one corner to the first four. Rounding can make it half as many again.
_MOST_CORNERS = 128


def touching_pairs(
    first: np.ndarray, first_keys: np.ndarray, second: np.ndarray, second_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the boxes of x0, y0, x1, y1 that touch and share a key, without comparing every pair.

    Returns each pair's position in `first`, and its position in `second`.
    """
    relevant = np.flatnonzero(np.isin(first_keys, second_keys))
    corners = np.concatenate([first[relevant], second]).astype(np.float64)
    keys = np.concatenate([first_keys[relevant], second_keys]).astype(np.int64)
    order = np.lexsort((corners[:, 0], keys))
    sweep = (corners[order], keys[order], order < len(relevant))
    pairs = np.empty((2 * len(order), 2), np.int64)
    if (count := _sweep(*sweep, pairs)) > len(pairs):
        pairs = np.empty((count, 2), np.int64)
        _sweep(*sweep, pairs)
    positions = order[pairs[:count]]
    return relevant[positions.min(1)], positions.max(1) - len(relevant)


@jit.compiled
def _sweep(corners: np.ndarray, keys: np.ndarray, is_first: np.ndarray, pairs: np.ndarray) -> int:
    """Go through the boxes from left to right. Count the pairs, and write as many as fit."""
    count = 0
    for i in range(len(corners)):
        top, right, bottom = corners[i, 1], corners[i, 2], corners[i, 3]
        for j in range(i + 1, len(corners)):
            if keys[j] != keys[i] or corners[j, 0] > right:
                break
            if (is_first[i] != is_first[j]) & (corners[j, 1] <= bottom) & (corners[j, 3] >= top):
                if count < len(pairs):
                    pairs[count, 0], pairs[count, 1] = i, j
                count += 1
    return count


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """Return the (..., 4, 2) corners of (..., 5) boxes. A negative side counts as 0."""
    boxes = np.asarray(boxes, np.float64)[..., None, :]
    along, across = np.moveaxis(_CORNER_SIGNS * boxes[..., 2:4].clip(min=0) / 2, -1, 0)
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    offsets = np.stack([along * cos - across * sin, along * sin + across * cos], -1)
    return np.asarray(boxes[..., :2] + offsets)


def upright_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return (..., 4) x0, y0, x1, y1 around (..., 5) boxes."""
    corners = corners_of(boxes)
    return np.concatenate([corners.min(-2), corners.max(-2)], -1)


def tightest_box(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the smallest oriented box around (n, 2) points that has one of the `angles`."""
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    turned = points @ axes
    near, far = turned.min(axis=1), turned.max(axis=1)
    best = (far - near).prod(axis=1).argmin()
    centre = axes[best] @ (near[best] + far[best]) / 2
    return np.array([*centre, *(far[best] - near[best]), angles[best]])


def ious_of(
    shared: np.ndarray, first: np.ndarray, second: np.ndarray, is_crowd: np.ndarray | bool = False
) -> np.ndarray:
    """Return the IoUs of shapes that have the areas `first` and `second`, and share `shared`.

    Where the second shape is a crowd, return the share of the first that lies within it.
    """
    whole = np.where(is_crowd, first, first + second - shared)
    return np.asarray(shared / np.where(shared > 0, whole, 1))


def areas_of(boxes: np.ndarray) -> np.ndarray:
    return np.asarray(np.asarray(boxes, np.float64)[..., 2:4].clip(min=0).prod(-1))


def shared_areas(
    first: np.ndarray, second: np.ndarray, window: np.ndarray | None = None
) -> np.ndarray:
    """Return the (n,) areas that two (n, 5) arrays of boxes share, row by row.

    With a `window` of x0, y0, x1, y1, as (4,) or (n, 4), only what lies within it counts.
    """
    cutters = [corners_of(second)]
    most = np.minimum(areas_of(first), areas_of(second))
    if window is not None:
        windows = np.broadcast_to(np.asarray(window, np.float64), (len(first), 4))
        cutters.append(windows[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        most = np.minimum(most, (windows[:, 2:] - windows[:, :2]).clip(min=0).prod(-1))
    corners = corners_of(first)
    origins = corners[:, :1]  # Near 0, the products of coordinates lose no precision.
    areas = _areas_within(
        np.ascontiguousarray(corners - origins),
        np.ascontiguousarray(np.stack(cutters, 1) - origins[:, None]),
    )
    return np.asarray(areas.clip(0, most))  # A box of no size has no edge that would cut.


def within_image(polygon: np.ndarray, wh: np.ndarray) -> np.ndarray:
    """Return the corners of what an (n, 2) polygon covers of an image."""
    if polygon.min() >= 0 and (polygon <= wh).all():
        return polygon
    frame = (_CORNER_SIGNS + 1) / 2 * wh
    for start, end in zip(frame, np.roll(frame, -1, 0)):
        kept = np.empty((2 * len(polygon), 2))
        polygon = kept[: _cut(polygon, len(polygon), start, end, kept)]
    return polygon


@jit.compiled
def _areas_within(corners: np.ndarray, cutters: np.ndarray) -> np.ndarray:
    """Return the area of each of (n, 4, 2) rectangles within all of its (n, k, 4, 2) `cutters`."""
    areas = np.zeros(len(corners))
    polygon, spare = np.empty((_MOST_CORNERS, 2)), np.empty((_MOST_CORNERS, 2))
    for row in range(len(corners)):
        count = 4
        for i in range(count):
            polygon[i, 0], polygon[i, 1] = corners[row, i, 0], corners[row, i, 1]
        for cutter in cutters[row]:
            for edge in range(4):
                count = _cut(polygon, count, cutter[edge], cutter[(edge + 1) % 4], spare)
                polygon, spare = spare, polygon
        for i in range(count):
            j = (i + 1) % count
            areas[row] += (polygon[i, 0] * polygon[j, 1] - polygon[j, 0] * polygon[i, 1]) / 2
    return areas


@jit.inlined
def _cut(
    polygon: np.ndarray, count: int, start: np.ndarray, end: np.ndarray, kept: np.ndarray
) -> int:
    """Write into `kept` the part of a polygon on the inner side of a line. Count its corners."""
    dx, dy, kept_count = end[0] - start[0], end[1] - start[1], 0
    for i in range(count):
        j = (i + 1) % count
        depth = dx * (polygon[i, 1] - start[1]) - dy * (polygon[i, 0] - start[0])
        next_depth = dx * (polygon[j, 1] - start[1]) - dy * (polygon[j, 0] - start[0])
        if depth >= 0:
            kept[kept_count, 0], kept[kept_count, 1] = polygon[i, 0], polygon[i, 1]
            kept_count += 1
        if (depth >= 0) != (next_depth >= 0):
            share = depth / (depth - next_depth)
            for axis in range(2):
                step = polygon[j, axis] - polygon[i, axis]
                kept[kept_count, axis] = polygon[i, axis] + share * step
            kept_count += 1
    return kept_count
