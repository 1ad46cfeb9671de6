"""The marks of an index's parts, for the images and classes that the index has now."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from yolo_data.index.index import Index
from yolo_data.index.parts import ANY_CLASS, NO_CLASS, Marks


def marks_of(index: Index) -> Marks:
    """Number the images and classes as the index does. It must not be one of tiles."""
    objects: list[list[float]] = []
    regions: list[list[float]] = []
    for number, part in enumerate(index.parts):
        if not any(map(len, part.marks)):
            continue
        images_of_row = defaultdict(list)  # A selection may hold an image twice.
        for image in np.flatnonzero(index.part_ids == number).tolist():
            images_of_row[index.part_rows.item(image)].append(image)
        for kept, rows in zip((objects, regions), part.marks):
            for part_row, as_read, *values in rows.tolist():
                class_id = ANY_CLASS if as_read == ANY_CLASS else part.class_of[int(as_read)]
                if class_id != NO_CLASS:
                    kept += [[image, class_id, *values] for image in images_of_row[part_row]]
    return Marks(np.reshape(objects, (-1, 7)), np.reshape(regions, (-1, 6)))


def difficult_rows(index: Index) -> np.ndarray:
    """Return (M,) booleans for `box_rows`. Objects with one box come in the same order in both."""
    marked = marks_of(index).objects
    waiting: dict[Any, list[float]] = defaultdict(list)
    as_stored = marked[:, 1:6].astype(np.float32)
    for image, box, flag in zip(marked[:, 0].tolist(), as_stored.tolist(), marked[:, 6].tolist()):
        waiting[(image, *box)].append(flag)
    are_difficult, owners = np.zeros(len(index.box_rows), bool), index.box_images()
    for row in np.flatnonzero(np.isin(owners, marked[:, 0])).tolist():
        if flags := waiting.get((owners.item(row), *index.box_rows[row].tolist())):
            are_difficult[row] = flags.pop(0)
    return are_difficult
