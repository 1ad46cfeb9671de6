"""The padded labels of planned samples."""

from __future__ import annotations

import numpy as np

from yolo_data.batching.letterbox import OutputSize
from yolo_data.batching.padding import Padded, pad_rows
from yolo_data.config import (
    TrainSettings,
)
from yolo_data.index import Index
from yolo_data.plan.box_kernel import carry_boxes
from yolo_data.plan.cutout import is_hidden
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import NO_IMAGE, Samples

_NO_FILTER = (0.0, np.inf, 0.0)


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Padded:
    """Return (B, max_bbox, 5) float32 rows of class, cx, cy, w, h, as fractions of the output."""
    images = samples.image_ids[samples.image_ids != NO_IMAGE]
    room = (index.box_offsets[images + 1] - index.box_offsets[images]).sum()
    rows, counts = np.empty((room, 5), np.float32), np.empty(len(samples), np.int64)
    chosen = recipe.augmentation
    carry_boxes(
        samples.image_ids,
        samples.placed,
        samples.windows,
        samples.output_from_canvas,
        samples.zoom,
        index.box_rows,
        index.box_offsets,
        (recipe.size.width, recipe.size.height),
        (chosen.min_box_side, chosen.max_box_aspect, chosen.min_box_visible)
        if chosen
        else _NO_FILTER,
        rows,
        counts,
    )
    rows = rows[: counts.sum()]
    if chosen and chosen.cutout:
        rows, counts = _not_hidden(rows, counts, samples.patches, chosen, recipe.size)
    rows[:, 0] += recipe.first_class
    return pad_rows(rows, counts, recipe.max_bbox, priority=rows[:, 3] * rows[:, 4])


def _not_hidden(
    rows: np.ndarray,
    counts: np.ndarray,
    patches: np.ndarray,
    train: TrainSettings,
    size: OutputSize,
) -> tuple[np.ndarray, np.ndarray]:
    owners = np.repeat(np.arange(len(counts)), counts)
    large = patches[:, np.greater(train.cutout_scales, train.cutout_scaled_treshold)]
    stays = ~is_hidden(rows, large[owners], size, train.cutout_obscured_pct)
    return rows[stays], np.bincount(owners[stays], minlength=len(counts))
