"""Counting the boxes of samples, in epochs that are planned as the loader would plan them."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from yolo_data.index import Index
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner, Recipe, Samples
from yolo_data.plan.augment import SourceBoxes
from yolo_data.plan.image_order import sampling_weights
from yolo_data.plan.labels import kept_objects
from yolo_data.plan.labels.pasting import blank_stencils

# Whole epochs are planned until one of these three is reached.
_ENOUGH_EPOCHS, _ENOUGH_SAMPLES, _ENOUGH_BOXES = 300, 20_000, 3_000_000
_BOXES_AT_A_TIME = 16_000  # Their arrays fit the processor's cache.
_MOST_SAMPLES_AT_A_TIME, _MOST_STENCIL_BYTES = 256, 2**27


def simulated_counts(index: Index, recipe: Recipe) -> np.ndarray:
    """Return the number of boxes in each sample, after the filter and before any cut."""
    if not recipe.augmentation:
        return np.diff(index.box_offsets)
    boxes_per_epoch = max(len(index.box_rows) * recipe.cell_count, 1)
    epochs = math.ceil(
        min(_ENOUGH_EPOCHS, _ENOUGH_SAMPLES / len(index), _ENOUGH_BOXES / boxes_per_epoch)
    )
    chunk = min(math.ceil(_BOXES_AT_A_TIME * len(index) / boxes_per_epoch), _MOST_SAMPLES_AT_A_TIME)
    stencil_bytes = recipe.paste_count * recipe.size.width * recipe.size.height // 8
    chunk = min(chunk, max(_MOST_STENCIL_BYTES // max(stencil_bytes, 1), 1))
    weights = sampling_weights(index, recipe, None)
    boxes, first = SourceBoxes(index.box_rows, index.box_offsets), recipe.in_epoch(0)
    parents = index.tiling.parents if index.tiling else None
    planner = Planner(
        index.image_wh, replace(first, closing_epoch=None), 0, weights, parents, boxes
    )
    plans = planner.batches(EpochShare(len(index), 1), epoch=0, step=0, at_a_time=chunk)
    plans = itertools.islice(plans, epochs * math.ceil(len(index) / chunk))
    return np.concatenate([_counts(plan.samples, index, recipe) for plan in plans])


def _counts(samples: Samples, index: Index, recipe: Recipe) -> np.ndarray:
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    return kept_objects(samples, index, recipe, stencils).kept.counts
