"""Finding the objects that a file holds twice, because it lists their image under several ids."""

from __future__ import annotations

import numpy as np

from yolo_data.reading.formats.coco.annotations import CROWD, IGNORED

_LEAST_IOU = 0.5  # At which a detection, too, counts as the same object.


def repeated_objects(table: np.ndarray, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Mark the annotations whose object another entry of the same image holds.

    `table` has rows as in Annotations. `images` and `classes` number them, with -1 for none.
    Two annotations of one entry are never the same object.
    """
    is_repeat, entries = np.zeros(len(table), bool), table[:, 0].astype(np.int64)
    image_of_entry = np.full(entries.max(initial=-1) + 1, -1)
    image_of_entry[entries] = images
    listed, counts = np.unique(image_of_entry[image_of_entry >= 0], return_counts=True)
    rows = np.flatnonzero(np.isin(images, listed[counts > 1]) & (classes >= 0))
    is_region = np.isin(table[rows, 2], (CROWD, IGNORED))
    groups: dict[tuple[int, int, bool], dict[int, list[int]]] = {}
    keys = zip(images[rows].tolist(), classes[rows].tolist(), is_region.tolist())
    for row, key in zip(rows.tolist(), keys):
        groups.setdefault(key, {}).setdefault(entries.item(row), []).append(row)
    for rows_by_entry in groups.values():
        kept, *later_entries = rows_by_entry.values()
        for later in later_entries:
            for place, row in _same_objects(table, kept, later):
                # Of the two, the earlier one stays, unless only the later one has a shape.
                is_richer = table[row, 3] and not table[kept[place], 3]
                is_repeat[kept[place] if is_richer else row] = True
            kept = [row for row in kept + later if not is_repeat[row]]
    return is_repeat


def _same_objects(table: np.ndarray, kept: list[int], later: list[int]) -> list[tuple[int, int]]:
    """Pair places in `kept` with rows of `later`, one to one, and the closest first."""
    corners, sides = np.hsplit(table[kept, 4:], 2)
    candidates = []
    for row in later:
        corner, size = table[row, 4:6], table[row, 6:]
        with np.errstate(all="ignore"):  # A box that is not one gives NaN, which matches nothing.
            overlap = np.minimum(corners + sides, corner + size) - np.maximum(corners, corner)
            shared = overlap.clip(min=0).prod(axis=1)
            ious = shared / (sides.prod(axis=1) + size.prod() - shared)
            places = np.flatnonzero(ious >= _LEAST_IOU).tolist()
        candidates += [(-ious[place], place, row) for place in places]
    row_of_place: dict[int, int] = {}
    paired = set()
    for _, place, row in sorted(candidates):
        if place not in row_of_place and row not in paired:
            row_of_place[place] = row
            paired.add(row)
    return list(row_of_place.items())
