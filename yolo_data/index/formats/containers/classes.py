"""The classes of shards and Parquet files: stated beside them, declared in them, or only used."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Mapping, NamedTuple, Sequence

from yolo_data.index.formats.shapes import ImageShapes, names_of
from yolo_data.index.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.index.formats.yolo.manifests_near import agreed_rules
from yolo_data.index.formats.yolo.names import longest_of
from yolo_data.support import limits


class Classes(NamedTuple):
    rules: LabelRules  # For YOLO rows. It holds the names, if there are any.
    ids: Mapping[str, int]  # For shapes, by how they refer to a class.


def stated_rules(files: Sequence[str], root: str) -> tuple[LabelRules, list[str]]:
    """Return what a `data.yaml` or a list of names beside some files says, and those files."""
    folders = list(dict.fromkeys(map(os.path.dirname, files)))
    return agreed_rules(None, folders, folders, root)[:2]


def classes_of(
    stated: LabelRules,
    declared: Mapping[str, Sequence[str]],
    labels: Sequence[str | ImageShapes | None],
) -> Classes:
    lists = {path: tuple(names) for path, names in declared.items()}
    names = stated.names or longest_of(lists, "state the names in a data.yaml")
    used = names_of(each for each in labels if isinstance(each, ImageShapes))
    if not all(name.lstrip("-").isdecimal() for name in used):
        names = tuple(dict.fromkeys([*(names or ()), *sorted(used)]))
        return Classes(replace(stated, names=names), {name: n for n, name in enumerate(names)})
    count = len(names) if names else stated.class_count
    if count == limits.CLASSES:
        rows = (parse_labels(each, "", stated).boxes for each in labels if isinstance(each, str))
        ids = [box[0] for boxes in rows for box in boxes] + list(map(float, used))
        count = int(max((each for each in ids if each < limits.CLASSES), default=-1)) + 1
    return Classes(replace(stated, names=names), {str(n): n for n in range(count)})
