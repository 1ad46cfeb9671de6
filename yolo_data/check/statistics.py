"""What a check reports of one split: figures on its boxes, and what a recipe does to them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.config.dataset_keys import SMALLEST_CROP
from yolo_data.config.settings import unfrozen
from yolo_data.index import Index, describe_contents
from yolo_data.index.notes import Kind, Note
from yolo_data.layout.letterbox import fitted_wh
from yolo_data.layout.levels import ValueRange
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner, Recipe, Samples
from yolo_data.plan.augment import SourceBoxes
from yolo_data.plan.image_order import sampling_weights
from yolo_data.plan.labels import kept_objects
from yolo_data.plan.labels.pasting import blank_stencils
from yolo_data.support.wording import counted

# Whole epochs are planned until one of these three is reached.
_ENOUGH_EPOCHS, _ENOUGH_SAMPLES, _ENOUGH_BOXES = 300, 20_000, 3_000_000
_BOXES_AT_A_TIME = 16_000  # Their arrays fit the processor's cache.
_MOST_SAMPLES_AT_A_TIME, _MOST_STENCIL_BYTES = 256, 2**27


@dataclass(frozen=True, eq=False)
class SplitReport:
    name: str
    index: Index
    recipe: Recipe
    statistics: BoxStatistics
    notes: dict[Kind, list[Note]]  # The kinds that lose data come first.
    value_range: ValueRange  # The range that a loader would use.
    suggested_range: tuple[float, float] | None  # Holds the values of images of over 8 bits.

    @cached_property
    def image_ids(self) -> dict[str, int]:
        """The position of each whole image in the index, by its path."""
        return {path: image_id for image_id, path in enumerate(self.index.whole.paths())}

    @property
    def max_bbox_needed(self) -> int:
        return int(self.statistics.boxes_per_sample.max(initial=0))

    def filtered_boxes(self) -> list[FilteredBox]:
        groups = {"too small": self.statistics.too_small, "too thin": self.statistics.too_thin}
        index, boxes = self.index, []
        for reason, rows in groups.items():
            for (class_id, *box), tile in zip(index.box_rows[rows].tolist(), index.images_of(rows)):
                name, in_image = index.names[int(class_id)], _box_in_whole_image(box, index, tile)
                boxes.append(FilteredBox(index.path(tile), name, reason, in_image))
        return boxes

    def figures(self) -> dict[str, str]:
        """Return the lines that sum up the split, in the terminal and on the page, by title."""
        index, statistics = self.index, self.statistics
        unit = "tile" if index.tiling else "image"
        sizes = _spread_text(statistics.box_sizes, " (the square root of the area)")
        figures = {
            "Source": index.origin,
            "Contents": describe_contents(index),
            f"Boxes per {unit}": _spread_text(statistics.boxes_per_image),
            f"Box size at {self.recipe.size.label} px": sizes,
            "Boxes per sample": self._max_bbox_text(),
        }
        if self.suggested_range:
            low, high = self.suggested_range
            figures["Values"] = f"Nearly all lie in [{low:.10g}, {high:.10g}]."
            if self.value_range:
                figures["Values"] += f" dataset.value_range is {unfrozen(self.value_range)}."
        return figures

    def _max_bbox_text(self) -> str:
        needed, limit = self.max_bbox_needed, self.recipe.max_bbox
        count = len(self.statistics.boxes_per_sample)
        kind = "simulated sample" if self.recipe.augmentation else "sample"
        return (
            f"The busiest of {counted(count, kind)} had {counted(needed, 'box')}, so the limit of "
            f"{limit} is {'enough' if needed <= limit else 'too low'}. In the worst case, a sample "
            f"could have {self.statistics.most_possible}."
        )


class FilteredBox(NamedTuple):
    """A box that training would drop from every sample, since it is too small or too thin."""

    image: str
    class_name: str
    reason: str
    box: Sequence[float]  # cx, cy, w, h, as fractions of the whole image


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


def _box_in_whole_image(box: Sequence[float], index: Index, tile: int) -> list[float]:
    """Turn cx, cy, w, h from fractions of a tile into fractions of the tile's image."""
    parent, (x0, y0, x1, y1) = index.window(tile)
    pixels = np.multiply(box, [x1 - x0, y1 - y0] * 2) + np.array([x0, y0, 0, 0])
    return (pixels / np.tile(index.whole.image_wh[parent], 2)).tolist()


def _spread_text(values: np.ndarray, remark: str = "") -> str:
    if not len(values):
        return "none"
    low, p5, median, p95, high = (f"{value:.0f}" for value in spread_of(values).values())
    return f"median {median}, range {low} to {high}, and 90% from {p5} to {p95}{remark}"
