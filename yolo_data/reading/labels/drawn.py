"""The outline and keypoints of one object, as its file gives them."""

from __future__ import annotations

import math
import struct
from array import array
from typing import Any, Iterable, NamedTuple, Sequence

from yolo_data.index.notes import Kind
from yolo_data.support import limits

POINT_BYTES = 8
_END = struct.pack("=2f", math.nan, math.nan)
_VISIBLE = 2


class ObjectGeometry(NamedTuple):
    """Its coordinates have the unit of its box."""

    outline: bytes = b""  # Rows of Geometry's `points`.
    keypoints: Sequence[float] = ()  # x, y and visibility for each.
    keypoint_names: Sequence[str] = ()  # Only where they are not the whole skeleton, in order.
    faults: tuple[Kind, ...] = ()
    is_oriented: bool = False  # A box that could have been turned is one, even at 0 degrees.

    @property
    def labelled_points(self) -> list[float]:
        """x, y, x, y and so on, of the keypoints that are labelled."""
        points = zip(*[iter(self.keypoints)] * 3)
        return [value for x, y, visibility in points if visibility > 0 for value in (x, y)]

    def with_keypoints(self, values: Any, names: Sequence[str] = ()) -> ObjectGeometry:
        """Take a flat list of x, y and visibility, or a list of pairs or of triples."""
        try:
            if values and isinstance(values[0], (list, tuple)):
                values = [v for p in values for v in (flagged(*p) if len(p) == 2 else _three(*p))]
            keypoints = array("f", map(float, values or ()))
        except (TypeError, ValueError, LookupError, OverflowError):
            keypoints = None
        count = len(keypoints or ())
        if keypoints is None or count % 3 or (count and names and count != 3 * len(names)):
            return self._replace(faults=(*self.faults, Kind.BAD_KEYPOINTS))
        return self._replace(keypoints=keypoints, keypoint_names=names)


NO_GEOMETRY = ObjectGeometry()


def outlined(polygons: Iterable[Sequence[Any]]) -> ObjectGeometry:
    """Take polygons that are each x, y, x, y and so on. Those that are unusable become faults."""
    points: list[bytes] = []
    faults = []
    for polygon in polygons:
        packed = _packed(polygon)
        if packed is None or len(packed) % POINT_BYTES:
            faults.append(Kind.BAD_OUTLINE)
        elif len(packed) < 3 * POINT_BYTES:
            faults.append(Kind.SHORT_POLYGON)
        else:
            points += packed, _END
    outline = b"".join(points)
    if len(outline) > POINT_BYTES * limits.OUTLINE_POINTS:
        return ObjectGeometry(faults=(Kind.LARGE_OUTLINE,))
    return ObjectGeometry(outline, faults=tuple(faults))


def ring_of(polygon: Any) -> bytes:
    """Return the outline of one sound polygon, and nothing for any other. It is the quick way."""
    packed = _packed(polygon) or b""
    count, odd = divmod(len(packed), POINT_BYTES)
    return packed + _END if 3 <= count < limits.OUTLINE_POINTS and not odd else b""


def flagged(x: float, y: float) -> tuple[float, float, int]:
    """Without a flag, tools mark a point that is not labelled as 0, 0 or below 0."""
    return x, y, 0 if min(x, y) < 0 or x == y == 0 else _VISIBLE


def _three(x: Any, y: Any, visibility: Any) -> tuple[Any, Any, Any]:
    return x, y, visibility


def _packed(values: Any) -> bytes | None:
    try:
        if values and type(values[0]) is str:
            values = list(map(float, values))
        return struct.pack(f"={len(values)}f", *values) if math.isfinite(sum(values)) else None
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
