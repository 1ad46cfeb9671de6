"""The outline, keypoints and box of one object, in the coordinates that its label file uses."""

from __future__ import annotations

import math
import struct
from array import array
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.imaging.orientation import TURNS
from yolo_data.index.notes import Kind
from yolo_data.reading.labels.fields import numbers
from yolo_data.support import limits

Outline = Sequence[float]  # x, y, x, y and so on. It is empty for a plain box.

POINT_BYTES = 8  # x and y, as float32.
VISIBLE = 2  # COCO's visibility of a keypoint that is labelled and not hidden.
_ELLIPSE_POINTS = 128  # At a radius of 500 px, the polygon strays by 0.15 px.
_END_OF_POLYGON = struct.pack("=2f", math.nan, math.nan)


class ObjectGeometry(NamedTuple):
    """What a label file gives for an object beside its box, in the same unit as that box."""

    outline: bytes = b""  # float32 x, y pairs, with a pair of NaNs after each polygon.
    keypoints: Sequence[float] = ()  # x, y and visibility for each.
    keypoint_names: Sequence[str] = ()  # Only where they are not the whole skeleton, in order.
    faults: tuple[Kind, ...] = ()  # Why parts of it could not be read.
    is_oriented: bool = False  # True if its box could have been rotated, even at 0 degrees.

    @classmethod
    def of_polygons(cls, polygons: Iterable[Sequence[Any]]) -> ObjectGeometry:
        """Take polygons that are each x, y, x, y and so on. Unusable ones become faults."""
        pieces: list[bytes] = []
        faults = []
        for polygon in polygons:
            packed = _pack(polygon)
            if packed is None or len(packed) % POINT_BYTES:
                faults.append(Kind.BAD_OUTLINE)
            elif len(packed) < 3 * POINT_BYTES:
                faults.append(Kind.SHORT_POLYGON)
            else:
                pieces += packed, _END_OF_POLYGON
        outline = b"".join(pieces)
        if len(outline) > POINT_BYTES * limits.OUTLINE_POINTS:
            return LARGE_OUTLINE
        return cls(outline, faults=tuple(faults))

    @property
    def labelled_points(self) -> list[float]:
        """x, y, x, y and so on, of the keypoints that are labelled."""
        points = zip(self.keypoints[::3], self.keypoints[1::3], self.keypoints[2::3])
        return [value for x, y, visibility in points if visibility > 0 for value in (x, y)]

    def with_keypoints(self, values: Any, names: Sequence[str] = ()) -> ObjectGeometry:
        """Take a flat list of x, y and visibility, or a list of pairs or of triples."""
        try:
            if values and isinstance(values[0], (list, tuple)):
                values = [value for point in values for value in _with_visibility(point)]
            keypoints = array("f", map(float, values or ()))
            if len(keypoints) % 3 or (keypoints and names and len(keypoints) != 3 * len(names)):
                raise ValueError("Each keypoint needs three values.")
        except (TypeError, ValueError, LookupError, OverflowError):
            return self._replace(faults=(*self.faults, Kind.BAD_KEYPOINTS))
        return self._replace(keypoints=keypoints, keypoint_names=names)


NO_GEOMETRY = ObjectGeometry()
BAD_OUTLINE = ObjectGeometry(faults=(Kind.BAD_OUTLINE,))
LARGE_OUTLINE = ObjectGeometry(faults=(Kind.LARGE_OUTLINE,))


def pack_polygon(polygon: Any) -> bytes:
    """Return one valid polygon as an `ObjectGeometry.outline`, and no bytes for any other."""
    packed = _pack(polygon) or b""
    count, remainder = divmod(len(packed), POINT_BYTES)
    is_valid = 3 <= count < limits.OUTLINE_POINTS and not remainder
    return packed + _END_OF_POLYGON if is_valid else b""


def enclosing_xywh(outline: Outline) -> tuple[float, float, float, float]:
    xs, ys = outline[::2], outline[1::2]
    left, top = min(xs), min(ys)
    return left, top, max(xs) - left, max(ys) - top


def rotated_outline(xywh: Sequence[float], degrees: float) -> list[float]:
    """Return the corners of a box that is rotated clockwise about its centre, as in CVAT."""
    x, y, w, h = xywh
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    outline = []
    for dx, dy in ((-w / 2, -h / 2), (w / 2, -h / 2), (w / 2, h / 2), (-w / 2, h / 2)):
        outline += [x + w / 2 + dx * cos - dy * sin, y + h / 2 + dx * sin + dy * cos]
    return outline


def trace_ellipse(cx: float, cy: float, rx: float, ry: float, degrees: float = 0) -> ObjectGeometry:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    points = complex(cx, cy) + (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * rotation
    return ObjectGeometry.of_polygons([points.view(np.float64).tolist()])


def is_stored_size(stated_wh: Sequence[Any], image: Header) -> bool:
    """Tell whether a label file states the image's size from before EXIF swaps its sides."""
    if not TURNS[image.orientation].swaps_axes or image.width == image.height:
        return False
    return numbers(stated_wh) == [image.height, image.width]


def upright_xywh(xywh: Sequence[float], image: Header) -> tuple[float, float, float, float]:
    """Convert a box on the stored image, whose rows are the upright image's columns."""
    x, y, w, h = xywh
    _, step_y, step_x = TURNS[image.orientation]
    left = y if step_y > 0 else image.width - y - h
    top = x if step_x > 0 else image.height - x - w
    return left, top, h, w


def upright_points(points: np.ndarray, image: Header) -> np.ndarray:
    """Convert (n, 2) points on the stored image, whose rows are the upright image's columns."""
    return np.column_stack(upright_xywh((*points.T, 0, 0), image)[:2])


def _with_visibility(point: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Without a visibility, tools write a point that is not labelled as 0, 0 or below 0."""
    if len(point) != 2:
        x, y, visibility = point
        return x, y, visibility
    x, y = point
    is_unlabelled = min(x, y) < 0 or (x, y) == (0, 0)
    return x, y, 0 if is_unlabelled else VISIBLE


def _pack(values: Any) -> bytes | None:
    """Return finite numbers as the bytes of float32s, and None for anything else."""
    try:
        if values and type(values[0]) is str:
            values = list(map(float, values))
        return struct.pack(f"={len(values)}f", *values) if math.isfinite(sum(values)) else None
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
