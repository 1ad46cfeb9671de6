"""Telling which detections in neighbouring tiles are one object, and what its box is.

Suppression by IoU cannot do it, since the parts of a cut object overlap little. Here two detections
are compared only where both tiles can see, and there the parts of one object agree.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.likeness import (
    AT_EDGE,
    Pairs,
    fit_of_boxes,
    fit_of_masks,
    fit_of_oriented,
)
from yolo_data.detect.evaluation.mask_runs import Runs
from yolo_data.detect.evaluation.rotated import corners_of
from yolo_data.detect.evaluation.touching import touching_pairs

_OUTWARDS = np.array([-1, -1, 1, 1])  # For x0, y0, x1, y1.
_PAIRS_AT_A_TIME = 2**16
_CREDIBLE_SHARE = 0.9  # Of the score of an object's best view.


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


def _matches(views: Views, is_cut: np.ndarray) -> Pairs:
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


def _neighbours(views: Views) -> Pairs:
    """Return the pairs of one class whose boxes touch, in tiles that share more than a corner."""
    boxes, classes = views.rows[:, :4] + AT_EDGE * _OUTWARDS, views.rows[:, 5]
    first, second = touching_pairs(boxes, classes, boxes, classes)
    is_across = views.tiles[first] < views.tiles[second]
    first, second = first[is_across], second[is_across]
    near = np.maximum(views.rectangles[first, :2], views.rectangles[second, :2])
    far = np.minimum(views.rectangles[first, 2:], views.rectangles[second, 2:])
    tiles_meet = (near <= far).all(axis=1) & (near < far).any(axis=1)
    return Pairs(first, second, np.hstack([near, far])).taken(tiles_meet)


def _fits(pairs: Pairs, views: Views, is_cut: np.ndarray) -> np.ndarray:
    """Compare the most exact shapes that there are."""
    if views.oriented is not None:
        return fit_of_oriented(pairs, views.oriented)
    fits = fit_of_boxes(pairs, views.rows[:, :4], is_cut)
    if views.masks is not None:
        has_mask = np.array([len(mask.columns) > 0 for mask in views.masks])
        have_masks = has_mask[pairs.first] & has_mask[pairs.second]
        fits[have_masks] = fit_of_masks(pairs.taken(have_masks), views.masks)
    return fits


def _owners(matches: Pairs, tiles: list[int]) -> list[int]:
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
