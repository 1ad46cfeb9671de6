"""Graphcore's EVALUATION table. Its matching and its curve differ a little from COCO's."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np

from yolo_data.detect.truth import Truth
from yolo_data.support.wording import printable

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_WORKING_SCORE = 0.1  # Precision and recall are those of the detections that reach it.
_TITLES = ("Images", "Targets", "P", "R", "mAP@.5", "mAP@.5:.95")


def evaluation_table(truth: Truth, found: Mapping[int, np.ndarray], by_class: bool) -> str:
    """Score (n, 6) rows of x, y, w, h, score and class, sorted by falling score in each image."""
    counted = np.flatnonzero(np.isin(truth.boxes.images, list(found)) & ~truth.boxes.is_crowd)
    counted = counted[np.argsort(truth.boxes.images[counted], kind="stable")]
    images = sorted(found)
    own_boxes = np.split(counted, np.searchsorted(truth.boxes.images[counted], images[1:]))
    overlaps = np.concatenate(
        [
            _matched_overlaps(found[image], truth.boxes.xywh[own], truth.boxes.classes[own])
            for image, own in zip(images, own_boxes)
        ]
    )
    scores, classes = np.concatenate([found[image][:, 4:] for image in images]).T
    present, targets = np.unique(truth.boxes.classes[counted], return_counts=True)
    figures = [
        _figures(scores[classes == class_id], overlaps[classes == class_id], count)
        for class_id, count in zip(present, targets)
    ]
    lines = [
        "EVALUATION",
        f"{'Class':>20}" + "".join(f"{title:>12}" for title in _TITLES),
        _line("all", len(images), len(counted), np.mean(figures, 0).tolist()),
    ]
    for class_id, count, own_figures in zip(present, targets, figures) if by_class else ():
        name = truth.names[class_id] if class_id < len(truth.names) else str(class_id)
        lines.append(_line(printable(name), len(images), count, own_figures))
    return "\n".join(lines)


def _line(name: str, images: int, targets: int, figures: Sequence[float]) -> str:
    return f"{name:>20}{images:12}{targets:12}" + "".join(f"{value:12.5f}" for value in figures)


def _matched_overlaps(rows: np.ndarray, true_xywh: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each detection's IoU with its best true box, or 0 if a better one took that box."""
    matched = np.zeros(len(rows))
    if len(rows) and len(classes):
        overlaps = _iou(rows[:, None, :4], true_xywh[None]) * (rows[:, 5:] == classes)
        best = overlaps.max(1)
        claimants = np.flatnonzero(best > _IOU_THRESHOLDS[0])
        _, firsts = np.unique(overlaps[claimants].argmax(1), return_index=True)
        matched[claimants[firsts]] = best[claimants[firsts]]
    return matched


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    far = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    shared = (far - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    return shared / np.maximum(a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - shared, 1e-12)


def _figures(scores: np.ndarray, overlaps: np.ndarray, targets: int) -> list[float]:
    """Return one class's precision, recall, AP at 0.5, and AP over all thresholds."""
    if not len(scores):
        return [0.0] * 4
    is_correct = overlaps[np.argsort(-scores, kind="stable")] > _IOU_THRESHOLDS[:, None]
    working = int((scores >= _WORKING_SCORE).sum())
    hits = is_correct[0, :working].sum()
    areas = [_area_under_curve(row.cumsum(), targets) for row in is_correct]
    return [hits / max(working, 1), hits / targets, areas[0], float(np.mean(areas))]


def _area_under_curve(hits: np.ndarray, targets: int) -> float:
    recall, precision = hits / targets, hits / np.arange(1, len(hits) + 1)
    recall = np.concatenate([[0], recall, [min(recall[-1] + 1e-3, 1)]])
    envelope = np.maximum.accumulate(np.concatenate([[0], precision, [0]])[::-1])[::-1]
    heights = np.interp(_RECALLS, recall, envelope)
    return float((heights[:-1] + heights[1:]).mean() / 2)
