"""Merging the detections in an image's tiles into detections in the whole image.

A view is one detection in one tile, and an object may have a view in each of several tiles.
Suppression by IoU cannot tell which views belong together, since the parts of a cut object overlap
little. Here two views are compared only in the window that both tiles show, where they must agree.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.geometry import (
    corners_of,
    ious_of,
    shared_areas,
    tightest_box,
    touching_pairs,
    upright_boxes,
)
from yolo_data.detect.evaluation.objects import Detected, corners_from
from yolo_data.detect.evaluation.shapes import MaskRuns, mask_tools
from yolo_data.errors import DataError
from yolo_data.index import Tiling

_OUTWARDS = np.array([-1, -1, 1, 1])  # For x0, y0, x1, y1.
_SHAPE_NAMES = {"oriented": "an oriented box", "masks": "a mask", "keypoints": "keypoints"}
_PAIRS_AT_A_TIME = 2**16
_CREDIBLE_SHARE = 0.9  # Of the score of an object's best view.
_AT_EDGE = 2.0  # In pixels. A box that ends this near an inner edge of its tile may go on.
_LEAST_AGREEMENT = 0.5  # Of the smaller of two shapes.
_FIT_POWER = 4  # So that a close fit counts for more than a high score.
_LEAST_CONSISTENCY = 0.8  # An IoU that overlooks the sides which the window may have changed.
# Two sides at one position multiply a fit by 6, and two that are a pixel apart by 1.05.
_SAME_SIDE_REWARD, _SAME_SIDE_NOISE = 0.05, 0.01


def merge_tiles(by_tile: Mapping[int, Detected], tiling: Tiling) -> dict[int, Detected]:
    """Return the detections in each whole image of which `by_tile` has all tiles."""
    by_image = {}
    for image in np.unique(tiling.parents[list(by_tile)]).tolist():
        tiles = tiling.tiles_of(image).tolist()
        if all(tile in by_tile for tile in tiles):
            detected = _joined([by_tile[tile] for tile in tiles])
            image_wh = tiling.whole.image_wh[image]
            merged = merge_views(detected, tiling.rectangles[detected.images], image_wh)
            by_image[image] = merged._replace(images=np.full(len(merged.scores), image))
    return by_image


def merge_views(in_tiles: Detected, rectangles: np.ndarray, image_wh: np.ndarray) -> Detected:
    """Merge the detections in one image's tiles. `rectangles` has each one's tile, as (n, 4).

    An object takes the score of its best view. It takes the shape of its best view that shows all
    of it, or else the shape of all its views together.
    """
    views = _Views.of(in_tiles, rectangles, image_wh)
    object_ids = _object_ids(_matches(views), views.tiles.tolist())
    objects: dict[int, list[int]] = {}
    for view in np.argsort(-views.scores, kind="stable").tolist():
        objects.setdefault(object_ids[view], []).append(view)

    best = np.array([members[0] for members in objects.values()], np.int64)
    sources = [_shape_sources(members, views) for members in objects.values()]
    corners = views.corners[best]
    oriented = masks = keypoints = None
    if views.oriented is not None:
        oriented = np.array([_oriented_around(views.oriented[chosen]) for chosen in sources])
        corners = upright_boxes(oriented).clip(0, np.tile(image_wh, 2))
    else:
        for row, (members, chosen) in enumerate(zip(objects.values(), sources)):
            if len(members) > 1:
                boxes = views.corners[chosen]
                corners[row, :2], corners[row, 2:] = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    if views.masks is not None:
        masks = np.array([_union(views.masks, chosen, image_wh) for chosen in sources], object)
    if views.keypoints is not None:
        points = views.keypoints
        keypoints = np.array([_best_seen(points[chosen], rectangles[chosen]) for chosen in sources])
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    scores, classes = views.scores[best], views.classes[best]
    return Detected(views.tiles[best], classes, xywh, scores, oriented, masks, keypoints)


class _Views(NamedTuple):
    """The detections in all tiles of one image, in pixels of that image."""

    tiles: np.ndarray  # (n,) the number of each view's tile
    rectangles: np.ndarray  # (n, 4) the corners of each view's tile
    classes: np.ndarray  # (n,)
    scores: np.ndarray  # (n,)
    corners: np.ndarray  # (n, 4): x0, y0, x1, y1
    is_cut: np.ndarray  # (n, 4) whether each side lies at an edge between tiles
    oriented: np.ndarray | None  # (n, 5): cx, cy, w, h, angle
    masks: list[MaskRuns] | None
    keypoints: np.ndarray | None  # (n, K, 2)

    @classmethod
    def of(cls, in_tiles: Detected, rectangles: np.ndarray, image_wh: np.ndarray) -> _Views:
        tiles, classes, xywh, scores, oriented, encoded, keypoints = in_tiles
        origins, masks = rectangles[:, :2], None
        corners = corners_from(np.hstack([xywh[:, :2] + origins, xywh[:, 2:]]))
        is_inner = (rectangles > 0) & (rectangles < np.tile(image_wh, 2))
        is_cut = ((rectangles - corners) * _OUTWARDS <= _AT_EDGE) & is_inner
        if oriented is not None:
            oriented = np.hstack([oriented[:, :2] + origins, oriented[:, 2:]])
        if encoded is not None:
            masks = [MaskRuns.of_tile(mask, *xy) for mask, xy in zip(encoded, origins.tolist())]
        if keypoints is not None:
            keypoints = keypoints + origins[:, None]
        return cls(tiles, rectangles, classes, scores, corners, is_cut, oriented, masks, keypoints)


class _ViewPairs(NamedTuple):
    """Pairs of views in two tiles, and the window of the image that both tiles show."""

    first: np.ndarray  # (P,)
    second: np.ndarray  # (P,)
    windows: np.ndarray  # (P, 4) x0, y0, x1, y1. Tiles without overlap share only a line.

    def taken(self, positions: np.ndarray) -> _ViewPairs:
        return _ViewPairs(*(column[positions] for column in self))

    @property
    def is_line(self) -> np.ndarray:
        """(P, 2): whether a window has no width, and whether it has no height."""
        return np.asarray(self.windows[:, :2] == self.windows[:, 2:])


def _joined(tiles: Sequence[Detected]) -> Detected:
    """Concatenate the detections in an image's tiles, which must all have the same shapes."""
    total = sum(len(tile.scores) for tile in tiles)
    for field, shape in _SHAPE_NAMES.items():
        count = sum(len(tile.scores) for tile in tiles if getattr(tile, field) is not None)
        if count not in (0, total):
            raise DataError(
                f"Only {count} of the {total} detections in an image's tiles have {shape}, so they "
                "cannot be merged. Give every batch the same kind of detections."
            )
    return Detected.joined(tiles)


