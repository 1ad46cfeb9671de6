"""What a tile shows of an outline. This is plain numpy, so that opening needs no compiler."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index.geometry import Geometry

_POINTS_AT_A_TIME = 2**18


class Pieces(NamedTuple):
    bounds: np.ndarray  # (n, 4) float64 x0, y0, x1, y1. Where nothing shows, x0 is above x1.
    shares: np.ndarray  # (n,) float64, of the outline's area within its image


class _Edges(NamedTuple):
    """Coordinates come first, since numpy is slow along a short last axis."""

    starts: np.ndarray  # (2, E) float64
    ends: np.ndarray  # (2, E) float64
    polygons: np.ndarray  # (E,) int64, ascending
    objects: np.ndarray  # (E,) int64, ascending

    def only(self, chosen: np.ndarray) -> _Edges:
        return _Edges(*(column[..., chosen] for column in self))


def pieces_within(geometry: Geometry, rows: np.ndarray, windows: np.ndarray) -> Pieces:
    """Cut the outlines of (n,) `rows` to (n, 4) corners. All are fractions of the image."""
    bounds, shares = np.empty((len(rows), 4)), np.empty(len(rows))
    lengths = geometry.point_offsets[rows + 1] - geometry.point_offsets[rows]
    breaks = np.flatnonzero(np.diff(np.cumsum(lengths) // _POINTS_AT_A_TIME)) + 1
    for chunk in np.split(np.arange(len(rows)), breaks):
        edges = _edges_of(geometry.taken(rows[chunk]))
        near, far = windows[chunk, :2].T, windows[chunk, 2:].T
        bounds[chunk] = _bounds(edges, near, far)
        whole_areas = _areas(edges, np.zeros_like(near), np.ones_like(far))
        shares[chunk] = _areas(edges, near, far) / whole_areas.clip(min=1e-30)
    return Pieces(bounds, shares.clip(max=1))


def _edges_of(geometry: Geometry) -> _Edges:
    is_end = np.isnan(geometry.points[:, 0])
    places, ends = np.flatnonzero(~is_end), np.flatnonzero(is_end)
    polygons = np.cumsum(is_end)[places]
    first_places = np.append(0, ends + 1)[polygons]
    next_places = np.where(is_end[places + 1], first_places, places + 1)
    lengths = np.diff(geometry.point_offsets)
    objects = np.repeat(np.arange(len(lengths)), lengths)[places]
    points = geometry.points.T.astype(np.float64, order="C")
    return _Edges(points.take(places, 1), points.take(next_places, 1), polygons, objects)


def _bounds(edges: _Edges, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Enclose the parts of edges that lie in a window, and its corners that the outline covers."""
    found = [_edge_points(edges, near, far)]
    for x in (near[0], far[0]):
        for y in (near[1], far[1]):
            covering = _objects_covering(edges, x, y)
            found.append((covering, np.stack([x[covering], y[covering]])))
    low, high = np.full(near.shape, np.inf), np.full(near.shape, -np.inf)
    for objects, points in found:
        present, firsts = np.unique(objects, return_index=True)
        if len(present):
            low[:, present] = np.minimum(low[:, present], np.minimum.reduceat(points, firsts, 1))
            high[:, present] = np.maximum(high[:, present], np.maximum.reduceat(points, firsts, 1))
    return np.vstack([low, high]).T


def _edge_points(edges: _Edges, near: np.ndarray, far: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the edges' parts in their windows, after the object of each."""
    steps = edges.ends - edges.starts
    safe_steps = np.where(steps == 0, 1e-30, steps)
    to_near = (near.take(edges.objects, 1) - edges.starts) / safe_steps
    to_far = (far.take(edges.objects, 1) - edges.starts) / safe_steps
    enters = np.minimum(to_near, to_far).max(axis=0).clip(min=0)
    leaves = np.maximum(to_near, to_far).min(axis=0).clip(max=1)
    is_shown = enters < leaves
    crossing = np.flatnonzero(is_shown & (leaves - enters < 1))
    is_shown[crossing[_are_bridges(edges.only(crossing))]] = False
    shares = np.stack([enters[is_shown], leaves[is_shown]], axis=-1)
    points = edges.starts[:, is_shown, None] + steps[:, is_shown, None] * shares
    return edges.objects[is_shown].repeat(2), points.reshape(2, -1)


def _are_bridges(edges: _Edges) -> np.ndarray:
    """A polygon walks a bridge both ways, to reach a hole or another part. It encloses nothing."""
    forwards = np.vstack([edges.polygons, edges.starts, edges.ends])
    backwards = np.vstack([edges.polygons, edges.ends, edges.starts])
    both = np.hstack([forwards, backwards])
    order = np.lexsort(both)
    numbers = np.zeros(len(order), np.int64)  # Equal columns get the same one.
    numbers[order[1:]] = np.cumsum(np.diff(both[:, order]).any(axis=0))
    forward_numbers, backward_numbers = np.split(numbers, 2)
    return np.isin(forward_numbers, backward_numbers)


def _objects_covering(edges: _Edges, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the objects that cover their own point, by the even-odd rule."""
    levels = y[edges.objects]
    level = edges.only(np.flatnonzero((edges.starts[1] <= levels) != (edges.ends[1] <= levels)))
    (x0, y0), (x1, y1) = level.starts, level.ends
    is_right = x0 + (y[level.objects] - y0) * (x1 - x0) / (y1 - y0) > x[level.objects]
    _, firsts, counts = np.unique(level.polygons[is_right], return_index=True, return_counts=True)
    return np.asarray(level.objects[is_right][firsts[counts % 2 == 1]])


def _areas(edges: _Edges, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Add up, with its sign, the part of the window that lies to the left of each edge."""
    (left, top), (right, bottom) = near.take(edges.objects, 1), far.take(edges.objects, 1)
    (x0, y0), (x1, y1) = edges.starts, edges.ends
    first_y, last_y = y0.clip(top, bottom), y1.clip(top, bottom)
    slopes = (x1 - x0) / np.where(y1 == y0, np.inf, y1 - y0)
    first_x, last_x = x0 + (first_y - y0) * slopes, x0 + (last_y - y0) * slopes
    low, high = np.minimum(first_x, last_x), np.maximum(first_x, last_x)
    widths = _mean_excess(low - left, high - left) - _mean_excess(low - right, high - right)
    by_polygon = np.bincount(edges.polygons, widths * (last_y - first_y))
    owners = np.zeros(len(by_polygon), np.int64)
    owners[edges.polygons] = edges.objects
    return np.bincount(owners, np.abs(by_polygon), near.shape[1])


def _mean_excess(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the mean of max(x, 0) as x goes evenly from `low` to `high`."""
    partly_above = high.clip(min=0) ** 2 / (2 * (high - low)).clip(min=1e-30)
    return np.where(low >= 0, (low + high) / 2, partly_above)
