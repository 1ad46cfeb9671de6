"""Parsing the rows of a YOLO label file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.text_rows import fields_of, lines_of_labels
from yolo_data.reading.formats.yolo.poses import has_visibility_flags
from yolo_data.reading.labels.boxes import Box, ImageLabels
from yolo_data.reading.labels.coordinates import numbers
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry, outlined
from yolo_data.support import limits

_LARGEST_FRACTION = 2.0
_PLAIN_FILE = re.compile(r"(?:[0-9]+ [0-9.e-]+ [0-9.e-]+ [0-9.e-]+ [0-9.e-]+(?:\n|\Z))+")
_USUAL_LENGTH = 100_000


@dataclass(frozen=True)
class LabelRules:
    names: tuple[str, ...] | None = None
    class_count: int = limits.CLASSES  # Where it is stated without any names.
    pose_length: int | None = None  # Values in a pose row, if the dataset has poses.
    unnamed: frozenset[int] = frozenset()  # The ids that a mapping of names skips.
    task: str = ""  # As a manifest states it.
    keypoint_length: int = 0  # 2, or 3 with a visibility, if that is stated.
    flip_idx: tuple[int, ...] = ()
    channels: int = 0  # Of the images, if a manifest states them.
    keypoint_names: tuple[str, ...] = ()

    @property
    def stated_class_count(self) -> int:
        """It is 0 if the dataset states none."""
        return 0 if self.class_count == limits.CLASSES else self.class_count

    @property
    def skeleton(self) -> Skeleton:
        is_stated = self.pose_length and self.keypoint_length
        count = ((self.pose_length or 0) - 5) // self.keypoint_length if is_stated else 0
        return self.skeleton_of(min(count, limits.CLASSES))

    def skeleton_of(self, count: int) -> Skeleton:
        if len(self.keypoint_names) == count:
            return Skeleton(self.keypoint_names, self.flip_idx)
        return Skeleton.numbered(count, self.flip_idx)


def parse_labels(text: str, path: str, rules: LabelRules, task: str = "") -> ImageLabels:
    """Read every row that can be read, and give a note for each of the others."""
    labels = ImageLabels(path)
    if task in ("", OUTLINES) and labels.add_if_clean(_plain_rows(text, rules)):
        return labels
    lines = ((number, line, fields_of(line)) for number, line in lines_of_labels(text, path))
    rows = [(number, line, fields, numbers(fields)) for number, line, fields in lines if fields]
    longer = [values for *_, values in rows if values and len(values) > 5]
    # Seven values are a triangle, or a box with a confidence and a track id. An id above 1 tells.
    has_tracks = any(len(v) == 7 and v[6] > 1 and v[6].is_integer() for v in longer)
    has_ids_first = bool(longer) and _have_ids_first(longer)
    for number, line, fields, values in rows:
        if values is None:
            is_named = len(fields) >= 5 and fields[0][:1].isalpha() and numbers(fields[-4:])
            labels.note(Kind.NAMED_CLASS if is_named else Kind.NOT_NUMBERS, number, line)
            continue
        if has_ids_first and len(values) == 6:
            values.append(values.pop(1))
        is_track = has_tracks and len(values) == 7 and values[6].is_integer()
        _add_row(labels, values, is_track, rules, task, number, line)
    return labels


def _plain_rows(text: str, rules: LabelRules) -> list[Box]:
    """Convert a usual file all at once. Any other gives no rows, and is read line by line."""
    if rules.unnamed or len(text) > _USUAL_LENGTH or not _PLAIN_FILE.fullmatch(text):
        return []
    try:
        values = list(map(float, text.split()))
    except ValueError:
        return []
    if max(values[::5]) >= (len(rules.names) if rules.names else rules.class_count):
        return []
    return list(zip(*[iter(values)] * 5))


def _have_ids_first(rows: Sequence[Sequence[float]]) -> bool:
    """Tell `class id cx cy w h`. A centre is all but never a whole number, and a track id is."""
    return all(row[1].is_integer() and 0 < row[5] <= 1 for row in rows if len(row) == 6)


def _add_row(
    labels: ImageLabels,
    values: list[float],
    is_track: bool,
    rules: LabelRules,
    task: str,
    number: int,
    line: str,
) -> None:
    count, class_id = len(values), values[0]
    is_plain = count in (5, rules.pose_length)
    is_box = is_plain or count == 6 or is_track
    has_extra = not is_plain and (is_box or count % 2 == 0)
    coordinates = values[1:5] if is_box else values[1 : count - has_extra]
    class_count = len(rules.names) if rules.names else rules.class_count
    if not is_box and (
        count < 7 or rules.pose_length or (has_extra and has_visibility_flags(values))
    ):
        advice = "; a pose needs a matching kpt_shape in data.yaml" if count > 6 else ""
        labels.note(Kind.VALUE_COUNT, number, f"{count} values{advice}")
    elif not (class_id.is_integer() and 0 <= class_id < class_count):
        problem = f"{class_id:g} is not a whole number from 0 to {class_count - 1}"
        labels.note(Kind.BAD_CLASS, number, problem, coordinates if is_box else ())
    elif max(coordinates) > _LARGEST_FRACTION:
        labels.note(Kind.PIXEL_VALUES, number, line)
    else:
        box, outline = (coordinates, []) if is_box else (_enclosing_box(coordinates), coordinates)
        if labels.add(abs(class_id), box, number, line, outline):
            labels.polygon_count += not is_box
            if task:
                labels.mark_last(
                    outlined([outline]) if outline else _pose(values, rules), number, line
                )
            if has_extra:
                labels.note_last(Kind.EXTRA_COLUMNS, number, line)
            if class_id in rules.unnamed:
                labels.note_last(Kind.UNNAMED_CLASS, number, f"class {class_id:g}")


def _pose(values: list[float], rules: LabelRules) -> ObjectGeometry:
    if len(values) != rules.pose_length:
        return NO_GEOMETRY
    length = rules.keypoint_length or (3 if has_visibility_flags(values) else 2)
    return NO_GEOMETRY.with_keypoints(list(zip(*[iter(values[5:])] * length)))


def _enclosing_box(points: list[float]) -> list[float]:
    xs, ys = points[::2], points[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
