"""Turning what was found in tiles into what was found in their whole images."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple

import numpy as np

from yolo_data.detect.evaluation.coco_shapes import mask_tools
from yolo_data.detect.evaluation.mask_runs import Runs
from yolo_data.detect.evaluation.rotated import upright_boxes
from yolo_data.detect.evaluation.seams import Views, merged
from yolo_data.errors import DataError
from yolo_data.index import Tiling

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
        shapes = [shape for tile in tiles for shape in found.shapes[tile]]
        views = _views(found, tiles, tiling, shapes)
        rows, oriented, sources = merged(views, wh)
        if oriented is not None:
            whole.oriented[parent] = oriented
            rows[:, :4] = upright_boxes(oriented).clip(0, np.tile(wh, 2))
        rows[:, 2:4] -= rows[:, :2]
        whole.rows[parent] = rows
        whole.shapes[parent] = [_joined(members, shapes, views, wh) for members in sources]
    return whole


def _views(found: Found, tiles: list[int], tiling: Tiling, shapes: list[Shapes]) -> Views:
    """Move the detections of an image's tiles into that image."""
    rows = np.concatenate([found.rows[tile] for tile in tiles])
    tile_of_row = np.repeat(tiles, [len(found.rows[tile]) for tile in tiles])
    rectangles = tiling.rectangles[tile_of_row]
    rows[:, :2] += rectangles[:, :2]
    rows[:, 2:4] += rows[:, :2]
    oriented = masks = None
    if turned := [found.oriented[tile] for tile in tiles if tile in found.oriented]:
        oriented = np.concatenate(turned)
        _check_all_have("an oriented box", len(oriented), len(rows))
        oriented[:, :2] += rectangles[:, :2]
    if outlined := [shape["segmentation"] for shape in shapes if "segmentation" in shape]:
        _check_all_have("a mask", len(outlined), len(rows))
        corners = rectangles[:, :2].tolist()
        masks = [Runs.of_tile(mask, *corner) for mask, corner in zip(outlined, corners)]
    return Views(rows, tile_of_row, rectangles, oriented, masks)


def _check_all_have(shape: str, count: int, total: int) -> None:
    if count != total:
        raise DataError(
            f"Only {count} of the {total} detections in an image's tiles have {shape}, so they "
            "cannot be merged. Give every batch the same kind of detections."
        )


def _joined(members: list[int], shapes: list[Shapes], views: Views, wh: np.ndarray) -> Shapes:
    """Join the masks and the keypoints of some views of one object."""
    joined = dict(shapes[members[0]]) or shapes[members[0]]  # Plain ones share one empty dict.
    if views.masks is not None:
        runs = mask_tools().merge([views.masks[view].encoded(*wh.tolist()) for view in members])
        joined["segmentation"] = {**runs, "counts": runs["counts"].decode()}
    if "keypoints" in joined:  # Each comes from the view in which it lies farthest from an edge.
        points = np.array([shapes[view]["keypoints"] for view in members], float)
        points, tiles = points.reshape(len(members), -1, 3), views.rectangles[members, None]
        points[..., :2] += tiles[..., :2]
        insets = np.minimum(points[..., :2] - tiles[..., :2], tiles[..., 2:] - points[..., :2])
        best = insets.min(axis=2).argmax(axis=0)
        joined["keypoints"] = points[best, np.arange(len(best))].round(3).ravel().tolist()
    return joined
