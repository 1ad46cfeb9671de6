"""COCO's twelve figures, from pycocotools."""

from __future__ import annotations

import contextlib
import io
from typing import Any, Iterable, Mapping, NamedTuple

import numpy as np

from yolo_data.detect.truth import Truth
from yolo_data.support.extras import import_extra


class CocoScores(NamedTuple):
    map: float  # Over the IoU thresholds 0.50, 0.55, ..., 0.95.
    map50: float
    image_count: int  # How many images were scored.
    summary: str  # The twelve lines that pycocotools prints.


def coco_scores(truth: Truth, found: Mapping[int, np.ndarray]) -> CocoScores:
    """Score (n, 6) rows of x, y, w, h, score and class, by the place of their image."""
    cocoeval = import_extra("pycocotools.cocoeval", "eval")
    true_boxes = (
        {"image_id": image, "category_id": class_id, "bbox": xywh, "area": area, "iscrowd": crowd}
        for image, class_id, xywh, area, crowd in zip(*(column.tolist() for column in truth.boxes))
    )
    found_boxes = (
        {"image_id": image, "category_id": int(c), "bbox": [x, y, w, h], "area": w * h, "score": s}
        for image, rows in found.items()
        for x, y, w, h, s, c in rows.tolist()
    )
    images, classes = sorted(found), np.unique(truth.boxes.classes).tolist()
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = cocoeval.COCOeval(
            _coco(images, classes, true_boxes), _coco(images, classes, found_boxes), "bbox"
        )
        evaluation.evaluate()
        evaluation.accumulate()
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        evaluation.summarize()
    mean, at_half = map(float, evaluation.stats[:2])
    return CocoScores(mean, at_half, len(images), summary.getvalue().rstrip())


def _coco(images: list[int], classes: list[int], boxes: Iterable[dict[str, Any]]) -> Any:
    """Build the object directly, since `loadRes` fails when nothing was detected."""
    coco = import_extra("pycocotools.coco", "eval").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": class_id} for class_id in classes],
        # A file's own ids will not do: pycocotools takes 0 for no match, and merges equal ones.
        "annotations": [{**box, "id": number} for number, box in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco
