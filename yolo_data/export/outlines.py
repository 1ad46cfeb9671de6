"""Clipping and measuring outlines. Only this part of an export needs Numba."""

from __future__ import annotations

import numpy as np

from yolo_data.index.geometry import polygons_in
from yolo_data.plan.labels.outlines import clipped, rings_of
from yolo_data.plan.labels.polygons import area_of, spans_of
from yolo_data.reading.labels.masks import join_rings, trace_polygons

_IMAGE_SIDES = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 1], [0, -1, 1]])


def area_in_pixels(points: np.ndarray, wh: np.ndarray) -> float:
    """Return the area of an outline, given as Geometry keeps it, in an image of size `wh`."""
    return area_of(rings_of(points) * wh)


def polygon_in_image(points: np.ndarray, wh: np.ndarray) -> np.ndarray:
    """Clip an outline to its image, and return one polygon of (n, 2) fractions, perhaps empty."""
    rings = clipped(rings_of(points), _IMAGE_SIDES).clip(0, 1)
    return _one_polygon(rings, wh) if len(rings) else rings


def _one_polygon(rings: np.ndarray, wh: np.ndarray) -> np.ndarray:
    """Join rings into one polygon. Rings that overlap would make a hole, so trace their mask."""
    polygons = [ring[:-1] for ring in polygons_in(rings)]
    if len(polygons) > 1:
        width, height = wh.tolist()
        mask, spans = np.zeros((height, width), bool), spans_of(rings * wh, 1.0, width, height)
        for y, x0, x1 in spans.tolist():
            mask[y, x0:x1] = True
        if np.count_nonzero(mask) < (spans[:, 2] - spans[:, 1]).sum():
            polygons = [polygon / wh for polygon in trace_polygons(mask)]
    return join_rings(polygons)
