"""Reading, enclosing and turning the coordinates of labels."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from yolo_data.imaging.headers import TURNS, Header

Outline = Sequence[float]  # x, y, x, y and so on. It is empty for a plain box.


def is_stored_size(stated: Sequence[Any], image: Header) -> bool:
    """Tell whether a tool saw an image as its file holds it, before EXIF turns it on its side."""
    is_turned = TURNS[image.orientation][0] and image.width != image.height
    return is_turned and numbers(stated) == [image.height, image.width]


def upright_xywh(xywh: Sequence[float], image: Header) -> tuple[float, float, float, float]:
    """Turn a box that was drawn on the stored image, whose rows are the upright one's columns."""
    (x, y, w, h), (_, step_y, step_x) = xywh, TURNS[image.orientation]
    left = y if step_y > 0 else image.width - y - h
    top = x if step_x > 0 else image.height - x - w
    return left, top, h, w


def upright_points(points: np.ndarray, image: Header) -> np.ndarray:
    return np.column_stack(upright_xywh((*points.T, 0, 0), image)[:2])


def enclosing_xywh(outline: Outline) -> tuple[float, float, float, float]:
    xs, ys = outline[::2], outline[1::2]
    left, top = min(xs), min(ys)
    return left, top, max(xs) - left, max(ys) - top


def rotated_outline(xywh: Sequence[float], degrees: float) -> list[float]:
    """Return the corners of a box that is turned clockwise about its centre, as in CVAT."""
    x, y, w, h = xywh
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    outline = []
    for dx, dy in ((-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2)):
        outline += [x + w / 2 + dx * cos - dy * sin, y + h / 2 + dx * sin + dy * cos]
    return outline


def numbers(fields: Sequence[Any]) -> list[float] | None:
    """Return the fields as finite numbers, or None if any is not one."""
    try:
        values = list(map(float, fields))
    except (ValueError, TypeError, OverflowError):
        return None
    return values if math.isfinite(sum(values)) else None