def _shape_sources(members: list[int], views: _Views) -> list[int]:
    """Choose the views that give an object its shape. Its best view comes first in `members`."""
    if len(members) == 1:
        return members
    # An object that is partly hidden may go on in another tile, though no edge cuts it in this one.
    scores = views.scores[members]
    credible = views.corners[members][scores >= _CREDIBLE_SHARE * scores[0]]
    for view in members:
        if views.is_cut[view].any():
            continue
        if ((credible - views.rectangles[view]) * _OUTWARDS <= _AT_EDGE).all():
            return [view]
    return members


def _union(masks: Sequence[MaskRuns], chosen: list[int], image_wh: np.ndarray) -> dict[str, Any]:
    runs = mask_tools().merge([masks[view].encoded(*image_wh.tolist()) for view in chosen])
    return {**runs, "counts": runs["counts"].decode()}


def _best_seen(points: np.ndarray, rectangles: np.ndarray) -> np.ndarray:
    """Take each of (views, K, 2) keypoints from the view in which it lies farthest from an edge."""
    insets = np.minimum(points - rectangles[:, None, :2], rectangles[:, None, 2:] - points)
    best = insets.min(axis=2).argmax(axis=0)
    return np.asarray(points[best, np.arange(len(best))].round(3))


def _oriented_around(boxes: np.ndarray) -> np.ndarray:
    """Return the smallest box around some oriented boxes that has the direction of one of them."""
    if len(boxes) == 1:
        return np.asarray(boxes[0])
    return tightest_box(corners_of(boxes).reshape(-1, 2), boxes[:, 4])


