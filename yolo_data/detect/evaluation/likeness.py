"""How alike two detections in neighbouring tiles are, within the window that both tiles show."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.mask_runs import Runs
from yolo_data.detect.evaluation.rotated import shared_areas

AT_EDGE = 2.0  # In pixels. A box that ends this near an inner edge of its tile may go on.
_LEAST_AGREEMENT = 0.5  # Of the smaller of two shapes.
_FIT_POWER = 4  # So that a close fit counts for more than a high score.
_LEAST_CONSISTENCY = 0.8
# Two sides at the very same place multiply a fit by 6, and two that are a pixel apart by 1.05.
_SAME_SIDE_REWARD, _SAME_SIDE_NOISE = 0.05, 0.01


class Pairs(NamedTuple):
    """Pairs of detections, by their places among all those of an image."""

    first: np.ndarray  # (P,)
    second: np.ndarray  # (P,)
    windows: np.ndarray  # (P, 4) x0, y0, x1, y1. Tiles without overlap share only a line.

    def taken(self, places: np.ndarray) -> Pairs:
        return Pairs(*(column[places] for column in self))

    @property
    def is_line(self) -> np.ndarray:
        """(P, 2): whether a window has no width, and whether it has no height."""
        return np.asarray(self.windows[:, :2] == self.windows[:, 2:])


def fit_of_boxes(pairs: Pairs, boxes: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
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


def fit_of_oriented(pairs: Pairs, boxes: np.ndarray) -> np.ndarray:
    """The same for (n, 5) oriented boxes."""
    # To compare them on a line, it becomes a pixel wide, and the boxes grow to reach across it.
    windows = pairs.windows + np.tile(pairs.is_line, 2) * [-0.5, -0.5, 0.5, 0.5]
    growth = np.outer(pairs.is_line.any(1), [0, 0, 2 * AT_EDGE, 2 * AT_EDGE, 0])
    first, second = boxes[pairs.first] + growth, boxes[pairs.second] + growth
    couples = ((first, second), (first, first), (second, second))
    return _fit_of_shapes(*(shared_areas(one, other, windows) for one, other in couples))


def fit_of_masks(pairs: Pairs, masks: Sequence[Runs]) -> np.ndarray:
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


def _clipped(boxes: np.ndarray, pairs: Pairs) -> np.ndarray:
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
