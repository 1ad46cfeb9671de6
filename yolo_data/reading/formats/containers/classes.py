"""The classes of shards and Parquet files: stated beside them, declared in them, or only used."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Callable, Mapping, NamedTuple, Sequence

from yolo_data.reading.formats.shapes import ImageShapes, class_name, names_of
from yolo_data.reading.formats.yolo import Manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.reading.formats.yolo.manifests_near import agreed_rules
from yolo_data.reading.formats.yolo.names import longest_of
from yolo_data.support import limits


class Classes(NamedTuple):
    rules: LabelRules  # For YOLO rows. It holds the names, if there are any.
    by_id: Mapping[str, int]
    by_name: Mapping[str, int]  # An id that was written as text is here too.


def stated_rules(files: Sequence[str], root: str, manifest: str) -> tuple[LabelRules, list[str]]:
    """Return what `manifest`, or a `data.yaml` or list of names nearby, says, and those files."""
    folders = list(dict.fromkeys(map(os.path.dirname, files)))
    given = Manifest.read(manifest).label_rules() if manifest else None
    rules, name_files, _ = agreed_rules(given, folders, folders, root)
    return rules, [*filter(None, [manifest]), *name_files]


def classes_of(
    stated: LabelRules,
    declared: Mapping[str, Sequence[str]],
    labels_of_all_splits: Callable[[], Sequence[str | ImageShapes | None]],
) -> Classes:
    """Nothing here depends on the split that is being read, so all splits agree."""
    lists = {path: tuple(names) for path, names in declared.items()}
    agreed = longest_of(lists, "open each file by itself and join them with mix()")
    names = stated.names or agreed
    count = len(names) if names else stated.class_count
    if not names:
        count, names = _used_classes(stated, labels_of_all_splits())
    by_id = {str(n): n for n in range(count)}
    by_name = {class_name(name): n for n, name in enumerate(names or ())}
    return Classes(replace(stated, names=names), by_id, {**by_id, **by_name})


def _used_classes(
    stated: LabelRules, labels: Sequence[str | ImageShapes | None]
) -> tuple[int, tuple[str, ...] | None]:
    """Ids keep their numbers, and any names follow them in alphabetical order."""
    drawn = [each for each in labels if isinstance(each, ImageShapes)]
    words = names_of(each for each in drawn if not each.has_class_ids)
    if all(word.lstrip("-").isdecimal() for word in words):
        words = set()
    count = stated.stated_class_count
    if not count:
        ids = list(map(float, names_of(drawn) - words))
        rows = (parse_labels(each, "", stated) for each in labels if isinstance(each, str))
        ids += [box[0] for each in rows for box in each.boxes]
        count = int(max((each for each in ids if each < limits.CLASSES), default=-1)) + 1
    names = tuple(dict.fromkeys([*map(str, range(count)), *sorted(words)]))
    return len(names), names if words else None