def _matches(views: _Views) -> _ViewPairs:
    """Return the pairs that could be one object, with the likeliest first."""
    pairs = _neighbours(views)
    fits = np.zeros(len(pairs.first))
    for start in range(0, len(fits), _PAIRS_AT_A_TIME):
        positions = np.arange(start, min(start + _PAIRS_AT_A_TIME, len(fits)))
        fits[positions] = _fits(pairs.taken(positions), views)
    scores = views.scores.clip(min=1e-9)
    fits *= np.minimum(scores[pairs.first], scores[pairs.second])
    # Tiles that only touch cannot tell one object from two that touch, so their pairs come last.
    order = np.lexsort((pairs.second, pairs.first, -fits, pairs.is_line.any(axis=1)))
    return pairs.taken(order[fits[order] > 0])


def _neighbours(views: _Views) -> _ViewPairs:
    """Return the pairs of one class whose boxes touch, in tiles that share more than a corner."""
    boxes, classes = views.corners + _AT_EDGE * _OUTWARDS, views.classes
    first, second = touching_pairs(boxes, classes, boxes, classes)
    is_across = views.tiles[first] < views.tiles[second]
    first, second = first[is_across], second[is_across]
    near = np.maximum(views.rectangles[first, :2], views.rectangles[second, :2])
    far = np.minimum(views.rectangles[first, 2:], views.rectangles[second, 2:])
    tiles_meet = (near <= far).all(axis=1) & (near < far).any(axis=1)
    return _ViewPairs(first, second, np.hstack([near, far])).taken(tiles_meet)


def _fits(pairs: _ViewPairs, views: _Views) -> np.ndarray:
    """Return how well each pair fits, going by the most exact shapes that its views have."""
    if views.oriented is not None:
        return _fit_of_oriented(pairs, views.oriented)
    fits = _fit_of_boxes(pairs, views.corners, views.is_cut)
    if views.masks is not None:
        has_mask = np.array([len(mask.columns) > 0 for mask in views.masks])
        have_masks = has_mask[pairs.first] & has_mask[pairs.second]
        fits[have_masks] = _fit_of_masks(pairs.taken(have_masks), views.masks)
    return fits


def _object_ids(matches: _ViewPairs, tiles: list[int]) -> list[int]:
    """Number each view's object, joining the likeliest pairs first.

    Two detections in one tile are never joined, since the detector kept them apart.
    """
    object_ids = list(range(len(tiles)))
    views = [{tile: row} for row, tile in enumerate(tiles)]
    for one, other in zip(matches.first.tolist(), matches.second.tolist()):
        kept, joined = object_ids[one], object_ids[other]
        if len(views[kept]) < len(views[joined]):
            kept, joined = joined, kept
        if views[kept].keys().isdisjoint(views[joined]):
            views[kept].update(views[joined])
            for row in views[joined].values():
                object_ids[row] = kept
    return object_ids


def _fit_of_boxes(pairs: _ViewPairs, boxes: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    """Return how well each pair of (n, 4) boxes fits, or 0. `is_cut` tells of each of their sides.

    A detector draws the box around what its tile shows. So two views of a slanted object may differ
    a lot within the window, but only at sides whose outermost point can lie outside it.
    """
    first, second = _clipped(boxes[pairs.first], pairs), _clipped(boxes[pairs.second], pairs)
    common = np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]])
    shared, areas = _areas(common), (_areas(first), _areas(second))
    first_within = _sides_within(boxes[pairs.first], pairs.windows)
    second_within = _sides_within(boxes[pairs.second], pairs.windows)
    proven = (np.where(first_within, first, common), np.where(second_within, second, common))
    consistency = ious_of(shared, *map(_areas, proven))
    # A cut side that lies wholly in the other tile proves that the object shows there too.
    both_go_on = (is_cut[pairs.first] & first_within).any(1)
    both_go_on &= (is_cut[pairs.second] & second_within).any(1)
    agrees = _agrees(shared, *areas) | (both_go_on & (consistency >= _LEAST_CONSISTENCY))
    # At the window's edge, the sides of all boxes that cross it coincide.
    is_telling = (np.abs(common - pairs.windows) > _SAME_SIDE_NOISE) & ~np.tile(pairs.is_line, 2)
    rewards = 1 + _SAME_SIDE_REWARD / (np.abs(first - second) + _SAME_SIDE_NOISE)
    fits = consistency**_FIT_POWER * ious_of(shared, *areas) * rewards.prod(1, where=is_telling)
    return np.where(agrees, fits, 0)


