"""Turning what was found in tiles into what was found in their whole images."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.coco_shapes import mask_tools
from yolo_data.detect.seams import Piece, merged
from yolo_data.index.tiling.record import Tiling

Shapes = Dict[str, Any]  # Of one detection, with COCO's keys.


class Found(NamedTuple):
    """By the place of each image or tile."""

    rows: dict[int, np.ndarray]  # (n, 6): x, y, w, h, score, class; best first
    shapes: dict[int, list[Shapes]]  # For the same rows.
    # (n, 5): cx, cy, w, h, angle, for the same rows. An image without oriented detections has none.
    oriented: dict[int, np.ndarray]


def stitched(found: Found, tiling: Tiling) -> Found:
    """An image counts once all its tiles have been found."""
    whole = Found({}, {}, {})
    for parent in np.unique(tiling.parents[list(found.rows)]).tolist():
        tiles, wh = tiling.tiles_of(parent).tolist(), tiling.whole.image_wh[parent]
        if not all(tile in found.rows for tile in tiles):
            continue
        pieces = [_piece(found.rows[tile], tiling.rectangles[tile]) for tile in tiles]
        views = [(own, tiling.rectangles[tile]) for tile in tiles for own in found.shapes[tile]]
        rows, sources = merged(pieces, wh)
        rows[:, 2:4] -= rows[:, :2]
        whole.rows[parent] = rows
        whole.shapes[parent] = [_joined([views[view] for view in own], wh) for own in sources]
    return whole


def _piece(rows: np.ndarray, rectangle: np.ndarray) -> Piece:
    near = rows[:, :2] + rectangle[:2]
    return Piece(rectangle, np.hstack([near, near + rows[:, 2:4], rows[:, 4:]]))


def _joined(views: Sequence[tuple[Shapes, np.ndarray]], wh: np.ndarray) -> Shapes:
    shapes = dict(views[0][0]) or views[0][0]  # Plain detections share one empty dict.
    if "segmentation" in shapes:
        runs = mask_tools().merge([_moved(own["segmentation"], tile, wh) for own, tile in views])
        shapes["segmentation"] = {**runs, "counts": runs["counts"].decode()}
    if "keypoints" in shapes:  # Each comes from the view in which it lies farthest from an edge.
        points = np.array([np.reshape(own["keypoints"], (-1, 3)) for own, _ in views], float)
        tiles = np.array([tile for _, tile in views])[:, None]
        points[..., :2] += tiles[..., :2]
        insets = np.minimum(points[..., :2] - tiles[..., :2], tiles[..., 2:] - points[..., :2])
        best = insets.min(axis=2).argmax(axis=0)
        shapes["keypoints"] = points[best, np.arange(len(best))].round(3).ravel().tolist()
    return shapes


def _moved(runs: dict[str, Any], rectangle: np.ndarray, wh: np.ndarray) -> dict[str, Any]:
    """Move a tile's run lengths into its image, without drawing a mask of that size."""
    (left, top), (width, height) = rectangle[:2].tolist(), wh.tolist()
    columns = np.pad(mask_tools().decode(runs).T, [(0, 0), (1, 1)])
    x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
    counts = np.diff([0, *((x + left) * height + y + top).tolist(), width * height]).tolist()
    return dict(
        mask_tools().frPyObjects({"size": [height, width], "counts": counts}, height, width)
    )
