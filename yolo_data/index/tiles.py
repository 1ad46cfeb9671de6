"""Cutting large images into tiles, each of which is a row of the Index with clipped labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, NamedTuple

import numpy as np

from yolo_data.config.dataset_keys import MOST_OVERLAP
from yolo_data.errors import DataError
from yolo_data.index.arrays import AnyIndex, IndexArrays, Tiling, take_image_columns
from yolo_data.index.geometry import Geometry
from yolo_data.index.ragged import chunks_of_rows, positions_in_ragged
from yolo_data.index.random_numbers import random_for_tiles_by_content, random_for_tiles_by_path
from yolo_data.layout.padding import positions_in_groups
from yolo_data.support import limits
from yolo_data.support.arguments import FRACTION, between, checked_number, whole_number

_TOUCHING = 0.01  # In pixels. It is the error of a float32 fraction of the largest image.
_PAIRS_AT_A_TIME, _POINTS_AT_A_TIME = 2**20, 2**18
# The fields that may have changed since the tiles were cut, and that the whole images share.
_SHARED_FIELDS = ("parts", "names", "has_names", "notes", "copies", "shares")


class _Shown(NamedTuple):
    """Each pair of a tile and an object that shows in it, sorted by tile and then by object."""

    tiles: np.ndarray  # (M,) int64
    rows: np.ndarray  # (M,) int64, of the whole images' boxes
    corners: np.ndarray  # (M, 4) float64, in pixels of the tile
    shares: np.ndarray  # (M,) float64, as Tiling's `box_shares`


def cut_into_tiles(
    whole: AnyIndex, size: Any, overlap: Any, empty_share: Any, is_tight: bool, is_by_path: bool
) -> AnyIndex:
    """Return the tiles that `Index.tiles` describes.

    Args:
        is_tight: Clip an object that has an outline by that, and not by its box.
        is_by_path: Choose the empty tiles by their images' paths, and not by their content.
    """
    size = whole_number("The tiles' size", size, limits.SMALLEST_TILE)
    checked_number("The tiles' overlap", overlap, between(0, MOST_OVERLAP))
    checked_number("The tiles' empty_share", empty_share, FRACTION)
    if whole.tiling:
        raise DataError(f"The index is already cut into tiles: {whole.origin}.")
    origin = f"{whole.origin} (tiles of {size} px, overlap {overlap:g})"
    step = size - int(np.ceil(size * overlap - 1e-9))
    parents, rectangles = _grid(whole.image_wh, min(size, limits.IMAGE_PIXELS), step)
    index = _cut(whole, parents, rectangles, origin, is_tight)
    return index if empty_share == 1 else _with_fewer_empty(index, empty_share, is_by_path)


def relabel_tiles(index: AnyIndex, relabel: Callable[[AnyIndex], AnyIndex]) -> AnyIndex:
    """Give the whole images other labels with `relabel`, and cut the same tiles from them again."""
    tiling = Tiling.of(index)
    whole = relabel(replace(index.whole, **{name: getattr(index, name) for name in _SHARED_FIELDS}))
    parents, rectangles = tiling.parents, tiling.rectangles
    return _cut(whole, parents, rectangles, index.origin, tiling.is_tight, tiling.is_by_content)


def with_tight_boxes(index: AnyIndex, is_tight: bool) -> AnyIndex:
    """Cut the tiles again, if this value of `dataset.tight_boxes` would give them other boxes."""
    tiling = index.tiling
    if not tiling:
        return index
    if is_tight:
        is_outdated = not tiling.is_tight and index.whole.follows_outline.any()
    else:
        is_outdated = tiling.follows_outline.any()
    if not is_outdated:
        return index
    index = replace(index, tiling=replace(tiling, is_tight=is_tight))
    return relabel_tiles(index, lambda whole: whole)


def _grid(image_wh: np.ndarray, size: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's image and rectangle, row by row."""
    last = (image_wh - size).clip(min=0)  # The top left corner of each image's last tile.
    across, down = (-(-last // min(step, size)) + 1).T
    if (count := int((across * down).sum())) > limits.TILES:
        raise DataError(
            f"There would be {count} tiles, and there may be {limits.TILES}. Raise their size "
            "(dataset.tile_size) or lower their overlap (dataset.tile_overlap)."
        )
    parents = np.arange(len(image_wh)).repeat(across * down)
    rows, columns = np.divmod(positions_in_groups(across * down), across[parents])
    top_left = np.minimum(np.column_stack([columns, rows]) * min(step, size), last[parents])
    return parents, np.hstack([top_left, np.minimum(top_left + size, image_wh[parents])])


def _with_fewer_empty(index: AnyIndex, share: float, is_by_path: bool) -> AnyIndex:
    tiling, is_kept = Tiling.of(index), np.diff(index.box_offsets) > 0
    if not is_kept.any():
        raise DataError(
            f"No tile has a box, so an empty_share below 1 leaves none: {index.origin}."
        )
    empty, most_empty = np.flatnonzero(~is_kept), int(is_kept.sum() * share / (1 - share) + 1e-9)

    def choose(numbers: np.ndarray) -> np.ndarray:
        return np.sort(empty[np.argsort(numbers[empty], kind="stable")[:most_empty]])

    by_content = choose(random_for_tiles_by_content(tiling))
    by_path = choose(random_for_tiles_by_path(tiling))
    # States of release 0.3.0, which went by path, hold only if the two choices agree.
    is_by_content = not is_by_path and not np.array_equal(by_content, by_path)
    is_kept[by_content if is_by_content else by_path] = True
    choice = f"at most {share:g} empty, by content" if is_by_content else f"at most {share:g} empty"
    parents, rectangles = tiling.parents[is_kept], tiling.rectangles[is_kept]
    origin = f"{index.origin} ({choice})"
    return _cut(index.whole, parents, rectangles, origin, tiling.is_tight, is_by_content)


def _cut(
    whole: AnyIndex,
    parents: np.ndarray,
    rectangles: np.ndarray,
    origin: str,
    is_tight: bool,
    is_by_content: bool = False,
) -> AnyIndex:
    """Return the tiles with these (N,) images of `whole`, and these (N, 4) corners in them."""
    shown = _boxes_shown(whole, parents, rectangles)
    if is_tight and whole.follows_outline.any():
        shown = _outlines_shown(shown, whole, parents, rectangles)
    tiles, rows, corners, shares = shown
    follows_outline = whole.follows_outline[rows] if is_tight else np.zeros(len(rows), bool)
    top_left = rectangles[tiles, :2]
    tile_wh = rectangles[tiles, 2:] - top_left
    low, high = corners[:, :2], corners[:, 2:]
    box_columns = [whole.box_rows[rows, :1], (low + high) / 2 / tile_wh, (high - low) / tile_wh]
    geometry = None
    if whole.geometry:
        scales = whole.image_wh[parents[tiles]] / tile_wh
        geometry = _in_tile_fractions(whole.geometry.taken(rows), scales, top_left / tile_wh)
    shares = shares.clip(max=1).astype(np.float32)
    return replace(
        take_image_columns(whole, parents),
        image_wh=rectangles[:, 2:] - rectangles[:, :2],
        box_rows=np.hstack(box_columns).astype(np.float32),
        box_offsets=np.searchsorted(tiles, np.arange(len(parents) + 1)),
        geometry=geometry,
        origin=origin,
        tiling=Tiling(whole, parents, rectangles, shares, follows_outline, is_tight, is_by_content),
    )


def _boxes_shown(whole: IndexArrays, parents: np.ndarray, rectangles: np.ndarray) -> _Shown:
    """Clip each box to each tile in which it shows."""
    tiles, rows = _overlapping(whole, parents, rectangles)
    corners, top_left = _corners(whole, rows, parents[tiles]), rectangles[tiles, :2]
    tile_wh = rectangles[tiles, 2:] - top_left
    clipped = (corners - np.tile(top_left, 2)).clip(0, np.tile(tile_wh, 2))
    most_wh = np.minimum(corners[:, 2:] - corners[:, :2], tile_wh)
    return _Shown(tiles, rows, clipped, ((clipped[:, 2:] - clipped[:, :2]) / most_wh).prod(axis=1))


def _outlines_shown(
    boxes: _Shown, whole: IndexArrays, parents: np.ndarray, rectangles: np.ndarray
) -> _Shown:
    """Narrow the boxes that an edge has cut to their outlines, and drop those that hold none."""
    assert whole.geometry
    uncut = _corners(whole, boxes.rows, parents[boxes.tiles])
    sides = uncut[:, 2:] - uncut[:, :2]
    is_cut = (sides - (boxes.corners[:, 2:] - boxes.corners[:, :2]) > _TOUCHING).any(axis=1)
    cut = np.flatnonzero(is_cut & whole.follows_outline[boxes.rows])
    if not len(cut):
        return boxes
    windows = rectangles[boxes.tiles[cut]]
    scales = np.tile(whole.image_wh[parents[boxes.tiles[cut]]], 2)
    # The window is narrowed a little, so that an outline that only touches it stays outside.
    narrowed = windows + np.array([1, 1, -1, -1]) * _TOUCHING
    bounds, outline_shares = _clip_outlines(whole.geometry, boxes.rows[cut], narrowed / scales)
    bounds = bounds * scales
    bounds = np.where(np.abs(bounds - narrowed) < _TOUCHING / 2, windows, bounds)

    corners, shares, is_kept = boxes.corners.copy(), boxes.shares.copy(), np.ones_like(is_cut)
    corners[cut] = bounds - np.tile(windows[:, :2], 2)
    # No tile can show all of an object that is larger than itself.
    tiles_needed = (sides[cut] / (windows[:, 2:] - windows[:, :2])).clip(min=1).prod(axis=1)
    shares[cut] = outline_shares * tiles_needed
    is_kept[cut] = (bounds[:, 2:] - bounds[:, :2] > _TOUCHING).all(axis=1)
    return _Shown(boxes.tiles[is_kept], boxes.rows[is_kept], corners[is_kept], shares[is_kept])


def _overlapping(
    whole: IndexArrays, parents: np.ndarray, rectangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair of a tile and a box that shows in it, sorted by tile and then by box."""
    counts = np.diff(whole.box_offsets)[parents]
    every_row = np.arange(len(whole.box_rows))
    x0, y0, x1, y1 = _corners(whole, every_row, whole.images_of(every_row)).T.copy()
    found = []
    for chunk in chunks_of_rows(counts, _PAIRS_AT_A_TIME):
        tiles = chunk.repeat(counts[chunk])
        rows = positions_in_ragged(whole.box_offsets, parents[chunk])
        for axis, (lows, highs) in enumerate(((x0, x1), (y0, y1))):
            low, high = lows[rows], highs[rows]
            tile_low, tile_high = rectangles[tiles, axis], rectangles[tiles, axis + 2]
            overlap = np.minimum(high, tile_high) - np.maximum(low, tile_low)
            is_shown = overlap > np.minimum((high - low) / 2, _TOUCHING)
            tiles, rows = tiles[is_shown], rows[is_shown]
        found.append((tiles, rows))
    tiles, rows = map(np.concatenate, zip(*found))
    return tiles, rows


def _corners(whole: IndexArrays, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return x0, y0, x1, y1 in pixels, for some boxes and the image of each."""
    centres, sides = np.hsplit(whole.box_rows[rows, 1:] * np.tile(whole.image_wh[images], 2), 2)
    return np.hstack([centres - sides / 2, centres + sides / 2])


def _in_tile_fractions(geometry: Geometry, scales: np.ndarray, shifts: np.ndarray) -> Geometry:
    """Scale and shift shapes. Outlines may reach past their tile, since the plan clips them."""
    lengths, keypoints = np.diff(geometry.point_offsets), geometry.keypoints.copy()
    points = geometry.points * scales.repeat(lengths, axis=0) - shifts.repeat(lengths, axis=0)
    keypoints[..., :2] = keypoints[..., :2] * scales[:, None] - shifts[:, None]
    is_inside = (np.abs(keypoints[..., :2] - 0.5) <= 0.5 + 1e-6).all(axis=2)
    is_shown = is_inside & (keypoints[..., 2] > 0)
    keypoints = np.where(is_shown[..., None], keypoints.clip(0, [1, 1, np.inf]), 0)
    points, keypoints = points.astype(np.float32), keypoints.astype(np.float32)
    return replace(geometry, points=points, keypoints=keypoints)


# Clipping outlines. This is plain numpy, so that opening a dataset needs no compiler.


class _Edges(NamedTuple):
    """The E edges of some polygons. x and y are the first axis, since a short last one is slow."""

    starts: np.ndarray  # (2, E) float64
    ends: np.ndarray  # (2, E) float64
    polygons: np.ndarray  # (E,) int64, ascending
    objects: np.ndarray  # (E,) int64, ascending

    def only(self, chosen: np.ndarray) -> _Edges:
        return _Edges(*(column[..., chosen] for column in self))


def _clip_outlines(
    geometry: Geometry, rows: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Clip the outlines of (n,) `rows` to (n, 4) corners, which are fractions of the image.

    Return the (n, 4) corners around what is left, with x0 above x1 where nothing is, and the (n,)
    shares that it has of each outline's area.
    """
    bounds, shares = np.empty((len(rows), 4)), np.empty(len(rows))
    lengths = geometry.point_offsets[rows + 1] - geometry.point_offsets[rows]
    for chunk in chunks_of_rows(lengths, _POINTS_AT_A_TIME):
        edges = _edges_of(geometry.taken(rows[chunk]))
        top_left, bottom_right = windows[chunk, :2].T, windows[chunk, 2:].T
        bounds[chunk] = _clipped_bounds(edges, top_left, bottom_right)
        whole_areas = _areas(edges, np.zeros_like(top_left), np.ones_like(bottom_right))
        shares[chunk] = _areas(edges, top_left, bottom_right) / whole_areas.clip(min=1e-30)
    return bounds, shares.clip(max=1)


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


def _clipped_bounds(edges: _Edges, top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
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
    polygons = crossing.polygons[is_right]
    _, firsts, counts = np.unique(polygons, return_index=True, return_counts=True)
    return crossing.objects[is_right][firsts[counts % 2 == 1]]


def _areas(edges: _Edges, top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    """Add up, with its sign, the part of the window that lies to the left of each edge."""
    left, top = top_left.take(edges.objects, 1)
    right, bottom = bottom_right.take(edges.objects, 1)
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
