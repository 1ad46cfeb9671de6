"""Choosing the tiles of each image."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from yolo_data.config.dataset_keys import MOST_OVERLAP
from yolo_data.errors import DataError
from yolo_data.index.arrays import Tiling
from yolo_data.index.geometry import Geometry
from yolo_data.index.outline_clipping import pieces_within
from yolo_data.index.parts import IMAGE_COLUMNS
from yolo_data.index.ragged import places_in_runs, taken_runs
from yolo_data.index.random_numbers import tile_draws, tile_draws_by_path
from yolo_data.layout.padding import positions_in_groups
from yolo_data.support import limits
from yolo_data.support.arguments import is_number, whole_number
from yolo_data.support.wording import quoted

if TYPE_CHECKING:
    from yolo_data.index.index import Index


def cut_into_tiles(
    whole: Index, size: Any, overlap: Any, empty_share: Any, is_tight: bool, is_by_path: bool
) -> Index:
    """`is_by_path` is the key `dataset.empty_tiles_by_path`."""
    size = whole_number("The tiles' size", size, limits.SMALLEST_TILE)
    for name, value, most in (("overlap", overlap, MOST_OVERLAP), ("empty_share", empty_share, 1)):
        if not is_number(value) or not 0 <= value <= most:
            raise DataError(f"The tiles' {name} must be from 0 to {most}, not {quoted(value)}.")
    if whole.tiling:
        raise DataError(f"The index is already cut into tiles: {whole.origin}.")
    origin = f"{whole.origin} (tiles of {size} px, overlap {overlap:g})"
    step = size - int(np.ceil(size * overlap - 1e-9))
    parents, rectangles = _grid(whole.image_wh, min(size, limits.IMAGE_PIXELS), step)
    index = cut(whole, parents, rectangles, origin, is_tight)
    return index if empty_share == 1 else _with_fewer_empty(index, empty_share, is_by_path)


def _grid(image_wh: np.ndarray, size: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's image and rectangle, row by row."""
    last = (image_wh - size).clip(min=0)
    across, down = (-(-last // min(step, size)) + 1).T
    if (count := int((across * down).sum())) > limits.TILES:
        raise DataError(
            f"There would be {count} tiles, and there may be {limits.TILES}. Raise their size "
            "(dataset.tile_size) or lower their overlap (dataset.tile_overlap)."
        )
    parents = np.arange(len(image_wh)).repeat(across * down)
    rows, columns = np.divmod(positions_in_groups(across * down), across[parents])
    near = np.minimum(np.column_stack([columns, rows]) * min(step, size), last[parents])
    return parents, np.hstack([near, np.minimum(near + size, image_wh[parents])])


def _with_fewer_empty(index: Index, share: float, is_by_path: bool) -> Index:
    assert index.tiling
    is_kept = np.diff(index.box_offsets) > 0
    if not is_kept.any():
        raise DataError(
            f"No tile has a box, so an empty_share below 1 leaves none: {index.origin}."
        )
    empty, room = np.flatnonzero(~is_kept), int(is_kept.sum() * share / (1 - share) + 1e-9)
    by_content, by_path = (
        np.sort(empty[np.argsort(draws(index)[empty], kind="stable")[:room]])
        for draws in (tile_draws, tile_draws_by_path)
    )
    # States and pixel caches of release 0.3.0, which went by path, hold only if the two agree.
    is_by_content = not is_by_path and not np.array_equal(by_content, by_path)
    is_kept[by_content if is_by_content else by_path] = True
    parents, rectangles = index.tiling.parents[is_kept], index.tiling.rectangles[is_kept]
    choice = f"at most {share:g} empty, by content" if is_by_content else f"at most {share:g} empty"
    origin = f"{index.origin} ({choice})"
    thinned = cut(index.whole, parents, rectangles, origin, index.tiling.is_tight)
    assert thinned.tiling
    return replace(thinned, tiling=replace(thinned.tiling, is_by_content=is_by_content))


_TOUCHING = 0.01  # In pixels. It is the error of a float32 fraction of the largest image.
_PAIRS_AT_A_TIME = 2**20
_NOT_BY_ROW = ("parts", "names", "has_names", "notes", "copies", "shares")


class _Shown(NamedTuple):
    """Each pair of a tile and an object that shows in it, in the order of both."""

    tiles: np.ndarray  # (M,) int64
    rows: np.ndarray  # (M,) int64, of the whole images' boxes
    corners: np.ndarray  # (M, 4) float64, in pixels of the tile
    shares: np.ndarray  # (M,) float64, as Tiling's `box_shares`


def cut(
    whole: Index, parents: np.ndarray, rectangles: np.ndarray, origin: str, is_tight: bool
) -> Index:
    """Return the tiles with these (N,) rows of `whole`, and these (N, 4) corners in them.

    With `is_tight`, an object that has an outline is cut by that, and not by its box.
    """
    shown = _boxes_shown(whole, parents, rectangles)
    if is_tight and whole.follows_outline.any():
        shown = _outlines_shown(shown, whole, parents, rectangles)
    tiles, rows, corners, shares = shown
    follows_outline = whole.follows_outline[rows] if is_tight else np.zeros(len(rows), bool)
    near, (low, high) = rectangles[tiles, :2], np.hsplit(corners, 2)
    tile_wh = rectangles[tiles, 2:] - near
    fractions = [(low + high) / 2 / tile_wh, (high - low) / tile_wh]
    box_shares = shares.clip(max=1).astype(np.float32)
    scales = whole.image_wh[parents[tiles]] / tile_wh
    path_bytes, path_offsets = taken_runs(whole.path_bytes, whole.path_offsets, parents)
    columns = {name: getattr(whole, name).take(parents, axis=0) for name in IMAGE_COLUMNS}
    return replace(
        whole,
        **{**columns, "image_wh": rectangles[:, 2:] - rectangles[:, :2]},
        path_bytes=path_bytes,
        path_offsets=path_offsets,
        box_rows=np.hstack([whole.box_rows[rows, :1], *fractions]).astype(np.float32),
        box_offsets=np.searchsorted(tiles, np.arange(len(parents) + 1)),
        geometry=whole.geometry and _moved(whole.geometry.taken(rows), scales, near / tile_wh),
        origin=origin,
        tiling=Tiling(whole, parents, rectangles, box_shares, follows_outline, is_tight),
    )


def cut_again(index: Index, relabelled: Callable[[Index], Index]) -> Index:
    """Return the same tiles, from the whole images once those have been given other labels."""
    assert index.tiling
    since_the_cut = {name: getattr(index, name) for name in _NOT_BY_ROW}
    whole = relabelled(replace(index.whole, **since_the_cut))
    tiling = index.tiling
    again = cut(whole, tiling.parents, tiling.rectangles, index.origin, tiling.is_tight)
    assert again.tiling
    return replace(again, tiling=replace(again.tiling, is_by_content=tiling.is_by_content))


def with_tightness(index: Index, is_tight: bool) -> Index:
    """Cut a tiled index again if the other rule would give it other boxes."""
    tiling = index.tiling
    if not tiling:
        return index
    if is_tight:
        is_outdated = not tiling.is_tight and index.whole.follows_outline.any()
    else:
        is_outdated = tiling.follows_outline.any()
    if not is_outdated:
        return index
    return cut_again(replace(index, tiling=replace(tiling, is_tight=is_tight)), lambda same: same)


def _boxes_shown(whole: Index, parents: np.ndarray, rectangles: np.ndarray) -> _Shown:
    tiles, rows = _overlapping(whole, parents, rectangles)
    corners, near = _corners(whole, rows, parents[tiles]), rectangles[tiles, :2]
    tile_wh = rectangles[tiles, 2:] - near
    clipped = (corners - np.tile(near, 2)).clip(0, np.tile(tile_wh, 2))
    most = np.minimum(corners[:, 2:] - corners[:, :2], tile_wh)
    return _Shown(tiles, rows, clipped, ((clipped[:, 2:] - clipped[:, :2]) / most).prod(axis=1))


def _outlines_shown(
    boxes: _Shown, whole: Index, parents: np.ndarray, rectangles: np.ndarray
) -> _Shown:
    """Narrow the boxes that an edge has cut to their outlines, and drop those that hold none."""
    assert whole.geometry
    uncut = _corners(whole, boxes.rows, parents[boxes.tiles])
    sides = uncut[:, 2:] - uncut[:, :2]
    is_cut = (sides - (boxes.corners[:, 2:] - boxes.corners[:, :2]) > _TOUCHING).any(axis=1)
    places = np.flatnonzero(is_cut & whole.follows_outline[boxes.rows])
    if not len(places):
        return boxes
    windows = rectangles[boxes.tiles[places]]
    scales = np.tile(whole.image_wh[parents[boxes.tiles[places]]], 2)
    # The window is narrowed a little, so that an outline that only touches it stays outside.
    narrowed = windows + np.array([1, 1, -1, -1]) * _TOUCHING
    pieces = pieces_within(whole.geometry, boxes.rows[places], narrowed / scales)
    bounds = pieces.bounds * scales
    bounds = np.where(np.abs(bounds - narrowed) < _TOUCHING / 2, windows, bounds)

    corners, shares, is_kept = boxes.corners.copy(), boxes.shares.copy(), np.ones_like(is_cut)
    corners[places] = bounds - np.tile(windows[:, :2], 2)
    # No tile can show all of an object that is larger than itself.
    tiles_needed = (sides[places] / (windows[:, 2:] - windows[:, :2])).clip(min=1).prod(axis=1)
    shares[places] = pieces.shares * tiles_needed
    is_kept[places] = (bounds[:, 2:] - bounds[:, :2] > _TOUCHING).all(axis=1)
    return _Shown(boxes.tiles[is_kept], boxes.rows[is_kept], corners[is_kept], shares[is_kept])


def _overlapping(
    whole: Index, parents: np.ndarray, rectangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair of a tile and a box that shows in it, in the order of both."""
    counts = np.diff(whole.box_offsets)[parents]
    chunks = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_A_TIME)) + 1
    every_row = np.arange(len(whole.box_rows))
    x0, y0, x1, y1 = _corners(whole, every_row, whole.images_of(every_row)).T.copy()
    found = []
    for own in np.split(np.arange(len(parents)), chunks):
        tiles, rows = own.repeat(counts[own]), places_in_runs(whole.box_offsets, parents[own])
        for axis, (lows, highs) in enumerate(((x0, x1), (y0, y1))):
            low, high = lows[rows], highs[rows]
            shown = np.minimum(high, rectangles[tiles, axis + 2]) - low.clip(
                rectangles[tiles, axis]
            )
            is_shown = shown > np.minimum((high - low) / 2, _TOUCHING)
            tiles, rows = tiles[is_shown], rows[is_shown]
        found.append((tiles, rows))
    tiles, rows = map(np.concatenate, zip(*found))
    return tiles, rows


def _corners(whole: Index, rows: np.ndarray, images: np.ndarray) -> np.ndarray:
    centres, sides = np.hsplit(whole.box_rows[rows, 1:] * np.tile(whole.image_wh[images], 2), 2)
    return np.hstack([centres - sides / 2, centres + sides / 2])


def _moved(geometry: Geometry, scales: np.ndarray, shifts: np.ndarray) -> Geometry:
    """Shapes are left to reach past their tile, since the plan cuts them at its edge anyway."""
    lengths, keypoints = np.diff(geometry.point_offsets), geometry.keypoints.copy()
    points = geometry.points * scales.repeat(lengths, axis=0) - shifts.repeat(lengths, axis=0)
    keypoints[..., :2] = keypoints[..., :2] * scales[:, None] - shifts[:, None]
    is_shown = (np.abs(keypoints[..., :2] - 0.5) <= 0.5 + 1e-6).all(axis=2) & (
        keypoints[..., 2] > 0
    )
    keypoints = np.where(is_shown[..., None], keypoints.clip(0, [1, 1, np.inf]), 0)
    return replace(
        geometry, points=points.astype(np.float32), keypoints=keypoints.astype(np.float32)
    )
