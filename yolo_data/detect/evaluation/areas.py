"""Replacing the areas that a converter has made up."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from yolo_data.detect.evaluation.objects import Objects
from yolo_data.errors import warn
from yolo_data.index.geometry import points_in, polygons_in
from yolo_data.reading.formats.coco.masks import outline_of
from yolo_data.support.wording import counted

# A thread of one pixel covers the length of its box. An object that is partly hidden covers less.
_LEAST_THICKNESS = 0.1
_SLACK_PIXELS, _SLACK_FACTOR = 2, 1.5  # Masks and boxes are rounded, and may be drawn apart.


def with_possible_areas(objects: Objects, path: str) -> Objects:
    """Areas sort objects by size, and set how far a keypoint may be off."""
    sides = np.abs(objects.xywh[:, 2:])
    box_areas = sides.prod(1)
    least = np.minimum(_LEAST_THICKNESS * sides.max(1), _LEAST_THICKNESS * box_areas)
    most = _SLACK_FACTOR * (sides + _SLACK_PIXELS).prod(1)
    is_impossible = ((objects.areas < least) | (objects.areas > most)) & ~objects.is_crowd
    if not is_impossible.any():
        return objects
    # A placeholder is no truer where it happens to fit the box.
    is_made_up = np.isin(objects.areas, objects.areas[is_impossible]) & (objects.areas != box_areas)
    first = is_impossible.argmax()
    warn(
        f"{path} gives {counted(int(is_made_up.sum()), 'object')} an area that cannot be true, "
        f"such as {objects.areas[first]:g} for a box of {sides[first, 0]:g}x{sides[first, 1]:g}. "
        "Scores use the area of the outline or the box instead. Correct or remove 'area'."
    )
    areas, shapes = objects.areas.copy(), objects.shapes.copy()
    for row in np.flatnonzero(is_made_up).tolist():
        within_outline = _area_within(shapes[row]["segmentation"]) if shapes[row] else 0
        areas[row] = within_outline or box_areas[row]
        if shapes[row] and not within_outline:
            shapes[row] = {**shapes[row], "lacks_area": True}
    return objects._replace(areas=areas, shapes=shapes)


def _area_within(segmentation: Any) -> float:
    polygons = polygons_in(points_in(outline_of(segmentation).outline))
    return sum(cv2.contourArea(polygon.astype(np.float32)) for polygon in polygons)
