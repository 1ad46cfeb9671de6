"""The difficult objects and ignored regions of the images and classes that an index has now."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from yolo_data.index.arrays import IndexArrays
from yolo_data.index.parts import ANY_CLASS, NO_CLASS, ScoringMarks


def marks_of(index: IndexArrays) -> ScoringMarks:
    """Return the marks of all parts, numbered as in the index, which must not be tiled."""
    objects: list[list[float]] = []
    regions: list[list[float]] = []
    for part_id, part in enumerate(index.parts):
        if not (len(part.marks.objects) or len(part.marks.regions)):
            continue
        images_of_row = defaultdict(list)  # A selection may hold an image twice.
        for image in np.flatnonzero(index.part_ids == part_id).tolist():
            images_of_row[index.part_rows.item(image)].append(image)
        for kept, marks in ((objects, part.marks.objects), (regions, part.marks.regions)):
            for part_row, old_class, *values in marks.tolist():
                class_id = ANY_CLASS if old_class == ANY_CLASS else part.class_of[int(old_class)]
                if class_id != NO_CLASS:
                    kept += [[image, class_id, *values] for image in images_of_row[part_row]]
    return ScoringMarks(np.reshape(objects, (-1, 7)), np.reshape(regions, (-1, 6)))


def difficult_rows(index: IndexArrays) -> np.ndarray:
    """Return (M,) booleans, true for the rows of `box_rows` that are difficult objects."""
    objects = marks_of(index).objects
    images, flags = objects[:, 0], objects[:, 6]
    boxes = objects[:, 1:6].astype(np.float32)  # As `box_rows` holds them.
    # Objects that share a box come in the same order in the marks and in the index.
    flags_of_box = defaultdict(list)
    for image, box, flag in zip(images.tolist(), boxes.tolist(), flags.tolist()):
        flags_of_box[(image, *box)].append(flag)
    is_difficult, box_images = np.zeros(len(index.box_rows), bool), index.box_images()
    for row in np.flatnonzero(np.isin(box_images, images)).tolist():
        if unused_flags := flags_of_box.get((box_images.item(row), *index.box_rows[row].tolist())):
            is_difficult[row] = unused_flags.pop(0)
    return is_difficult
