"""Graphcore's EVALUATION table. Its matching and its curve differ a little from COCO's."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.objects import Detected, are_oriented, positions_of_each
from yolo_data.detect.evaluation.overlaps import Pairs, measure_for, overlapping_pairs
from yolo_data.detect.evaluation.truth import Truth
from yolo_data.support.wording import printable

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_CONFIDENT_SCORE = 0.1  # Precision and recall are those of the detections that reach it.
_TITLES = ("Images", "Targets", "P", "R", "mAP@.5", "mAP@.5:.95")


class _Figures(NamedTuple):
    precision: float = 0.0
    recall: float = 0.0
    ap50: float = 0.0
    ap: float = 0.0  # Over all thresholds.


def evaluation_table(truth: Truth, by_image: Mapping[int, Detected], by_class: bool) -> str:
    """Return the table. Oriented detections are matched as such, and all others by their boxes."""
    images, kind = sorted(by_image), "obb" if are_oriented(by_image) else "bbox"
    objects = truth.objects.taken(np.isin(truth.objects.images, images) & ~truth.objects.is_crowd)
    detected = Detected.joined(by_image[image] for image in images)
    pairs = overlapping_pairs(measure_for(kind, objects, detected, truth.image_wh), detected)
    pairs = _best_pairs(pairs)
    _, firsts = np.unique(pairs.objects, return_index=True)  # The best detection takes the object.
    overlaps = np.zeros(len(detected.scores))
    overlaps[pairs.detections[firsts]] = pairs.overlaps[firsts]
    is_ignored = np.zeros(len(overlaps), bool)
    if truth.lvis:
        may_be_right = truth.lvis.may_be_unlabelled(detected.images, detected.classes)
        is_ignored = may_be_right & (overlaps == 0)
    is_ignored[pairs.detections[objects.is_difficult[pairs.objects]]] = True
    present, targets = np.unique(objects.classes[objects.is_scored], return_counts=True)
    rows_by_class = positions_of_each(present, np.where(is_ignored, -1, detected.classes))
    figures = [
        _class_figures(detected.scores[rows], overlaps[rows], count)
        for rows, count in zip(rows_by_class, targets)
    ]
    lines = [
        "EVALUATION",
        f"{'Class':>20}" + "".join(f"{title:>12}" for title in _TITLES),
        _line("all", len(images), int(targets.sum()), np.mean(figures, 0).tolist()),
    ]
    if by_class:
        for class_id, count, of_class in zip(present, targets, figures):
            lines.append(_line(printable(truth.name_of(class_id)), len(images), count, of_class))
    return "\n".join(lines)


def _line(name: str, images: int, targets: int, figures: Sequence[float]) -> str:
    return f"{name:>20}{images:12}{targets:12}" + "".join(f"{value:12.5f}" for value in figures)


def _best_pairs(pairs: Pairs) -> Pairs:
    """Keep for each detection the object that it overlaps most, in the order of the detections."""
    order = np.lexsort((pairs.objects, -pairs.overlaps, pairs.detections))
    best = order[np.unique(pairs.detections[order], return_index=True)[1]]
    return pairs.taken(best[pairs.overlaps[best] > _IOU_THRESHOLDS[0]])


def _class_figures(scores: np.ndarray, overlaps: np.ndarray, targets: int) -> _Figures:
    if not len(scores):
        return _Figures()
    is_correct = overlaps[np.argsort(-scores, kind="stable")] > _IOU_THRESHOLDS[:, None]
    confident = int((scores >= _CONFIDENT_SCORE).sum())
    hits = is_correct[0, :confident].sum()
    areas = [_area_under_curve(row.cumsum(), targets) for row in is_correct]
    return _Figures(hits / max(confident, 1), hits / targets, areas[0], float(np.mean(areas)))


def _area_under_curve(hits: np.ndarray, targets: int) -> float:
    recall, precision = hits / targets, hits / np.arange(1, len(hits) + 1)
    recall = np.concatenate([[0], recall, [min(recall[-1] + 1e-3, 1)]])
    envelope = np.maximum.accumulate(np.concatenate([[0], precision, [0]])[::-1])[::-1]
    heights = np.interp(_RECALLS, recall, envelope)
    return float((heights[:-1] + heights[1:]).mean() / 2)
