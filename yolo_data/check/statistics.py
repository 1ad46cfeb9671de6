"""Figures on a split's boxes, and on what a recipe does to them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from yolo_data.config.dataset_keys import SMALLEST_CROP
from yolo_data.index import Index
from yolo_data.layout.letterbox import fitted_wh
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


@dataclass(frozen=True, eq=False)
class BoxStatistics:
    class_counts: np.ndarray  # (classes,) boxes of each class
    boxes_per_image: np.ndarray  # (N,)
    box_sizes: np.ndarray  # (M,) the root of each box's area, in pixels at the recipe's size
    boxes_per_sample: np.ndarray  # (samples,) after mosaic and the filter, before any cut
    most_possible: int  # No sample can hold more boxes than this.
    too_small: np.ndarray  # Rows of boxes that the filter drops at every zoom.
    too_thin: np.ndarray  # Rows of other boxes that it drops unless an edge cuts them shorter.


def box_statistics(index: Index, recipe: Recipe) -> BoxStatistics:
    per_image = np.diff(index.box_offsets)
    fitted = np.repeat(fitted_wh(index.image_wh, recipe.size, recipe.fit), per_image, axis=0)
    sides = index.box_rows[:, 3:] * fitted
    too_small, too_thin = _always_filtered(sides, recipe)
    if index.tiling:  # A sliver at the edge of a tile is no fault of the dataset.
        is_whole = index.tiling.has_whole_boxes(slice(None))
        too_small, too_thin = too_small & is_whole, too_thin & is_whole
    ranked = np.sort(per_image)[::-1]
    if recipe.balance_classes or index.shares:  # Then one image may fill all cells of a sample.
        ranked = ranked[:1]
    busiest = np.resize(ranked, recipe.cell_count)  # A very small dataset repeats its images too.
    return BoxStatistics(
        class_counts=np.bincount(index.box_rows[:, 0].astype(int), minlength=len(index.names)),
        boxes_per_image=per_image,
        box_sizes=np.sqrt(sides.prod(axis=1)),
        boxes_per_sample=simulated_counts(index, recipe) if len(index) else per_image,
        most_possible=int(busiest.sum()),
        too_small=np.flatnonzero(too_small),
        too_thin=np.flatnonzero(too_thin & ~too_small),
    )


def _always_filtered(sides: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """Say which of (M, 2) sides in pixels stay too small, and too thin, under every warp."""
    limits, never = recipe.augmentation, np.zeros(len(sides), bool)
    if not limits or limits.perspective:  # Near the horizon, perspective enlarges anything.
        return never, never
    short, long = np.sort(sides, axis=1).T
    # A rotation or a shear widens the enclosing box by a share of its other side.
    lean = np.sin(np.radians(min(limits.degrees, 90))) + np.tan(np.radians(limits.shear))
    widest = short * (1 + lean) + long * lean
    is_reshaped = lean or (recipe.fit == "stretch" and (limits.iou_crop or limits.rot90))
    is_too_thin = never if is_reshaped else long >= limits.max_box_aspect * short
    largest_zoom = limits.zooms[1] / (SMALLEST_CROP if limits.iou_crop else 1)
    return widest * largest_zoom <= limits.min_box_side, is_too_thin


def spread_of(values: np.ndarray) -> dict[str, float]:
    """Return the figures that reports give for a distribution."""
    points = np.percentile(values if len(values) else [0], [0, 5, 50, 95, 100])
    return dict(zip(("min", "p5", "median", "p95", "max"), np.round(points, 1).tolist()))


def simulated_counts(index: Index, recipe: Recipe) -> np.ndarray:
    """Plan epochs as a loader would, and count each sample's boxes before `max_bbox` cuts any."""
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
    boxes = SourceBoxes(index.box_rows, index.box_offsets)
    first_recipe = replace(recipe.in_epoch(0), closing_epoch=None)
    parents = index.tiling.parents if index.tiling else None
    planner = Planner(index.image_wh, first_recipe, 0, weights, parents, boxes)
    plans = planner.batches(EpochShare(len(index), 1), epoch=0, step=0, at_a_time=chunk)
    plans = itertools.islice(plans, epochs * math.ceil(len(index) / chunk))
    return np.concatenate([_box_counts(plan.samples, index, recipe) for plan in plans])


def _box_counts(samples: Samples, index: Index, recipe: Recipe) -> np.ndarray:
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    return kept_objects(samples, index, recipe, stencils).kept.counts
