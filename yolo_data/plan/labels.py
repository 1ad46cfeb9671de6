"""Carrying boxes from their images to the output, then filtering and padding them."""

from __future__ import annotations

import numpy as np

from yolo_data.index import Index
from yolo_data.padding import Padded, pad_rows, places_in_runs
from yolo_data.plan.recipe import Augmentation, Recipe
from yolo_data.plan.samples import NO_IMAGE, Samples

_CORNER_XS, _CORNER_YS = [0, 2, 2, 0], [1, 1, 3, 3]  # Round a rectangle, clockwise.
_HORIZON = 1e-6  # A point with a smaller third coordinate lies at infinity, or behind the viewer.


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Padded:
    """Return (B, max_bbox, 5) float32 rows of class, cx, cy, w, h, as fractions of the output."""
    image_ids = samples.image_ids.ravel()
    first_rows = index.box_offsets[image_ids]
    counts = np.where(image_ids == NO_IMAGE, 0, index.box_offsets[image_ids + 1] - first_rows)
    tile_of_box = np.repeat(np.arange(len(image_ids)), counts)
    sample_of_box = tile_of_box // recipe.tile_count
    rows = index.box_rows[first_rows[tile_of_box] + places_in_runs(counts)]

    placed, windows = (r.reshape(-1, 4)[tile_of_box] for r in (samples.placed, samples.windows))
    on_canvas = _canvas_xyxy(rows[:, 1:].astype(np.float64), placed, windows)
    corners = _warped_hulls(on_canvas, samples.output_from_canvas[sample_of_box])
    corners = corners.clip(0, recipe.image_size)
    sides = corners[:, 2:] - corners[:, :2]

    labels = np.empty_like(rows)
    labels[:, 0] = rows[:, 0] + recipe.first_class
    labels[:, 1:3] = (corners[:, :2] + sides / 2) / recipe.image_size
    labels[:, 3:] = sides / recipe.image_size
    keep = (labels[:, 3] > 0) & (labels[:, 4] > 0)
    if recipe.augmentation:
        sides_before = (on_canvas[:, 2:] - on_canvas[:, :2]) * samples.zoom[sample_of_box, None]
        keep &= _passes_filter(sides, sides_before, recipe.augmentation)
    kept_counts = np.bincount(sample_of_box[keep], minlength=len(samples))
    labels = labels[keep]
    return pad_rows(labels, kept_counts, recipe.max_bbox, priority=labels[:, 3] * labels[:, 4])


def _canvas_xyxy(cxcywh: np.ndarray, placed: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Turn (M, 4) fractions of an image into canvas corners, clipped to that image's window."""
    origin, extent = placed[:, :2], placed[:, 2:] - placed[:, :2]
    centre, half = origin + cxcywh[:, :2] * extent, cxcywh[:, 2:] * extent / 2
    low, high = windows[:, :2], windows[:, 2:]
    return np.hstack([(centre - half).clip(low, high), (centre + half).clip(low, high)])


def _warped_hulls(xyxy: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return the upright hull of each (M, 4) box under its own (M, 3, 3) matrix."""
    xs, ys = xyxy.T[_CORNER_XS], xyxy.T[_CORNER_YS]
    # (3 coordinates, 4 corners, M). Not a matmul, whose rounding may depend on the batch's size.
    along_x, along_y, constant = matrices.transpose(2, 1, 0)[:, :, None]
    points = along_x * xs + along_y * ys + constant
    if (points[2] < _HORIZON).any():
        points = _cut_at_horizon(points)
    xy = points[:2] / points[2]
    # fmin and fmax pass over the NaNs of points that cannot be seen.
    hulls = np.vstack([np.fmin.reduce(xy, axis=1), np.fmax.reduce(xy, axis=1)]).T
    return np.nan_to_num(hulls, copy=False)


def _cut_at_horizon(points: np.ndarray) -> np.ndarray:
    """Swap the corners behind the viewer for the points where their edges cross the horizon.

    Dividing such a corner by its negative depth would mirror it back into the picture.
    """
    following = np.roll(points, -1, axis=1)
    is_seen = points[2] >= _HORIZON
    rise = np.where(is_seen != (following[2] >= _HORIZON), following[2] - points[2], np.nan)
    crossings = points + (following - points) * (_HORIZON - points[2]) / rise
    return np.concatenate([np.where(is_seen, points, np.nan), crossings], axis=1)


def _passes_filter(sides: np.ndarray, sides_before: np.ndarray, limits: Augmentation) -> np.ndarray:
    """Judge (M, 2) output sides against those that the box would have if nothing cut it."""
    width, height = sides.T
    short, long = np.minimum(width, height), np.maximum(width, height)
    area_before = sides_before[:, 0] * sides_before[:, 1]
    return (
        (short > limits.min_box_side)
        & (long < limits.max_box_aspect * short)
        & (width * height > limits.min_box_visible * area_before)
        & (area_before > 0)  # Else the canvas's edge left a line, which a rotation gives a hull.
    )
