"""Graphcore's EVALUATION table. Its matching and its curve differ a little from COCO's."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.detect.evaluation.merging import Found
from yolo_data.detect.evaluation.objects import places_of_each
from yolo_data.detect.evaluation.overlaps import Pairs, detected_in, measure_for, overlapping_pairs
from yolo_data.detect.evaluation.truth import Truth
from yolo_data.support.wording import printable

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_WORKING_SCORE = 0.1  # Precision and recall are those of the detections that reach it.
_TITLES = ("Images", "Targets", "P", "R", "mAP@.5", "mAP@.5:.95")


def evaluation_table(truth: Truth, found: Found, by_class: bool) -> str:
    """Oriented detections are matched as such, and all others by their boxes."""
    images, kind = sorted(found.rows), "obb" if found.oriented else "bbox"
    objects = truth.boxes.taken(np.isin(truth.boxes.images, images) & ~truth.boxes.is_crowd)
    detected = detected_in(found, images, kind)
    pairs = overlapping_pairs(measure_for(kind, objects, detected, truth.image_wh), detected)
    claims = _claims(pairs)
    _, firsts = np.unique(claims.true, return_index=True)  # The best detection takes the object.
    overlaps = np.zeros(len(detected.scores))
    overlaps[claims.found[firsts]] = claims.overlaps[firsts]
    is_excused = np.zeros(len(overlaps), bool)
    if truth.lvis:
        is_excused = truth.lvis.may_be_unlabelled(detected.images, detected.classes) & (
            overlaps == 0
        )
    is_excused[claims.found[objects.is_difficult[claims.true]]] = True
    present, targets = np.unique(objects.classes[objects.counts], return_counts=True)
    figures = [
        _figures(detected.scores[places], overlaps[places], count)
        for places, count in zip(
            places_of_each(present, np.where(is_excused, -1, detected.classes)), targets
        )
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


def _claims(pairs: Pairs) -> Pairs:
    """Keep for each detection the object that it overlaps most, in the order of the detections."""
    order = np.lexsort((pairs.true, -pairs.overlaps, pairs.found))
    best = order[np.unique(pairs.found[order], return_index=True)[1]]
    best = best[pairs.overlaps[best] > _IOU_THRESHOLDS[0]]
    return Pairs(*(column[best] for column in pairs))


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
