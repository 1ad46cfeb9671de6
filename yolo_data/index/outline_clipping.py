"""What a tile shows of an outline. This is plain numpy, so that opening needs no compiler."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index.geometry import Geometry
from yolo_data.index.ragged import chunks_of_rows

_POINTS_AT_A_TIME = 2**18


class ClippedOutlines(NamedTuple):
    """The part of each of n outlines that lies in its window."""

    bounds: np.ndarray  # (n, 4) float64 x0, y0, x1, y1. Where nothing shows, x0 is above x1.
    shares: np.ndarray  # (n,) float64, of the outline's area within its image


class _Edges(NamedTuple):
    """The E edges of some polygons. x and y are the first axis, since a short last one is slow."""

    starts: np.ndarray  # (2, E) float64
    ends: np.ndarray  # (2, E) float64
    polygons: np.ndarray  # (E,) int64, ascending
    objects: np.ndarray  # (E,) int64, ascending

    def only(self, chosen: np.ndarray) -> _Edges:
        return _Edges(*(column[..., chosen] for column in self))


def clip_outlines(geometry: Geometry, rows: np.ndarray, windows: np.ndarray) -> ClippedOutlines:
    """Clip the outlines of (n,) `rows` to (n, 4) corners, which are fractions of the image."""
    bounds, shares = np.empty((len(rows), 4)), np.empty(len(rows))
    lengths = geometry.point_offsets[rows + 1] - geometry.point_offsets[rows]
    for chunk in chunks_of_rows(lengths, _POINTS_AT_A_TIME):
        edges = _edges_of(geometry.taken(rows[chunk]))
        top_left, bottom_right = windows[chunk, :2].T, windows[chunk, 2:].T
        bounds[chunk] = _bounds(edges, top_left, bottom_right)
        whole_areas = _areas(edges, np.zeros_like(top_left), np.ones_like(bottom_right))
        shares[chunk] = _areas(edges, top_left, bottom_right) / whole_areas.clip(min=1e-30)
    return ClippedOutlines(bounds, shares.clip(max=1))


def _edges_of(geometry: Geometry) -> _Edges:
    is_end = np.isnan(geometry.points[:, 0])
    starts, ends = np.flatnonzero(~is_end), np.flatnonzero(is_end)
    polygons = np.cumsum(is_end)[starts]
    polygon_starts = np.append(0, ends + 1)[polygons]
    next_points = np.where(is_end[starts + 1], polygon_starts, starts + 1)
    lengths = np.diff(geometry.point_offsets)
    objects = np.repeat(np.arange(len(lengths)), lengths)[starts]
    points = geometry.points.T.astype(np.float64, order="C")
    return _Edges(points.take(starts, 1), points.take(next_points, 1), polygons, objects)


def _bounds(edges: _Edges, top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    """Enclose the parts of edges that lie in a window, and its corners that the outline covers."""
    found = [_edge_points(edges, top_left, bottom_right)]
    for x in (top_left[0], bottom_right[0]):
        for y in (top_left[1], bottom_right[1]):
            covering = _objects_covering(edges, x, y)
            found.append((covering, np.stack([x[covering], y[covering]])))
    low, high = np.full(top_left.shape, np.inf), np.full(top_left.shape, -np.inf)
    for objects, points in found:
        present, firsts = np.unique(objects, return_index=True)
        if len(present):
            low[:, present] = np.minimum(low[:, present], np.minimum.reduceat(points, firsts, 1))
            high[:, present] = np.maximum(high[:, present], np.maximum.reduceat(points, firsts, 1))
    return np.vstack([low, high]).T


def _edge_points(
    edges: _Edges, top_left: np.ndarray, bottom_right: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Clip the edges to their windows. Return the object of each end point, and those points."""
    steps = edges.ends - edges.starts
    safe_steps = np.where(steps == 0, 1e-30, steps)
    to_top_left = (top_left.take(edges.objects, 1) - edges.starts) / safe_steps
    to_bottom_right = (bottom_right.take(edges.objects, 1) - edges.starts) / safe_steps
    enters = np.minimum(to_top_left, to_bottom_right).max(axis=0).clip(min=0)
    leaves = np.maximum(to_top_left, to_bottom_right).min(axis=0).clip(max=1)
    is_shown = enters < leaves
    crossing = np.flatnonzero(is_shown & (leaves - enters < 1))
    is_shown[crossing[_are_bridges(edges.only(crossing))]] = False
    fractions = np.stack([enters[is_shown], leaves[is_shown]], axis=-1)
    points = edges.starts[:, is_shown, None] + steps[:, is_shown, None] * fractions
    return edges.objects[is_shown].repeat(2), points.reshape(2, -1)


def _are_bridges(edges: _Edges) -> np.ndarray:
    """Find the edges that a polygon walks in both directions, to reach a hole or another part."""
    forwards = np.vstack([edges.polygons, edges.starts, edges.ends])
    backwards = np.vstack([edges.polygons, edges.ends, edges.starts])
    both = np.hstack([forwards, backwards])
    order = np.lexsort(both)
    numbers = np.zeros(len(order), np.int64)  # Equal columns get the same one.
    numbers[order[1:]] = np.cumsum(np.diff(both[:, order]).any(axis=0))
    forward_numbers, backward_numbers = np.split(numbers, 2)
    return np.isin(forward_numbers, backward_numbers)


def _objects_covering(edges: _Edges, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the objects that cover their point of (n,) `x` and `y`, by the even-odd rule."""
    edge_y = y[edges.objects]
    crossing = edges.only(np.flatnonzero((edges.starts[1] <= edge_y) != (edges.ends[1] <= edge_y)))
    (x0, y0), (x1, y1) = crossing.starts, crossing.ends
    is_right = x0 + (y[crossing.objects] - y0) * (x1 - x0) / (y1 - y0) > x[crossing.objects]
    _, firsts, counts = np.unique(
        crossing.polygons[is_right], return_index=True, return_counts=True
    )
    return crossing.objects[is_right][firsts[counts % 2 == 1]]


def _areas(edges: _Edges, top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    """Add up, with its sign, the part of the window that lies to the left of each edge."""
    (left, top), (right, bottom) = (
        top_left.take(edges.objects, 1),
        bottom_right.take(edges.objects, 1),
    )
    (x0, y0), (x1, y1) = edges.starts, edges.ends
    first_y, last_y = y0.clip(top, bottom), y1.clip(top, bottom)
    slopes = (x1 - x0) / np.where(y1 == y0, np.inf, y1 - y0)
    first_x, last_x = x0 + (first_y - y0) * slopes, x0 + (last_y - y0) * slopes
    low, high = np.minimum(first_x, last_x), np.maximum(first_x, last_x)
    widths = _mean_excess(low - left, high - left) - _mean_excess(low - right, high - right)
    by_polygon = np.bincount(edges.polygons, widths * (last_y - first_y))
    owners = np.zeros(len(by_polygon), np.int64)
    owners[edges.polygons] = edges.objects
    return np.bincount(owners, np.abs(by_polygon), top_left.shape[1])


def _mean_excess(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the mean of max(x, 0) as x goes evenly from `low` to `high`."""
    partly_above = high.clip(min=0) ** 2 / (2 * (high - low)).clip(min=1e-30)
    return np.where(low >= 0, (low + high) / 2, partly_above)
