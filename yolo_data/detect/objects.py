"""The true objects of some images of an index, with what their labels say for scoring."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.index import Index
from yolo_data.index.marks import ANY_CLASS
from yolo_data.index.parts import NO_CLASS, Part
from yolo_data.index.runs import places_in_runs


class Objects(NamedTuple):
    images: np.ndarray  # (M,) int64, each one's place in the index
    classes: np.ndarray  # (M,) int64, from 0. A region may have ANY_CLASS.
    xywh: np.ndarray  # (M, 4) float64, top left corner and size in original pixels
    areas: np.ndarray  # (M,) float64. An annotation file gives the mask's, which COCO sorts by.
    is_crowd: np.ndarray  # (M,) bool, for a crowd or a region to ignore
    shapes: np.ndarray  # (M,) objects: None, or a dict of COCO's `segmentation` and `keypoints`
    is_difficult: np.ndarray  # (M,) bool

    @classmethod
    def joined(cls, parts: Sequence[Objects]) -> Objects:
        return cls(*map(np.concatenate, zip(*parts)))

    def taken(self, rows: np.ndarray) -> Objects:
        return Objects(*(column[rows] for column in self))

    @property
    def counts(self) -> np.ndarray:
        """(M,) booleans, true for those that a detector has to find."""
        return np.asarray(~(self.is_crowd | self.is_difficult))


def corners_from(xywh: np.ndarray) -> np.ndarray:
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:4]])


def pair_keys(images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Give each pair of an image and a class its own number."""
    return np.asarray(images.astype(np.int64) * 2**32 + classes.astype(np.int64))


def places_of_each(wanted: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Give for each wanted class the places that it has in `classes`, in their order."""
    order = np.argsort(classes, kind="stable")
    starts, stops = np.searchsorted(classes[order], [wanted, wanted + 1])
    return (order[start:stop] for start, stop in zip(starts, stops))


def labelled_objects(index: Index, part: Part, images: np.ndarray) -> Objects:
    """Return the boxes that some images of a part have in the index, and then their regions."""
    rows = places_in_runs(index.box_offsets, images)
    owners = index.box_images()[rows]
    boxes = _objects(index, owners, index.box_rows[rows], is_crowd=False)
    if geometry := index.geometry:
        for place, (row, wh) in enumerate(zip(rows.tolist(), index.image_wh[owners])):
            boxes.shapes[place] = {
                "segmentation": [(each * wh).ravel().tolist() for each in geometry.polygons(row)],
                "keypoints": (geometry.keypoints[row] * [*wh, 1]).ravel().tolist(),
                "lacks_area": True,
            }
    flags = _in_index(part.marks.objects, index, part, images)
    boxes = boxes._replace(is_difficult=_are_difficult(flags, owners, index.box_rows[rows]))
    marked = _in_index(part.marks.regions, index, part, images)
    regions = _objects(index, marked[:, 0].astype(np.int64), marked[:, 1:], is_crowd=True)
    return Objects.joined([boxes, regions])


def _objects(index: Index, owners: np.ndarray, rows: np.ndarray, is_crowd: bool) -> Objects:
    xywh = rows[:, 1:].astype(np.float64) * np.tile(index.image_wh[owners], 2)
    xywh[:, :2] -= xywh[:, 2:] / 2
    return Objects(
        images=owners,
        classes=rows[:, 0].astype(np.int64),
        xywh=xywh,
        areas=xywh[:, 2] * xywh[:, 3],
        is_crowd=np.full(len(rows), is_crowd),
        shapes=np.full(len(rows), None),
        is_difficult=np.zeros(len(rows), bool),
    )


def _in_index(marks: np.ndarray, index: Index, part: Part, images: np.ndarray) -> np.ndarray:
    """Give rows of Marks the index's images and classes, and drop those that it has left out."""
    images_of_row = defaultdict(list)  # A selection may hold an image twice.
    if len(marks):
        for image, part_row in zip(images.tolist(), index.part_rows[images].tolist()):
            images_of_row[part_row].append(image)
    kept = []
    for part_row, as_read, *values in marks.tolist():
        class_id = ANY_CLASS if as_read == ANY_CLASS else part.class_of[int(as_read)]
        if class_id != NO_CLASS:
            kept += [[image, class_id, *values] for image in images_of_row[part_row]]
    return np.array(kept, np.float64).reshape(-1, marks.shape[1])


def _are_difficult(flags: np.ndarray, owners: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Find each marked object by its image, class and box. Equal ones come in the same order."""
    waiting: dict[Any, list[float]] = defaultdict(list)
    as_stored = flags[:, 1:6].astype(np.float32)
    for image, box, flag in zip(flags[:, 0].tolist(), as_stored.tolist(), flags[:, 6].tolist()):
        waiting[(image, *box)].append(flag)
    are_difficult = np.zeros(len(rows), bool)
    for place in np.flatnonzero(np.isin(owners, flags[:, 0])).tolist():
        if next_flags := waiting.get((owners.item(place), *rows[place].tolist())):
            are_difficult[place] = next_flags.pop(0)
    return are_difficult
