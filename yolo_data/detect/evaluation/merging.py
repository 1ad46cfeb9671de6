"""Merging the detections in an image's tiles into detections in the whole image.

A view is one detection in one tile, and an object may have a view in each of several tiles.
Suppression by IoU cannot tell which views belong together, since the parts of a cut object overlap
little. Here two views are compared only in the window that both tiles show, where they must agree.
"""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.geometry import (
    corners_of,
    shared_areas,
    touching_pairs,
    upright_boxes,
)
from yolo_data.detect.evaluation.shapes import Runs, mask_tools
from yolo_data.errors import DataError
from yolo_data.index import Tiling

Shapes = Dict[str, Any]  # Of one detection, with COCO's keys.
_OUTWARDS = np.array([-1, -1, 1, 1])  # For x0, y0, x1, y1.
_PAIRS_AT_A_TIME = 2**16
_CREDIBLE_SHARE = 0.9  # Of the score of an object's best view.
AT_EDGE = 2.0  # In pixels. A box that ends this near an inner edge of its tile may go on.
_LEAST_AGREEMENT = 0.5  # Of the smaller of two shapes.
_FIT_POWER = 4  # So that a close fit counts for more than a high score.
_LEAST_CONSISTENCY = 0.8
# Two sides at the very same place multiply a fit by 6, and two that are a pixel apart by 1.05.
_SAME_SIDE_REWARD, _SAME_SIDE_NOISE = 0.05, 0.01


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


class Views(NamedTuple):
    """What was found in all the tiles of one image, in pixels of that image."""

    rows: np.ndarray  # (n, 6): x0, y0, x1, y1, score, class
    tiles: np.ndarray  # (n,) the number of each one's tile
    rectangles: np.ndarray  # (n, 4) the corners of each one's tile
    oriented: np.ndarray | None  # (n, 5): cx, cy, w, h, angle
    masks: Sequence[Runs] | None


class Merged(NamedTuple):
    rows: np.ndarray  # (m, 6) as in Views, with the best first
    oriented: np.ndarray | None  # (m, 5)
    sources: list[list[int]]  # For each, the views that give its shape.


def merged(views: Views, image_wh: np.ndarray) -> Merged:
    """An object takes the box of its best view that shows all of it, or else that of its parts."""
    is_inner = (views.rectangles > 0) & (views.rectangles < np.tile(image_wh, 2))
    is_cut = ((views.rectangles - views.rows[:, :4]) * _OUTWARDS <= AT_EDGE) & is_inner
    owners = _owners(_matches(views, is_cut), views.tiles.tolist())
    objects: dict[int, list[int]] = {}
    for view in np.argsort(-views.rows[:, 4], kind="stable").tolist():
        objects.setdefault(owners[view], []).append(view)

    best = [members[0] for members in objects.values()]
    rows, sources = views.rows[best], list(objects.values())
    oriented = None if views.oriented is None else views.oriented[best]
    for place, members in enumerate(sources):
        if len(members) == 1:
            continue
        sources[place] = _shape_sources(members, views, is_cut)
        boxes = views.rows[sources[place]]
        rows[place, :2], rows[place, 2:4] = boxes[:, :2].min(axis=0), boxes[:, 2:4].max(axis=0)
        if oriented is not None and views.oriented is not None:
            oriented[place] = _oriented_around(views.oriented[sources[place]])
    return Merged(rows, oriented, sources)


def _shape_sources(members: list[int], views: Views, is_cut: np.ndarray) -> list[int]:
    """Choose among an object's views, of which the best comes first."""
    # An object that is partly hidden may go on in another tile, though no edge cuts it in this one.
    rows = views.rows[members]
    credible = rows[rows[:, 4] >= _CREDIBLE_SHARE * rows[0, 4], :4]
    for view in members:
        if is_cut[view].any():
            continue
        if ((credible - views.rectangles[view]) * _OUTWARDS <= AT_EDGE).all():
            return [view]
    return members


def _oriented_around(boxes: np.ndarray) -> np.ndarray:
    """Return the smallest box around some oriented boxes that has the direction of one of them."""
    if len(boxes) == 1:
        return np.asarray(boxes[0])
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    axes = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    turned = corners_of(boxes).reshape(-1, 2) @ axes
    near, far = turned.min(axis=1), turned.max(axis=1)
    best = (far - near).prod(axis=1).argmin()
    centre = axes[best] @ (near[best] + far[best]) / 2
    return np.array([*centre, *(far[best] - near[best]), boxes[best, 4]])


