"""COCO's figures, from pycocotools."""

from __future__ import annotations

import contextlib
import io
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.coco_shapes import as_found, as_true
from yolo_data.detect.truth import Truth
from yolo_data.support.extras import import_extra


class CocoScores(NamedTuple):
    map: float  # Over the IoU thresholds 0.50, 0.55, ..., 0.95.
    map50: float
    image_count: int  # How many images were scored.
    summary: str  # The lines that pycocotools prints.


def coco_scores(
    truth: Truth,
    found: Mapping[int, np.ndarray],
    shapes: Mapping[int, Sequence[dict[str, Any]]],
    kind: str,
    sigmas: np.ndarray | None,
    most_tiles: int = 1,
) -> CocoScores:
    """Score (n, 6) rows of x, y, w, h, score and class, by the place of their image.

    COCO's limit on the detections in an image holds for each of its tiles.
    """
    cocoeval = import_extra("pycocotools.cocoeval", "eval")
    true_boxes: Iterable[dict[str, Any]] = (
        {"image_id": image, "category_id": class_id, "bbox": xywh, "area": area, "iscrowd": crowd}
        for image, class_id, xywh, area, crowd, _ in zip(*(each.tolist() for each in truth.boxes))
    )
    found_boxes: Iterable[dict[str, Any]] = (
        {"image_id": image, "category_id": int(c), "bbox": [x, y, w, h], "area": w * h, "score": s}
        for image, rows in found.items()
        for x, y, w, h, s, c in rows.tolist()
    )
    sizes = {image: truth.image_wh[image].tolist() for image in sorted(found)}
    if kind != "bbox":
        pairs = zip(found_boxes, (own for image in found for own in shapes[image]))
        found_boxes = [as_found(*pair, kind) for pair in pairs]
        count = 0 if sigmas is None else len(sigmas)
        true_boxes = [
            whole
            for box, own in zip(true_boxes, truth.boxes.shapes)
            if box["image_id"] in sizes
            for whole in as_true(box, own, kind, sizes[box["image_id"]], count)
        ]
    classes = np.unique(truth.boxes.classes).tolist()
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = cocoeval.COCOeval(
            _coco(sizes, classes, true_boxes), _coco(sizes, classes, found_boxes), kind
        )
        evaluation.params.kpt_oks_sigmas = sigmas
        *fewer, usual = evaluation.params.maxDets
        evaluation.params.maxDets = [*fewer, usual * most_tiles]
        evaluation.evaluate()
        evaluation.accumulate()
    evaluation.params.maxDets = [*fewer, usual]  # The summary looks its figures up by these.
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        evaluation.summarize()
    mean, at_half = map(float, evaluation.stats[:2])
    text = (
        summary.getvalue().rstrip().replace(f"maxDets={usual:3}", f"maxDets={usual * most_tiles:3}")
    )
    return CocoScores(mean, at_half, len(sizes), text)


def usual_sigmas(count: int) -> np.ndarray:
    """Return COCO's own for its 17 keypoints, and else equal ones that add up to 1."""
    own = import_extra("pycocotools.cocoeval", "eval").Params("keypoints").kpt_oks_sigmas
    return np.asarray(own) if count == len(own) else np.full(count, 1 / count)


def _coco(sizes: Mapping[int, Any], classes: list[int], boxes: Iterable[dict[str, Any]]) -> Any:
    """Build the object directly, since `loadRes` fails when nothing was detected."""
    coco = import_extra("pycocotools.coco", "eval").COCO()
    coco.dataset = {
        "images": [{"id": image, "width": w, "height": h} for image, (w, h) in sizes.items()],
        "categories": [{"id": class_id} for class_id in classes],
        # A file's own ids will not do: pycocotools takes 0 for no match, and merges equal ones.
        "annotations": [{**box, "id": number} for number, box in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco
