"""How much detections overlap true objects, for each kind of shape."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from yolo_data.detect.evaluation import geometry
from yolo_data.detect.evaluation.geometry import ious_of, touching_pairs
from yolo_data.detect.evaluation.objects import Detected, Objects, corners_from, pair_keys
from yolo_data.detect.evaluation.shapes import mask_tools, true_keypoints, true_mask, true_rectangle
from yolo_data.errors import DataError
from yolo_data.index.parts import ANY_CLASS

LEAST_OVERLAP = 0.5  # No score counts a smaller one.
_MASK_SHARE = 0.53  # Of a person's box, on average in COCO. Keypoints are scored by that area.
_PAIRS_AT_A_TIME = 2**16


class Pairs(NamedTuple):
    """Each detection and object of one image and class that overlap by at least LEAST_OVERLAP."""

    detections: np.ndarray  # (P,) int64, positions among the detections
    objects: np.ndarray  # (P,) int64, positions among the true objects
    overlaps: np.ndarray  # (P,) float64

    def taken(self, rows: np.ndarray) -> Pairs:
        return Pairs(*(column[rows] for column in self))


class Measure(Protocol):
    """One kind of overlap, such as the IoU of boxes, between some detections and true objects.

    The overlap with a crowd is the share of the detection that lies within the crowd.
    """

    objects: Objects  # Those that have such a shape. An object of negative area is never scored.
    detected_areas: np.ndarray
    # Boxes of x0, y0, x1, y1, which touch wherever an overlap reaches LEAST_OVERLAP.
    true_bounds: np.ndarray
    detected_bounds: np.ndarray

    def overlaps(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the overlap of each pair of a detection and an object, given by positions."""


def measure_for(
    kind: str, objects: Objects, detected: Detected, image_wh: np.ndarray, sigmas: Any = None
) -> Measure:
    """Return the Measure for one of COCO's kinds. Only `"keypoints"` takes `sigmas`."""
    if kind == "bbox":
        return _Boxes(objects, detected.xywh)

    def required(shapes: np.ndarray | None, problem: str, *shape_of_one: int) -> np.ndarray:
        if shapes is None and len(detected.scores):
            raise DataError(problem)
        return np.empty((0, *shape_of_one)) if shapes is None else shapes

    if kind == "segm":
        masks = required(detected.masks, "Give add() the masks of every batch.")
        return _Masks(objects, masks, image_wh)
    if kind == "keypoints":
        problem = "Give add() the keypoints of every batch."
        return _Keypoints(objects, required(detected.keypoints, problem, len(sigmas), 2), sigmas)
    problem = (
        "Some detections are upright, so they cannot be scored as oriented boxes. Give "
        "add() (n, 7) rows of cx, cy, w, h, angle, score and class, or pass kind='bbox'."
    )
    return _OrientedBoxes(objects, required(detected.oriented, problem, 5), image_wh)


def overlapping_pairs(measure: Measure, detected: Detected) -> Pairs:
    true = measure.objects
    detections, objects = touching_pairs(
        measure.detected_bounds,
        pair_keys(detected.images, detected.classes),
        measure.true_bounds,
        pair_keys(true.images, true.classes),
    )
    if len(regions := np.flatnonzero(true.classes == ANY_CLASS)):
        in_regions, touched = touching_pairs(
            measure.detected_bounds,
            detected.images,
            measure.true_bounds[regions],
            true.images[regions],
        )
        detections = np.append(detections, in_regions)
        objects = np.append(objects, regions[touched])
    overlaps = np.empty(len(detections))
    for start in range(0, len(detections), _PAIRS_AT_A_TIME):
        some = slice(start, start + _PAIRS_AT_A_TIME)
        overlaps[some] = measure.overlaps(detections[some], objects[some])
    return Pairs(detections, objects, overlaps).taken(overlaps >= LEAST_OVERLAP)