def _fit_of_oriented(pairs: _ViewPairs, boxes: np.ndarray) -> np.ndarray:
    """Return how well each pair of (n, 5) oriented boxes fits within its window, or 0."""
    # To compare them on a line, it becomes a pixel wide, and the boxes grow to reach across it.
    windows = pairs.windows + np.tile(pairs.is_line, 2) * [-0.5, -0.5, 0.5, 0.5]
    growth = np.outer(pairs.is_line.any(1), [0, 0, 2 * _AT_EDGE, 2 * _AT_EDGE, 0])
    first, second = boxes[pairs.first] + growth, boxes[pairs.second] + growth
    couples = ((first, second), (first, first), (second, second))
    return _fit_of_shapes(*(shared_areas(one, other, windows) for one, other in couples))


def _fit_of_masks(pairs: _ViewPairs, masks: Sequence[MaskRuns]) -> np.ndarray:
    """Return how well each pair of masks fits within its window, or 0."""
    areas = np.zeros((len(pairs.first), 3))
    for row, (one, other, window) in enumerate(zip(*(column.tolist() for column in pairs))):
        x0, y0, x1, y1 = window
        if x0 < x1 and y0 < y1:
            first, second = masks[one].within(window), masks[other].within(window)
            areas[row] = first.shared_area(second), first.area, second.area
        else:
            ours, theirs = (_along_line(masks[view], window) for view in (one, other))
            areas[row] = len(ours & theirs), len(ours), len(theirs)
    return _fit_of_shapes(*areas.T)


def _along_line(mask: MaskRuns, line: Sequence[int]) -> set[int]:
    """Return the positions along a line, to within a pixel, at which a mask reaches it."""
    (x0, y0, x1, y1), reach = line, int(_AT_EDGE)
    if y0 == y1:
        columns = mask.within((x0, y0 - reach, x1, y1 + reach)).columns.tolist()
        return {x + step for x in columns for step in (-1, 0, 1)}
    near = mask.within((x0 - reach, y0, x1 + reach, y1))
    return {y for top, bottom in zip(near.tops, near.bottoms) for y in range(top - 1, bottom + 1)}


def _fit_of_shapes(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(_agrees(shared, first, second), ious_of(shared, first, second) ** _FIT_POWER, 0)


def _agrees(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Say which pairs of shapes, of the areas `first` and `second`, share enough to be one."""
    return np.asarray(shared >= _LEAST_AGREEMENT * np.minimum(first, second))


def _clipped(boxes: np.ndarray, pairs: _ViewPairs) -> np.ndarray:
    """Clip each box to its pair's window.

    Where the window is a line, a box runs across it from 0 to 1 if it reaches the line, and is
    empty otherwise.
    """
    near, far = np.hsplit(pairs.windows, 2)
    reaches = (boxes[:, :2] <= near + _AT_EDGE) & (boxes[:, 2:] >= far - _AT_EDGE)
    lows = np.where(pairs.is_line, 0, boxes[:, :2].clip(near, far))
    highs = np.where(pairs.is_line, reaches, boxes[:, 2:].clip(near, far))
    return np.hstack([lows, highs])


def _sides_within(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Say whether the left, top, right and bottom side each start and end within the window."""
    near, far = windows[:, :2] - _AT_EDGE, windows[:, 2:] + _AT_EDGE
    spans = (boxes[:, :2] >= near) & (boxes[:, 2:] <= far)
    return np.tile(spans[:, ::-1], 2)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1))
