"""What only many label files together can tell, from a quick look at them."""

from __future__ import annotations

import re
from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.reading.formats.signatures import YOLO, format_of_most, not_understood
from yolo_data.reading.formats.text_rows import fields_of
from yolo_data.reading.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.reading.formats.yolo.poses import guessed_pose_length
from yolo_data.reading.labels.coordinates import numbers
from yolo_data.storage.files import head_of, read_text
from yolo_data.support import limits
from yolo_data.support.fingerprint import evenly_spaced
from yolo_data.support.wording import listed

_PROBES, _PROBE_BYTES = 100, 8192
_FIRST_FIELD = re.compile(r"^[^\S\n]*(\S*)", re.M)


def refuse_other_formats(files: Sequence[str]) -> None:
    found = format_of_most(files) or YOLO
    if not found.key:
        raise not_understood(found, files)
    if found != YOLO:
        raise DataError(
            f"{listed(files)}: these are {found.title}, and not YOLO's. Name the dataset's folder, "
            f"and set dataset.format to {found.key}."
        )


def pose_length_in(files: Sequence[str]) -> int | None:
    rows: list[list[float]] = []
    for file in evenly_spaced(files, _PROBES):
        head = head_of(file, _PROBE_BYTES)
        lines = head.splitlines()[: -1 if len(head) > _PROBE_BYTES - 8 else None]
        rows += filter(None, (numbers(fields_of(line)) for line in lines))
        if rows and len(rows[0]) == 5:  # The usual case needs one file.
            return None
    return guessed_pose_length(rows)


def class_count_in(files: Sequence[str], rules: LabelRules) -> int:
    """Parse only the files that have a row which starts with a class that was not yet seen."""
    count, known = 0, {""}
    for file in files:
        text = read_text(file, limits.LABEL_FILE_BYTES)
        if not known.issuperset(_FIRST_FIELD.findall(text)):
            classes = [int(box[0]) for box in parse_labels(text, file, rules).boxes]
            seen, count = count, max(count, max(classes, default=-1) + 1)
            known.update(map(str, range(seen, count)))
    return count
