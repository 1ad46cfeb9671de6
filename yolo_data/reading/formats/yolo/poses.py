"""Telling poses from polygons where no `kpt_shape` does.

A pose is a box and then points inside it. One row proves little, since a small polygon also lies
inside the "box" that its first two corners make. But in a polygon the second corner lies among the
others, while a pose's width and height, taken as a point, often lie far away.
"""

from __future__ import annotations

from typing import Sequence

Row = Sequence[float]
_MARGIN = 0.6  # Of a box's side, from its centre. A keypoint may lie just outside.
_FITTING_SHARE, _TELLING_SHARE = 0.9, 0.2


def guessed_pose_length(rows: Sequence[Row]) -> int | None:
    """Return the number of values in a row, if some rows of a dataset look like poses."""
    lengths = set(map(len, rows))
    if len(lengths) != 1 or min(lengths) < 8:
        return None
    has_flags = all(map(has_visibility_flags, rows))
    if not has_flags and min(lengths) % 2 == 0:
        return None
    fitting = [row for row in rows if _holds_its_points(row, 3 if has_flags else 2)]
    telling = [row for row in fitting if has_flags or not _is_inside(row[3], row[4], row)]
    is_pose = len(fitting) >= _FITTING_SHARE * len(rows) and len(telling) >= _TELLING_SHARE * len(
        rows
    )
    return min(lengths) if is_pose else None


def has_visibility_flags(row: Row) -> bool:
    return len(row) > 5 and len(row) % 3 == 2 and set(row[7::3]) <= {0, 1, 2}


def _holds_its_points(row: Row, stride: int) -> bool:
    _, cx, cy, w, h = row[:5]
    is_box = min(w, h) > 0 and max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) <= 0.51
    points = zip(row[5::stride], row[6::stride])
    return is_box and all(_is_inside(x, y, row) for x, y in points if x or y)  # 0, 0 is unlabelled.


def _is_inside(x: float, y: float, row: Row) -> bool:
    _, cx, cy, w, h = row[:5]
    return abs(x - cx) <= _MARGIN * w and abs(y - cy) <= _MARGIN * h
