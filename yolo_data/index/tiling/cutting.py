"""Making the rows of given tiles, with their labels."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Callable

import numpy as np

from yolo_data.index.geometry.record import Geometry
from yolo_data.index.parts import IMAGE_COLUMNS
from yolo_data.index.runs import places_in_runs, taken_runs
from yolo_data.index.tiling.record import Tiling

if TYPE_CHECKING:
    from yolo_data.index.record import Index

_TOUCHING = 0.01  # In pixels. It is the error of a float32 fraction of the largest image.
_PAIRS_AT_A_TIME = 2**20
_NOT_BY_ROW = ("parts", "names", "has_names", "notes", "copies", "shares")


def cut(whole: Index, parents: np.ndarray, rectangles: np.ndarray, origin: str) -> Index:
    """Return the tiles with these (N,) rows of `whole`, and these (N, 4) corners in them."""
    tiles, rows = _overlapping(whole, parents, rectangles)
    corners, near = _corners(whole, rows, parents[tiles]), rectangles[tiles, :2]
    tile_wh = rectangles[tiles, 2:] - near
    low, high = np.hsplit((corners - np.tile(near, 2)).clip(0, np.tile(tile_wh, 2)), 2)
    fractions = [(low + high) / 2 / tile_wh, (high - low) / tile_wh]
    most = np.minimum(corners[:, 2:] - corners[:, :2], tile_wh)
    shares = ((high - low) / most).prod(axis=1).clip(max=1).astype(np.float32)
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
        tiling=Tiling(whole, parents, rectangles, shares),
    )


def cut_again(index: Index, relabelled: Callable[[Index], Index]) -> Index:
    """Return the same tiles, from the whole images once those have been given other labels."""
    assert index.tiling
    since_the_cut = {name: getattr(index, name) for name in _NOT_BY_ROW}
    whole = relabelled(replace(index.whole, **since_the_cut))
    return cut(whole, index.tiling.parents, index.tiling.rectangles, index.origin)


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
