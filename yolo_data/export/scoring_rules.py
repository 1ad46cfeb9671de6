"""What an export must keep beyond its labels, so that it is scored as its source is."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

import numpy as np

from yolo_data.index import Index, marks_of
from yolo_data.index.parts import ANY_CLASS, NO_CLASS
from yolo_data.reading.formats.coco import read_document
from yolo_data.reading.formats.coco.lvis import ABSENT, INCOMPLETE, LvisRules, is_lvis, lvis_rules
from yolo_data.reading.formats.coco.originals import Original, Region


def marked_regions(index: Index) -> dict[int, list[Region]]:
    """Return by image those that come from no COCO file. There, each region needs a class."""
    regions = defaultdict(list)
    for image, class_id, cx, cy, w, h in marks_of(index).regions.tolist():
        xywh = (np.tile(index.image_wh[int(image)], 2) * [cx - w / 2, cy - h / 2, w, h]).tolist()
        classes = range(len(index.names)) if class_id == ANY_CLASS else [int(class_id)]
        for each in classes:
            regions[int(image)].append(
                Region(Original(None, None, None), each, xywh, True, None, None)
            )
    return regions


def lvis_rules_of(index: Index) -> LvisRules | None:
    found = []
    for number, part in enumerate(index.parts):
        if not (ids := part.coco_ids) or not is_lvis(
            document := read_document(ids.annotation_file)
        ):
            continue
        images = np.flatnonzero(index.part_ids == number)
        ids = ids._replace(image_ids=[ids.image_ids[row] for row in index.part_rows[images]])
        class_of = [*part.class_of, *[NO_CLASS] * len(ids.category_ids)]
        found.append(lvis_rules(document, ids, images.tolist(), class_of))
    return LvisRules.joined(found) if found else None


def lvis_lists(rules: LvisRules, index: Index, image: int, ids: Sequence[Any]) -> dict[str, Any]:
    """Return the keys of an image's entry. One from another dataset is complete in every class."""
    present = set(index.boxes(image)[:, 0].astype(int).tolist())
    complete = rules.complete[image] if image in rules.complete else set(range(len(ids)))
    return {
        ABSENT: [ids[class_id] for class_id in sorted(complete - present)],
        INCOMPLETE: [ids[class_id] for class_id in sorted(present - complete)],
    }
