"""How much detections overlap true objects, for each kind of shape."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from yolo_data.detect.evaluation import geometry as rotated
from yolo_data.detect.evaluation.geometry import touching_pairs
from yolo_data.detect.evaluation.objects import Objects, corners_from, pair_keys
from yolo_data.detect.evaluation.shapes import mask_tools, true_keypoints, true_mask, true_rectangle
from yolo_data.errors import DataError
from yolo_data.index.parts import ANY_CLASS

LEAST_OVERLAP = 0.5  # No score counts a smaller one.
_MASK_SHARE = 0.53  # Of a person's box, on average in COCO. Keypoints are scored by that area.
_PAIRS_AT_A_TIME = 2**16


class Detected(NamedTuple):
    """The detections of all images, one image after another, and the best first within each."""

    images: np.ndarray  # (N,) int64
    classes: np.ndarray  # (N,) int64
    xywh: np.ndarray  # (N, 4) float64
    scores: np.ndarray  # (N,) float64
    shapes: Any  # What is scored: (N,) masks as runs, (N, K, 2) keypoints, (N, 5) boxes, or None

    def taken(self, rows: np.ndarray) -> Detected:
        shapes = None if self.shapes is None else self.shapes[rows]
        return Detected(
            self.images[rows], self.classes[rows], self.xywh[rows], self.scores[rows], shapes
        )


class Pairs(NamedTuple):
    """Each detection and object of one image and class that overlap by at least LEAST_OVERLAP."""

    found: np.ndarray  # (P,) int64, places among the detections
    true: np.ndarray  # (P,) int64, places among the objects
    overlaps: np.ndarray  # (P,) float64


class Measure(Protocol):
    """One kind of overlap. That with a crowd is the share of the detection that lies within it."""

    objects: Objects  # Those that have such a shape. A negative area is of one that never counts.
    found_areas: np.ndarray
    # Boxes of x0, y0, x1, y1, which touch wherever an overlap reaches LEAST_OVERLAP.
    true_reach: np.ndarray
    found_reach: np.ndarray

    def overlaps(self, found: np.ndarray, true: np.ndarray) -> np.ndarray: ...


def measure_for(
    kind: str, objects: Objects, detected: Detected, image_wh: np.ndarray, sigmas: Any = None
) -> Measure:
    if kind == "segm":
        return _Masks(objects, detected, image_wh)
    if kind == "keypoints":
        return _Keypoints(objects, detected, sigmas)
    if kind == "obb":
        return _OrientedBoxes(objects, detected, image_wh)
    return _Boxes(objects, detected)


def overlapping_pairs(measure: Measure, detected: Detected) -> Pairs:
    objects = measure.objects
    found, true = touching_pairs(
        measure.found_reach,
        pair_keys(detected.images, detected.classes),
        measure.true_reach,
        pair_keys(objects.images, objects.classes),
    )
    if len(regions := np.flatnonzero(objects.classes == ANY_CLASS)):
        within, places = touching_pairs(
            measure.found_reach,
            detected.images,
            measure.true_reach[regions],
            objects.images[regions],
        )
        found, true = np.append(found, within), np.append(true, regions[places])
    overlaps = np.empty(len(found))
    for start in range(0, len(found), _PAIRS_AT_A_TIME):
        some = slice(start, start + _PAIRS_AT_A_TIME)
        overlaps[some] = measure.overlaps(found[some], true[some])
    is_close = overlaps >= LEAST_OVERLAP
    return Pairs(found[is_close], true[is_close], overlaps[is_close])


def _ratios(
    shared: np.ndarray, found_areas: np.ndarray, true_areas: np.ndarray, is_crowd: np.ndarray
) -> np.ndarray:
    whole = np.where(is_crowd, found_areas, found_areas + true_areas - shared)
    return np.asarray(shared / np.where(shared > 0, whole, 1))


class _Boxes:
    def __init__(self, objects: Objects, detected: Detected) -> None:
        self.objects, self.found_areas = objects, detected.xywh[:, 2:].prod(1)
        self.true_reach, self.found_reach = corners_from(objects.xywh), corners_from(detected.xywh)

    def overlaps(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        ours, theirs = self.found_reach[found], self.true_reach[true]
        sides = np.minimum(ours[:, 2:], theirs[:, 2:]) - np.maximum(ours[:, :2], theirs[:, :2])
        true_areas, shared = self.objects.xywh[true, 2:].prod(1), sides.clip(min=0).prod(1)
        return _ratios(shared, self.found_areas[found], true_areas, self.objects.is_crowd[true])


class _OrientedBoxes:
    def __init__(self, objects: Objects, detected: Detected, image_wh: np.ndarray) -> None:
        outlines = objects.shapes.copy()
        outlines[objects.is_crowd] = None  # A crowd is its upright box.
        rectangles = map(true_rectangle, outlines, objects.xywh, image_wh[objects.images])
        self._true, self._found = np.reshape(list(rectangles), (-1, 5)), detected.shapes
        self.objects = objects._replace(areas=rotated.areas_of(self._true))
        self.found_areas = rotated.areas_of(self._found)
        self.true_reach, self.found_reach = map(rotated.upright_boxes, (self._true, self._found))

    def overlaps(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        shared = rotated.shared_areas(self._found[found], self._true[true])
        areas = self.found_areas[found], self.objects.areas[true]
        return _ratios(shared, *areas, self.objects.is_crowd[true])


class _Masks:
    """An object without an outline is left out."""

    def __init__(self, objects: Objects, detected: Detected, image_wh: np.ndarray) -> None:
        tools, masks, areas = mask_tools(), np.full(len(objects.images), None), objects.areas.copy()
        for row, (shapes, wh) in enumerate(zip(objects.shapes, image_wh[objects.images].tolist())):
            masks[row] = true_mask(shapes, objects.xywh[row] if objects.is_crowd[row] else None, wh)
            if masks[row] and shapes and shapes.get("lacks_area"):
                areas[row] = tools.area(masks[row])
        has_mask = masks.astype(bool)
        self.objects = objects._replace(areas=areas).taken(has_mask)
        self._true, self._found = masks[has_mask], detected.shapes
        self.found_areas = np.array(list(map(tools.area, self._found)), np.float64)
        self.true_reach, self.found_reach = (
            corners_from(np.reshape(list(map(tools.toBbox, runs)), (-1, 4)))
            for runs in (self._true, self._found)
        )

    def overlaps(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        iou, is_crowd = mask_tools().iou, self.objects.is_crowd[true].tolist()
        pairs = zip(self._found[found], self._true[true], is_crowd)
        return np.array([iou([ours], [theirs], [crowd]).item() for ours, theirs, crowd in pairs])


class _Keypoints:
    """COCO's object keypoint similarity.

    An object without keypoints never counts. It excuses those that lie within its box, when that is
    made three times as wide and as high.
    """

    def __init__(self, objects: Objects, detected: Detected, sigmas: np.ndarray) -> None:
        poses = [true_keypoints(shapes, len(sigmas)) for shapes in objects.shapes]
        true = np.reshape(poses, (-1, len(sigmas), 3))
        lacks_area = [bool(shapes and shapes.get("lacks_area")) for shapes in objects.shapes]
        areas = objects.areas * np.where(lacks_area, _MASK_SHARE, 1)
        has_any = np.asarray(true[..., 2].any(1))
        self.objects = objects._replace(areas=np.where(has_any, areas, -1))
        self._found, self._is_compared = detected.shapes, (true[..., 2] > 0) | ~has_any[:, None]
        # Each keypoint should lie between `_near` and `_far`, which are one point if it is known.
        corner, sides = objects.xywh[:, None, :2], objects.xywh[:, None, 2:]
        self._near = np.where(has_any[:, None, None], true[..., :2], corner - sides)
        self._far = np.where(has_any[:, None, None], true[..., :2], corner + 2 * sides)
        self._spreads = 2 * (2 * sigmas) ** 2 * (areas[:, None] + np.spacing(1))
        # The mean similarity reaches the least only if that of some keypoint does.
        radii = np.sqrt(-np.log(LEAST_OVERLAP) * self._spreads)[..., None] + 1
        radii[~self._is_compared] = -np.inf
        self.true_reach = np.hstack([(self._near - radii).min(1), (self._far + radii).max(1)])
        self.found_reach = np.hstack([self._found.min(1), self._found.max(1)])
        self.found_areas = np.ptp(self._found, axis=1).prod(1)

    def overlaps(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        points, is_compared = self._found[found], self._is_compared[true]
        errors = points - points.clip(self._near[true], self._far[true])
        similarities = np.exp(-(errors**2).sum(2) / self._spreads[true])
        return np.asarray(np.where(is_compared, similarities, 0).sum(1) / is_compared.sum(1))


def detected_in(found: Any, images: list[int], kind: str, keypoint_count: int = 0) -> Detected:
    """Put the Found of some images into columns."""
    counts = [len(found.rows[image]) for image in images]
    rows = np.concatenate([found.rows[image] for image in images])
    shapes: Any = None
    if kind == "obb":
        if any(count and image not in found.oriented for image, count in zip(images, counts)):
            raise DataError(
                "Some detections are upright, so they cannot be scored as oriented boxes. Give "
                "add() (n, 7) rows of cx, cy, w, h, angle, score and class, or pass kind='bbox'."
            )
        no_boxes = np.empty((0, 5))
        shapes = np.concatenate([found.oriented.get(image, no_boxes) for image in images])
    elif kind != "bbox":
        key = "segmentation" if kind == "segm" else "keypoints"
        shapes = [each.get(key) for image in images for each in found.shapes[image]]
        if None in shapes:
            raise DataError(f"Give add() the {'masks' if kind == 'segm' else key} of every batch.")
        if kind == "segm":
            shapes = np.array(shapes, object)
        else:
            shapes = np.array(shapes, np.float64).reshape(-1, keypoint_count, 3)[..., :2]
    classes = rows[:, 5].astype(np.int64)
    return Detected(np.repeat(images, counts), classes, rows[:, :4], rows[:, 4], shapes)
