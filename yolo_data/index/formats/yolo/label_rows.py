"""Parsing the rows of a YOLO label file."""

from __future__ import annotations

import re
from dataclasses import dataclass

from yolo_data.errors import DataError
from yolo_data.index.boxes import ImageLabels, numbers
from yolo_data.index.notes import Kind
from yolo_data.support import limits

_LARGEST_FRACTION = 2.0
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_SEPARATOR_BESIDE_DECIMAL_COMMAS = re.compile(r"\s*;\s*|\s+")


@dataclass(frozen=True)
class LabelRules:
    names: tuple[str, ...] | None = None
    class_count: int = limits.CLASSES  # Where it is stated without any names.
    pose_length: int | None = None  # Values in a pose row, if the dataset has poses.


def parse_labels(text: str, path: str, rules: LabelRules) -> ImageLabels:
    """Read every row that can be read, and give a note for each of the others."""
    if text.count("\n") > limits.LABEL_FILE_LINES:
        raise DataError(f"{path} has more than {limits.LABEL_FILE_LINES} lines.")
    lines = ((number, line, _fields(line)) for number, line in enumerate(text.split("\n"), 1))
    rows = [(number, line, fields, numbers(fields)) for number, line, fields in lines if fields]
    # Seven values are a triangle, or a box with a confidence and a track id. An id above 1 tells.
    has_tracks = any(v and len(v) == 7 and v[6] > 1 and v[6].is_integer() for *_, v in rows)
    labels = ImageLabels(path)
    for number, line, fields, values in rows:
        if values is None:
            is_named = len(fields) >= 5 and fields[0][:1].isalpha() and numbers(fields[-4:])
            labels.note(Kind.NAMED_CLASS if is_named else Kind.NOT_NUMBERS, number, line)
        else:
            is_track = has_tracks and len(values) == 7 and values[6].is_integer()
            _add_row(labels, values, is_track, rules, number, line)
    return labels


def _fields(line: str) -> list[str]:
    line = line.lstrip("\ufeff")  # Files that were joined keep each one's byte order mark.
    if line[:1] == '"' and line.count('"') == 2:  # A spreadsheet took the whole row for one cell.
        line = line.replace('"', "")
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


def _add_row(
    labels: ImageLabels,
    values: list[float],
    is_track: bool,
    rules: LabelRules,
    number: int,
    line: str,
) -> None:
    count, class_id = len(values), values[0]
    is_plain = count in (5, rules.pose_length)
    is_box = is_plain or count == 6 or is_track
    coordinates = values[1:5] if is_box else values[1:]
    class_count = len(rules.names) if rules.names else rules.class_count
    if not is_box and (count < 7 or count % 2 == 0 or rules.pose_length):
        advice = "; a pose needs a matching kpt_shape in data.yaml" if count > 6 else ""
        labels.note(Kind.VALUE_COUNT, number, f"{count} values{advice}")
    elif not (class_id.is_integer() and 0 <= class_id < class_count):
        problem = f"{class_id:g} is not a whole number from 0 to {class_count - 1}"
        labels.note(Kind.BAD_CLASS, number, problem)
    elif max(coordinates) > _LARGEST_FRACTION:
        labels.note(Kind.PIXEL_VALUES, number, line)
    elif not is_box:
        labels.polygon_count += labels.add(abs(class_id), _enclosing_box(coordinates), number, line)
    elif labels.add(abs(class_id), coordinates, number, line) and not is_plain:
        labels.note(Kind.EXTRA_COLUMNS, number, line)


def _enclosing_box(points: list[float]) -> list[float]:
    xs, ys = points[::2], points[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