def _matches(views: Views, is_cut: np.ndarray) -> ViewPairs:
    """Return the pairs that could be one object, with the likeliest first."""
    pairs = _neighbours(views)
    fits = np.zeros(len(pairs.first))
    for start in range(0, len(fits), _PAIRS_AT_A_TIME):
        places = np.arange(start, min(start + _PAIRS_AT_A_TIME, len(fits)))
        fits[places] = _fits(pairs.taken(places), views, is_cut)
    scores = views.rows[:, 4].clip(min=1e-9)
    fits *= np.minimum(scores[pairs.first], scores[pairs.second])
    # Tiles that only touch cannot tell one object from two that touch, so their pairs come last.
    order = np.lexsort((pairs.second, pairs.first, -fits, pairs.is_line.any(axis=1)))
    return pairs.taken(order[fits[order] > 0])


def _neighbours(views: Views) -> ViewPairs:
    """Return the pairs of one class whose boxes touch, in tiles that share more than a corner."""
    boxes, classes = views.rows[:, :4] + AT_EDGE * _OUTWARDS, views.rows[:, 5]
    first, second = touching_pairs(boxes, classes, boxes, classes)
    is_across = views.tiles[first] < views.tiles[second]
    first, second = first[is_across], second[is_across]
    near = np.maximum(views.rectangles[first, :2], views.rectangles[second, :2])
    far = np.minimum(views.rectangles[first, 2:], views.rectangles[second, 2:])
    tiles_meet = (near <= far).all(axis=1) & (near < far).any(axis=1)
    return ViewPairs(first, second, np.hstack([near, far])).taken(tiles_meet)


def _fits(pairs: ViewPairs, views: Views, is_cut: np.ndarray) -> np.ndarray:
    """Compare the most exact shapes that there are."""
    if views.oriented is not None:
        return fit_of_oriented(pairs, views.oriented)
    fits = fit_of_boxes(pairs, views.rows[:, :4], is_cut)
    if views.masks is not None:
        has_mask = np.array([len(mask.columns) > 0 for mask in views.masks])
        have_masks = has_mask[pairs.first] & has_mask[pairs.second]
        fits[have_masks] = fit_of_masks(pairs.taken(have_masks), views.masks)
    return fits


def _owners(matches: ViewPairs, tiles: list[int]) -> list[int]:
    """Number each view's object. Two that a detector kept apart in one tile stay apart."""
    owners = list(range(len(tiles)))
    views = [{tile: row} for row, tile in enumerate(tiles)]
    for one, other in zip(matches.first.tolist(), matches.second.tolist()):
        kept, joined = owners[one], owners[other]
        if len(views[kept]) < len(views[joined]):
            kept, joined = joined, kept
        if views[kept].keys().isdisjoint(views[joined]):
            views[kept].update(views[joined])
            for row in views[joined].values():
                owners[row] = kept
    return owners


class ViewPairs(NamedTuple):
    """ViewPairs of detections, by their places among all those of an image."""

    first: np.ndarray  # (P,)
    second: np.ndarray  # (P,)
    windows: np.ndarray  # (P, 4) x0, y0, x1, y1. Tiles without overlap share only a line.

    def taken(self, places: np.ndarray) -> ViewPairs:
        return ViewPairs(*(column[places] for column in self))

    @property
    def is_line(self) -> np.ndarray:
        """(P, 2): whether a window has no width, and whether it has no height."""
        return np.asarray(self.windows[:, :2] == self.windows[:, 2:])


