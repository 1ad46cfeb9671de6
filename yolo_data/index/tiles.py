"""Cutting large images into tiles, each of which is a row of the Index with clipped labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, NamedTuple

import numpy as np

from yolo_data.config.dataset_keys import MOST_OVERLAP
from yolo_data.errors import DataError
from yolo_data.index.arrays import AnyIndex, IndexArrays, Tiling, take_image_columns
from yolo_data.index.geometry import Geometry
from yolo_data.index.outline_clipping import clip_outlines
from yolo_data.index.ragged import chunks_of_rows, positions_in_ragged
from yolo_data.index.random_numbers import random_for_tiles_by_content, random_for_tiles_by_path
from yolo_data.layout.padding import positions_in_groups
from yolo_data.support import limits
from yolo_data.support.arguments import FRACTION, between, checked_number, whole_number

_TOUCHING = 0.01  # In pixels. It is the error of a float32 fraction of the largest image.
_PAIRS_AT_A_TIME = 2**20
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
    clipped = clip_outlines(whole.geometry, boxes.rows[cut], narrowed / scales)
    bounds = clipped.bounds * scales
    bounds = np.where(np.abs(bounds - narrowed) < _TOUCHING / 2, windows, bounds)

    corners, shares, is_kept = boxes.corners.copy(), boxes.shares.copy(), np.ones_like(is_cut)
    corners[cut] = bounds - np.tile(windows[:, :2], 2)
    # No tile can show all of an object that is larger than itself.
    tiles_needed = (sides[cut] / (windows[:, 2:] - windows[:, :2])).clip(min=1).prod(axis=1)
    shares[cut] = clipped.shares * tiles_needed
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
        tiles, rows = (
            chunk.repeat(counts[chunk]),
            positions_in_ragged(whole.box_offsets, parents[chunk]),
        )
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
    return replace(
        geometry, points=points.astype(np.float32), keypoints=keypoints.astype(np.float32)
    )
