"""Which boxes may be replaced by the box around their outline."""

from __future__ import annotations

import numpy as np

from yolo_data.index.geometry.record import Geometry

# How far an edge of a box may lie from its outline: the larger of these two.
_SLACK_PIXELS = 2.0
_SLACK_SHARE = 0.1  # Of the box's side.
_QUADRILATERAL_ROWS = 5  # Four points, and the row that ends them.


def boxes_around_outlines(
    geometry: Geometry, boxes: np.ndarray, image_wh: np.ndarray
) -> np.ndarray:
    """Say of (M, 4) cx, cy, w, h, in images of (M, 2) sizes, which were drawn around their outline.

    A box that includes hidden parts, or whose outline is in another unit, says more than that
    outline does. An outline that is an upright rectangle says no more than its box.
    """
    is_followed = boxes_fit_outlines(geometry, boxes, image_wh)
    is_followed[_upright_rectangles(geometry)] = False
    return is_followed


def boxes_fit_outlines(geometry: Geometry, boxes: np.ndarray, image_wh: np.ndarray) -> np.ndarray:
    """Say which boxes have an outline that reaches their four edges, and goes no further."""
    do_fit = geometry.has_outline
    rows = np.flatnonzero(do_fit)
    if not len(rows):
        return do_fit
    starts, centres, sides = geometry.point_offsets[rows], boxes[rows, :2], boxes[rows, 2:]
    near = np.fmin.reduceat(geometry.points, starts).clip(0, 1)
    far = np.fmax.reduceat(geometry.points, starts).clip(0, 1)
    gaps = np.maximum(np.abs(near - (centres - sides / 2)), np.abs(far - (centres + sides / 2)))
    slack = np.maximum(_SLACK_PIXELS / image_wh[rows], _SLACK_SHARE * sides)
    do_fit[rows] = (gaps <= slack).all(axis=1)
    return do_fit


def _upright_rectangles(geometry: Geometry) -> np.ndarray:
    rows = np.flatnonzero(np.diff(geometry.point_offsets) == _QUADRILATERAL_ROWS)
    corners = geometry.points[geometry.point_offsets[rows, None] + np.arange(4)]
    is_along_an_axis = (corners == np.roll(corners, 1, axis=1)).any(axis=2)
    return np.asarray(rows[is_along_an_axis.all(axis=1)])
