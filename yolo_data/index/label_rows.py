"""Parsing the rows of a YOLO label file."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, Tuple

from yolo_data.index.notes import Kind, Note

MAX_CLASSES = 100_000  # Without names, one stray number would otherwise make billions of them.
_ROUNDING = 1e-3  # Three decimals in a centre and a size can put a corner this far outside.
_LARGEST_FRACTION = 2.0
_SMALLEST_SIDE = 1e-9  # A side must still be above 0 as a float32.
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_SEPARATOR_BESIDE_DECIMAL_COMMAS = re.compile(r"\s*;\s*|\s+")

Box = Tuple[float, float, float, float, float]  # class, cx, cy, w, h


@dataclass(frozen=True)
class LabelRules:
    names: tuple[str, ...] | None = None
    pose_length: int | None = None  # Values in a pose row, if the dataset has poses.


class Labels(NamedTuple):
    boxes: list[Box]
    polygon_count: int
    notes: list[Note]


class _Row(NamedTuple):
    box: Box
    is_polygon: bool
    remarks: list[Kind]


class _UnusableRowError(Exception):
    def __init__(self, kind: Kind, hint: str = "") -> None:
        self.kind, self.hint = kind, hint


def parse_labels(text: str, path: str, rules: LabelRules) -> Labels:
    """Read every row that can be read, and give a note for each of the others."""
    rows: dict[Box, bool] = {}
    notes = []
    for number, line in enumerate(text.split("\n"), 1):
        fields = _fields(line)
        if not fields:
            continue
        try:
            row = _parse_row(fields, rules)
            if row.box in rows:
                raise _UnusableRowError(Kind.REPEATED_ROW)
        except _UnusableRowError as error:
            notes.append(Note(error.kind, path, number, error.hint or repr(line.strip()[:60])))
            continue
        rows[row.box] = row.is_polygon
        notes += [Note(kind, path, number, repr(line.strip()[:60])) for kind in row.remarks]
    return Labels(list(rows), sum(rows.values()), notes)


def _fields(line: str) -> list[str]:
    line = line.lstrip("\ufeff")  # Files that were joined keep each one's byte order mark.
    if "," not in line and ";" not in line:
        return line.split()
    line = line.strip().rstrip(",; \t")  # Spreadsheets pad short and empty rows.
    if not line:
        return []
    # A comma is a decimal one only if it lies inside a value, and the row is whole without it.
    fields = _SEPARATOR_BESIDE_DECIMAL_COMMAS.split(line)
    is_inside = all(field.count(",") < 2 and field == field.strip(",") for field in fields)
    if len(fields) >= 5 and is_inside and "." not in line:
        return [field.replace(",", ".") for field in fields]
    return _SEPARATOR.split(line)


def _parse_row(fields: list[str], rules: LabelRules) -> _Row:
    values = _numbers(fields)
    if values is None:
        is_named = len(fields) >= 5 and fields[0][:1].isalpha() and _numbers(fields[-4:])
        raise _UnusableRowError(Kind.NAMED_CLASS if is_named else Kind.NOT_NUMBERS)
    count = len(values)
    remarks = []
    is_polygon = False
    if count in (5, rules.pose_length):
        coordinates = values[1:5]
    elif count == 6 or (count == 7 and values[6] > 1 and values[6].is_integer()):
        coordinates = values[1:5]
        remarks.append(Kind.EXTRA_COLUMNS)
    elif count > 6 and count % 2 and rules.pose_length is None:
        coordinates, is_polygon = values[1:], True
    else:
        advice = "; a pose needs a matching kpt_shape in data.yaml" if count > 6 else ""
        raise _UnusableRowError(Kind.VALUE_COUNT, f"{count} values{advice}")

    class_count = MAX_CLASSES if rules.names is None else len(rules.names)
    if not (values[0].is_integer() and 0 <= values[0] < class_count):
        hint = f"{fields[0]} is not a whole number from 0 to {class_count - 1}"
        raise _UnusableRowError(Kind.BAD_CLASS, hint)
    if max(coordinates) > _LARGEST_FRACTION:
        raise _UnusableRowError(Kind.PIXEL_VALUES)

    cx, cy, w, h = _enclosing_box(coordinates) if is_polygon else coordinates
    overhang = max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) - 0.5
    if overhang > 0:
        (cx, w), (cy, h) = _clipped(cx, w), _clipped(cy, h)
    if not (w > _SMALLEST_SIDE and h > _SMALLEST_SIDE):
        raise _UnusableRowError(Kind.NO_AREA)
    if overhang > _ROUNDING:
        remarks.append(Kind.CLIPPED)
    return _Row((abs(values[0]), cx, cy, w, h), is_polygon, remarks)


def _numbers(fields: list[str]) -> list[float] | None:
    try:
        values = list(map(float, fields))
    except ValueError:
        return None
    return values if math.isfinite(sum(values)) else None


def _enclosing_box(points: list[float]) -> list[float]:
    xs, ys = points[::2], points[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _clipped(centre: float, side: float) -> tuple[float, float]:
    near, far = max(centre - side / 2, 0.0), min(centre + side / 2, 1.0)
    return (near + far) / 2, far - near
