"""The padded labels of planned samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.batching.padding import pad_rows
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
    visible = _visible_boxes(samples, index, recipe)
    classes = index.box_rows[visible.source_rows, :1] + recipe.first_class
    rows = np.concatenate([classes, visible.boxes], axis=1)
    padded = pad_rows(rows, visible.counts, recipe.max_bbox, priority=rows[:, 3] * rows[:, 4])
    kept = visible if padded.kept is None else visible.only(padded.kept)
    return Labels(padded.rows, kept, padded.cut)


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
