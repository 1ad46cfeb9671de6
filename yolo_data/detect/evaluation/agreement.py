"""Using a COCO file that lies beside other labels, without letting it override them."""

from __future__ import annotations

import numpy as np

from yolo_data.detect.evaluation.objects import Objects, corners_from, pair_keys
from yolo_data.detect.evaluation.touching import touching_pairs

# How far a converter's rounding moves a corner: COCO has two decimals, and fractions have five.
_SLACK_PIXELS, _SLACK_SHARE = 0.02, 2e-5


def where_they_agree(
    labelled: Objects, stated: Objects, image_wh: np.ndarray
) -> tuple[Objects, np.ndarray]:
    """Return the true objects, and the images in which the labels differ from the file.

    Those images keep their labels. The others take the file's crowds, areas and unrounded boxes,
    which labels in YOLO's format cannot hold. Outlines and keypoints are always the labels' own.
    """
    wh = image_wh[stated.images]
    ours, theirs = corners_from(labelled.xywh), corners_from(stated.xywh).clip(0, np.tile(wh, 2))
    slack = _SLACK_PIXELS + _SLACK_SHARE * wh.max(1)
    labels, rows = touching_pairs(
        ours,
        pair_keys(labelled.images, labelled.classes),
        theirs,
        pair_keys(stated.images, stated.classes),
    )
    is_same = np.abs(ours[labels] - theirs[rows]).max(1) <= slack[rows]
    is_same &= ~(labelled.is_crowd[labels] | stated.is_crowd[rows])
    label_of = _one_label_each(labels[is_same], rows[is_same], len(stated.images))
    is_unstated = ~np.isin(np.arange(len(ours)), label_of)
    is_unlabelled = (label_of < 0) & ~stated.is_crowd
    differing = np.union1d(labelled.images[is_unstated], stated.images[is_unlabelled])
    has_label = label_of >= 0
    shapes, is_difficult = stated.shapes.copy(), stated.is_difficult.copy()
    is_difficult[has_label] = labelled.is_difficult[label_of[has_label]]
    for row in np.flatnonzero(has_label).tolist():
        drawn = labelled.shapes[label_of[row]]
        lacks_area = bool(shapes[row] and shapes[row].get("lacks_area"))
        shapes[row] = drawn and {**drawn, "lacks_area": lacks_area}
    stated = stated._replace(shapes=shapes, is_difficult=is_difficult)
    kept = labelled.taken(np.isin(labelled.images, differing))
    return Objects.joined([stated.taken(~np.isin(stated.images, differing)), kept]), differing


def _one_label_each(labels: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return each row's label, or -1. Rows share one only if the file repeats an object."""
    label_of, used = np.full(row_count, -1), set()
    label_of[rows] = labels
    settled = set()
    for row, label in sorted(zip(rows.tolist(), labels.tolist())):
        if row not in settled and label not in used:
            label_of[row] = label
            settled.add(row)
            used.add(label)
    return label_of