def fit_of_boxes(pairs: ViewPairs, boxes: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    """Return how well each pair of (n, 4) boxes fits, or 0. `is_cut` tells of each of their sides.

    A detector draws the box around what its tile shows. So two views of a slanted object may differ
    a lot within the window, but only at sides whose outermost point can lie outside it.
    """
    first, second = (_clipped(boxes[places], pairs) for places in pairs[:2])
    common = np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]])
    shared, areas = _areas(common), (_areas(first), _areas(second))
    is_within = [_sides_within(boxes[places], pairs.windows) for places in pairs[:2]]
    proven = (np.where(is_within[0], first, common), np.where(is_within[1], second, common))
    consistency = _ious(shared, *map(_areas, proven))
    # A cut side that lies wholly in the other tile proves that the object shows there too.
    both_go_on = (is_cut[pairs.first] & is_within[0]).any(1)
    both_go_on &= (is_cut[pairs.second] & is_within[1]).any(1)
    agrees = _agrees(shared, *areas) | (both_go_on & (consistency >= _LEAST_CONSISTENCY))
    # At the window's edge, the sides of all boxes that cross it coincide.
    is_telling = (np.abs(common - pairs.windows) > _SAME_SIDE_NOISE) & ~np.tile(pairs.is_line, 2)
    rewards = 1 + _SAME_SIDE_REWARD / (np.abs(first - second) + _SAME_SIDE_NOISE)
    fits = consistency**_FIT_POWER * _ious(shared, *areas) * rewards.prod(1, where=is_telling)
    return np.where(agrees, fits, 0)


def fit_of_oriented(pairs: ViewPairs, boxes: np.ndarray) -> np.ndarray:
    """The same for (n, 5) oriented boxes."""
    # To compare them on a line, it becomes a pixel wide, and the boxes grow to reach across it.
    windows = pairs.windows + np.tile(pairs.is_line, 2) * [-0.5, -0.5, 0.5, 0.5]
    growth = np.outer(pairs.is_line.any(1), [0, 0, 2 * AT_EDGE, 2 * AT_EDGE, 0])
    first, second = boxes[pairs.first] + growth, boxes[pairs.second] + growth
    couples = ((first, second), (first, first), (second, second))
    return _fit_of_shapes(*(shared_areas(one, other, windows) for one, other in couples))


def fit_of_masks(pairs: ViewPairs, masks: Sequence[Runs]) -> np.ndarray:
    """The same for masks."""
    areas = np.zeros((len(pairs.first), 3))
    for row, (one, other, window) in enumerate(zip(*(column.tolist() for column in pairs))):
        x0, y0, x1, y1 = window
        if x0 < x1 and y0 < y1:
            first, second = masks[one].within(window), masks[other].within(window)
            areas[row] = first.shared_area(second), first.area, second.area
        else:
            ours, theirs = (_along_line(masks[place], window) for place in (one, other))
            areas[row] = len(ours & theirs), len(ours), len(theirs)
    return _fit_of_shapes(*areas.T)


def _along_line(mask: Runs, line: Sequence[int]) -> set[int]:
    """Return the places along a line, to within a pixel, at which a mask reaches it."""
    (x0, y0, x1, y1), reach = line, int(AT_EDGE)
    if y0 == y1:
        columns = mask.within((x0, y0 - reach, x1, y1 + reach)).columns.tolist()
        return {x + step for x in columns for step in (-1, 0, 1)}
    near = mask.within((x0 - reach, y0, x1 + reach, y1))
    return {y for top, bottom in zip(near.tops, near.bottoms) for y in range(top - 1, bottom + 1)}


def _fit_of_shapes(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(_agrees(shared, first, second), _ious(shared, first, second) ** _FIT_POWER, 0)


def _agrees(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(shared >= _LEAST_AGREEMENT * np.minimum(first, second))


def _ious(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(shared / np.where(shared > 0, first + second - shared, 1))


def _clipped(boxes: np.ndarray, pairs: ViewPairs) -> np.ndarray:
    """Across a line, a box runs from 0 to 1 if it reaches the line, and is empty otherwise."""
    near, far = np.hsplit(pairs.windows, 2)
    reaches = (boxes[:, :2] <= near + AT_EDGE) & (boxes[:, 2:] >= far - AT_EDGE)
    lows = np.where(pairs.is_line, 0, boxes[:, :2].clip(near, far))
    highs = np.where(pairs.is_line, reaches, boxes[:, 2:].clip(near, far))
    return np.hstack([lows, highs])


def _sides_within(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Say whether the left, top, right and bottom side each start and end within the window."""
    spans = (boxes[:, :2] >= windows[:, :2] - AT_EDGE) & (boxes[:, 2:] <= windows[:, 2:] + AT_EDGE)
    return np.tile(spans[:, ::-1], 2)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1))