class _Boxes:
    def __init__(self, objects: Objects, xywh: np.ndarray) -> None:
        self.objects, self.detected_areas = objects, xywh[:, 2:].prod(1)
        self.true_bounds, self.detected_bounds = corners_from(objects.xywh), corners_from(xywh)

    def overlaps(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        ours, theirs = self.detected_bounds[detections], self.true_bounds[objects]
        sides = np.minimum(ours[:, 2:], theirs[:, 2:]) - np.maximum(ours[:, :2], theirs[:, :2])
        true_areas, shared = self.objects.xywh[objects, 2:].prod(1), sides.clip(min=0).prod(1)
        is_crowd = self.objects.is_crowd[objects]
        return ious_of(shared, self.detected_areas[detections], true_areas, is_crowd)


class _OrientedBoxes:
    def __init__(self, objects: Objects, detected: np.ndarray, image_wh: np.ndarray) -> None:
        outlines = objects.shapes.copy()
        outlines[objects.is_crowd] = None  # A crowd is its upright box.
        rectangles = map(true_rectangle, outlines, objects.xywh, image_wh[objects.images])
        self._true, self._detected = np.reshape(list(rectangles), (-1, 5)), detected
        self.objects = objects._replace(areas=geometry.areas_of(self._true))
        self.detected_areas = geometry.areas_of(self._detected)
        self.true_bounds = geometry.upright_boxes(self._true)
        self.detected_bounds = geometry.upright_boxes(self._detected)

    def overlaps(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        shared = geometry.shared_areas(self._detected[detections], self._true[objects])
        areas = self.detected_areas[detections], self.objects.areas[objects]
        return ious_of(shared, *areas, self.objects.is_crowd[objects])


class _Masks:
    """The IoU of masks. An object without an outline is left out."""

    def __init__(self, objects: Objects, detected: np.ndarray, image_wh: np.ndarray) -> None:
        tools, masks, areas = mask_tools(), np.full(len(objects.images), None), objects.areas.copy()
        for row, (shapes, wh) in enumerate(zip(objects.shapes, image_wh[objects.images].tolist())):
            masks[row] = true_mask(shapes, objects.xywh[row] if objects.is_crowd[row] else None, wh)
            if masks[row] and shapes and shapes.get("lacks_area"):
                areas[row] = tools.area(masks[row])
        has_mask = masks.astype(bool)
        self.objects = objects._replace(areas=areas).taken(has_mask)
        self._true, self._detected = masks[has_mask], detected
        self.detected_areas = np.array(list(map(tools.area, self._detected)), np.float64)
        self.true_bounds, self.detected_bounds = (
            corners_from(np.reshape(list(map(tools.toBbox, runs)), (-1, 4)))
            for runs in (self._true, self._detected)
        )

    def overlaps(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        iou, is_crowd = mask_tools().iou, self.objects.is_crowd[objects].tolist()
        pairs = zip(self._detected[detections], self._true[objects], is_crowd)
        return np.array([iou([ours], [theirs], [crowd]).item() for ours, theirs, crowd in pairs])


class _Keypoints:
    """COCO's object keypoint similarity.

    An object without keypoints is never scored. A detection is not held against the detector if
    its keypoints lie within that object's box, made three times as wide and as high.
    """

    def __init__(self, objects: Objects, detected: np.ndarray, sigmas: np.ndarray) -> None:
        poses = [true_keypoints(shapes, len(sigmas)) for shapes in objects.shapes]
        true = np.reshape(poses, (-1, len(sigmas), 3))
        lacks_area = [bool(shapes and shapes.get("lacks_area")) for shapes in objects.shapes]
        areas = objects.areas * np.where(lacks_area, _MASK_SHARE, 1)
        has_any = np.asarray(true[..., 2].any(1))
        self.objects = objects._replace(areas=np.where(has_any, areas, -1))
        self._detected, self._is_compared = detected, (true[..., 2] > 0) | ~has_any[:, None]
        # Each keypoint should lie between `_near` and `_far`, which are one point if it is known.
        corner, sides = objects.xywh[:, None, :2], objects.xywh[:, None, 2:]
        self._near = np.where(has_any[:, None, None], true[..., :2], corner - sides)
        self._far = np.where(has_any[:, None, None], true[..., :2], corner + 2 * sides)
        self._spreads = 2 * (2 * sigmas) ** 2 * (areas[:, None] + np.spacing(1))
        # The mean similarity reaches LEAST_OVERLAP only if that of some keypoint does.
        radii = np.sqrt(-np.log(LEAST_OVERLAP) * self._spreads)[..., None] + 1
        radii[~self._is_compared] = -np.inf
        self.true_bounds = np.hstack([(self._near - radii).min(1), (self._far + radii).max(1)])
        self.detected_bounds = np.hstack([self._detected.min(1), self._detected.max(1)])
        self.detected_areas = np.ptp(self._detected, axis=1).prod(1)

    def overlaps(self, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
        points, is_compared = self._detected[detections], self._is_compared[objects]
        errors = points - points.clip(self._near[objects], self._far[objects])
        similarities = np.exp(-(errors**2).sum(2) / self._spreads[objects])
        return np.asarray(np.where(is_compared, similarities, 0).sum(1) / is_compared.sum(1))
