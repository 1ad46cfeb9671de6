"""The true objects of some images of an index, with what their labels say for scoring."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.index import Index, difficult_rows, marks_of
from yolo_data.index.ragged import positions_in_ragged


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


def labelled_objects(index: Index, images: np.ndarray) -> Objects:
    """Return the boxes that some images have in the index, and then their regions."""
    rows = positions_in_ragged(index.box_offsets, images)
    owners = index.box_images()[rows]
    boxes = _objects(index, owners, index.box_rows[rows], is_crowd=False)
    if geometry := index.geometry:
        for place, (row, wh) in enumerate(zip(rows.tolist(), index.image_wh[owners])):
            boxes.shapes[place] = {
                "segmentation": [(each * wh).ravel().tolist() for each in geometry.polygons(row)],
                "keypoints": (geometry.keypoints[row] * [*wh, 1]).ravel().tolist(),
                "lacks_area": True,
            }
    boxes = boxes._replace(is_difficult=difficult_rows(index)[rows])
    marked = marks_of(index).regions
    marked = marked[np.isin(marked[:, 0], images)]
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
