"""The padded labels of planned samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.batching.padding import pad_rows, rows_that_fit
from yolo_data.index import Index
from yolo_data.plan.box_kernel import KeptBoxes, carry_boxes
from yolo_data.plan.cutout import is_hidden
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples


class Labels(NamedTuple):
    rows: np.ndarray  # (B, max_bbox, 5) float32: class, cx, cy, w, h, as fractions of the output
    kept: KeptBoxes  # The real ones among those rows, in their order, with their rows of the Index
    cut: np.ndarray  # (B,) int64, the boxes that did not fit


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Labels:
    kept = _visible_boxes(samples, index, recipe)
    cut = np.maximum(kept.counts - recipe.max_bbox, 0)
    if cut.any():
        areas = kept.boxes[:, 2] * kept.boxes[:, 3]
        kept = kept.only(rows_that_fit(kept.counts, recipe.max_bbox, priority=areas))
    classes = index.box_rows[kept.source_rows, :1] + recipe.first_class
    padded = pad_rows(np.concatenate([classes, kept.boxes], axis=1), kept.counts, recipe.max_bbox)
    return Labels(padded.rows, kept, cut)


def _visible_boxes(samples: Samples, index: Index, recipe: Recipe) -> KeptBoxes:
    train = recipe.augmentation
    arguments = (samples.placement, index.box_rows, index.box_offsets, recipe.size)
    if not train:
        return carry_boxes(*arguments)
    kept = carry_boxes(
        *arguments, (train.min_box_side, train.max_box_aspect, train.min_box_visible)
    )
    if not train.cutout:
        return kept
    large = samples.patches[:, np.greater(train.cutout_scales, train.cutout_scaled_treshold)]
    hidden = is_hidden(kept.boxes, large[kept.owners], recipe.size, train.cutout_obscured_pct)
    return kept.only(~hidden)
