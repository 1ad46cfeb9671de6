"""The padded labels of planned samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index import Index
from yolo_data.layout.padding import pad_boxes
from yolo_data.plan.box_kernel import KeptBoxes
from yolo_data.plan.cutout import is_hidden
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples
from yolo_data.plan.shapes.objects import Objects, visible_objects
from yolo_data.plan.shapes.outlines import Outlines
from yolo_data.plan.shapes.stencils import blank_stencils


class Labels(NamedTuple):
    rows: np.ndarray  # (B, max_bbox, 5) float32: class, cx, cy, w, h, as fractions of the output
    kept: KeptBoxes  # The real ones among those rows, in their order, with their rows of the Index
    outlines: Outlines | None  # Of the same, where the task or a paste needed them.
    cut: np.ndarray  # (B,) int64, the boxes that did not fit
    stencils: np.ndarray  # (B, K, H, pitch) uint8, a bit for each pixel in which a paste shows


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Labels:
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    objects = kept_objects(samples, index, recipe, stencils)
    visible = objects.kept
    classes = index.box_rows[visible.source_rows, :1] + recipe.first_class
    rows = np.concatenate([classes, visible.boxes], axis=1)
    padded = pad_boxes(rows, visible.counts, recipe.max_bbox)
    kept, outlines = objects if padded.kept is None else objects.only(padded.kept)
    return Labels(padded.rows, kept, outlines, padded.cut, stencils)


def kept_objects(samples: Samples, index: Index, recipe: Recipe, stencils: np.ndarray) -> Objects:
    """Return all that would have a label, were there no limit to their number."""
    objects = visible_objects(samples, index, recipe, stencils)
    objects = _not_hidden(objects, samples, recipe)
    if recipe.iou_crop and samples.crops.size:
        objects = _centred_in_crops(objects, samples, index)
    return objects


def _not_hidden(objects: Objects, samples: Samples, recipe: Recipe) -> Objects:
    train, kept = recipe.augmentation, objects.kept
    if not (train and train.cutout):
        return objects
    large = samples.patches[:, np.greater(train.cutout_scales, train.cutout_scaled_treshold)]
    hidden = is_hidden(kept.boxes, large[kept.owners], recipe.size, train.cutout_obscured_pct)
    return objects.only(~hidden)


def _centred_in_crops(objects: Objects, samples: Samples, index: Index) -> Objects:
    kept = objects.kept
    centres, crops = index.box_rows[kept.source_rows, 1:3], samples.crops[kept.owners, kept.tiles]
    return objects.only(((crops[:, :2] < centres) & (centres < crops[:, 2:])).all(axis=1))
