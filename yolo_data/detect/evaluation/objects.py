"""The two records that scoring compares: the true objects, and the detected ones."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index import Index, difficult_rows, marks_of
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.reading.formats.coco.document import CATEGORY, XYWH, are_regions
from yolo_data.reading.formats.coco.ground_truth import CocoPart, polygons_of
from yolo_data.reading.labels.fields import number_or_zero
from yolo_data.reading.labels.object_geometry import NO_GEOMETRY, upright_points, upright_xywh


class Objects(NamedTuple):
    """The true objects of some images."""

    images: np.ndarray  # (M,) int64, positions in the index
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
    def is_scored(self) -> np.ndarray:
        """(M,) booleans, true for the objects that a detector has to find."""
        return np.asarray(~(self.is_crowd | self.is_difficult))


class Detected(NamedTuple):
    """The detections in some images or tiles, in their pixels. Each image's best comes first."""

    images: np.ndarray  # (N,) int64, positions in the index
    classes: np.ndarray  # (N,) int64, the dataset's
    xywh: np.ndarray  # (N, 4) float64, top left corner and size
    scores: np.ndarray  # (N,) float64
    oriented: np.ndarray | None = None  # (N, 5) float64: cx, cy, w, h, angle
    masks: np.ndarray | None = None  # (N,) objects: dicts of COCO's run-length coding
    keypoints: np.ndarray | None = None  # (N, K, 2) float64

    @classmethod
    def joined(cls, parts: Iterable[Detected]) -> Detected:
        """Concatenate detections. A kind of shape that only some of them have is dropped."""
        filled = [part for part in parts if len(part.scores)]
        if not filled:
            return NO_DETECTIONS
        columns: list[Any] = []
        for arrays in zip(*filled):
            is_complete = all(array is not None for array in arrays)
            columns.append(np.concatenate(arrays) if is_complete else None)
        return cls(*columns)

    def taken(self, rows: np.ndarray) -> Detected:
        return Detected._make(None if column is None else column[rows] for column in self)


NO_DETECTIONS = Detected(
    np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 4)), np.empty(0)
)


def are_oriented(by_image: Mapping[int, Detected]) -> bool:
    """Say whether any detection is an oriented box."""
    return any(detected.oriented is not None for detected in by_image.values())


def corners_from(xywh: np.ndarray) -> np.ndarray:
    """Turn (n, 4) top left corners and sizes into x0, y0, x1, y1."""
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def pair_keys(images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Give each combination of an image and a class a different number."""
    return np.asarray(images.astype(np.int64) * 2**32 + classes.astype(np.int64))


def positions_of_each(wanted: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each wanted class, its positions in `classes` in rising order."""
    order = np.argsort(classes, kind="stable")
    starts, stops = np.searchsorted(classes[order], [wanted, wanted + 1])
    return (order[start:stop] for start, stop in zip(starts, stops))


def labelled_objects(index: Index, images: np.ndarray) -> Objects:
    """Return the boxes that some images have in the index, and then their ignored regions."""
    rows = positions_in_ragged(index.box_offsets, images)
    box_images = index.box_images()[rows]
    boxes = _objects(index, box_images, index.box_rows[rows], is_crowd=False)
    if geometry := index.geometry:
        for position, (row, wh) in enumerate(zip(rows.tolist(), index.image_wh[box_images])):
            boxes.shapes[position] = {
                "segmentation": [
                    (polygon * wh).ravel().tolist() for polygon in geometry.polygons(row)
                ],
                "keypoints": (geometry.keypoints[row] * [*wh, 1]).ravel().tolist(),
                "lacks_area": True,
            }
    boxes = boxes._replace(is_difficult=difficult_rows(index)[rows])
    region_rows = marks_of(index).regions
    region_rows = region_rows[np.isin(region_rows[:, 0], images)]
    regions = _objects(index, region_rows[:, 0].astype(np.int64), region_rows[:, 1:], is_crowd=True)
    return Objects.joined([boxes, regions])


def _objects(index: Index, box_images: np.ndarray, rows: np.ndarray, is_crowd: bool) -> Objects:
    """Make objects from (n, 5) rows of class, cx, cy, w, h, in fractions of their images."""
    xywh = rows[:, 1:].astype(np.float64) * np.tile(index.image_wh[box_images], 2)
    xywh[:, :2] -= xywh[:, 2:] / 2
    return Objects(
        images=box_images,
        classes=rows[:, 0].astype(np.int64),
        xywh=xywh,
        areas=xywh[:, 2] * xywh[:, 3],
        is_crowd=np.full(len(rows), is_crowd),
        shapes=np.full(len(rows), None),
        is_difficult=np.zeros(len(rows), bool),
    )


def annotated_objects(index: Index, part: CocoPart) -> Objects:
    """Return a part's objects as its COCO file has them, with shapes if the index has any."""
    geometry = index.geometry

    def area_and_shapes(item: dict[str, Any]) -> tuple[float, dict[str, Any] | None]:
        shapes = {key: item.get(key) for key in ("segmentation", "keypoints")} if geometry else None
        return number_or_zero(item.get("area")), shapes

    positions, images, classes, table = part.annotations()
    parsed = part.parse_again(area_and_shapes).get("annotations") or []
    rows = [parsed[position] for position in positions.tolist()]
    stated_areas = np.array([area for area, _ in rows], float)
    shapes = np.array([each for _, each in rows], object)
    if geometry and geometry.skeleton.names:
        keys = list(part.document.annotations.category_codes)
        for each, code in zip(shapes, table[:, CATEGORY].astype(int).tolist()):
            category = part.document.categories.get(keys[code])
            names = category.keypoints if category else ()
            arranged = geometry.skeleton.arrange(_keypoints_in(each), names)
            each["keypoints"] = [] if arranged is None else arranged.ravel().tolist()
    xywh = table[:, XYWH].copy()
    for row in np.flatnonzero(index.orientations[images] != 1):
        if turned := part.header_if_turned(index, images[row]):
            xywh[row] = upright_xywh(xywh[row], turned)
            if geometry:
                shapes[row] = _upright_shapes(shapes[row], turned)
    has_area = stated_areas > 0
    areas = np.where(has_area, stated_areas, np.abs(xywh[:, 2] * xywh[:, 3]))
    if geometry:
        for each in shapes[~has_area]:
            each["lacks_area"] = True
    is_difficult = np.zeros(len(images), bool)
    return Objects(images, classes, xywh, areas, are_regions(table), shapes, is_difficult)


def _keypoints_in(shapes: dict[str, Any]) -> np.ndarray:
    """Return an object's (K, 3) x, y and visibility. Faulty keypoints count as none."""
    return np.reshape(NO_GEOMETRY.with_keypoints(shapes["keypoints"]).keypoints, (-1, 3))


def _upright_shapes(shapes: dict[str, Any], turned: Header) -> dict[str, Any]:
    keypoints = _keypoints_in(shapes)
    keypoints[:, :2] = upright_points(keypoints[:, :2], turned)
    polygons = [polygon.ravel().tolist() for polygon in polygons_of(shapes["segmentation"], turned)]
    return {"segmentation": polygons, "keypoints": keypoints.ravel().tolist()}
