"""Letting the dataset decide the settings that the user has left open."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter

import numpy as np

from yolo_data.config import KEYS, Settings
from yolo_data.errors import DataError
from yolo_data.index import Index, mirrored_pairs
from yolo_data.plan.image_order import sampling_weights
from yolo_data.plan.lost_objects import refuse_lost_classes
from yolo_data.plan.recipe import Recipe
from yolo_data.reading import Data
from yolo_data.reading.bands import with_channels
from yolo_data.reading.missing_shapes import refuse_missing_outlines
from yolo_data.reading.value_range import with_value_range
from yolo_data.support.log import inform
from yolo_data.support.wording import quoted

_FLIP_KEY = "dataset.train.fliplr"
_LIMIT_KEY = "dataset.max_bbox_per_scale"
_LIMIT_STEP = 100  # A raised limit on boxes is a multiple of this.
_MOST_GROWTH = 2  # A raised limit may multiply a batch's bytes by at most this.
# The share of samples whose images may hold more boxes than the limit. Even such a sample
# seldom shows them all. Saved states depend on the result, so no release may change these two.
_NEGLIGIBLE = 1e-9
_BINS = 256  # For the number of boxes in an image.


def settled(
    settings: Settings, index: Index, data: Data, is_training: bool, image_weights: object = None
) -> Settings:
    """Return the settings with which `index`, a split of `data`, is loaded.

    Every interface calls this before it builds anything. A rule depends only on the dataset and
    the config, so all ranks and every resumed run come to the same values.
    """
    result = with_channels(settings, index)
    result = with_value_range(result, index, data, is_training)
    refuse_missing_outlines(index, result.dataset)
    refuse_lost_classes(result, index, is_training)
    result = _without_misleading_flip(result, index, is_training)
    result = _with_box_limit(result, index, is_training, image_weights)
    found = {name for name in KEYS if attrgetter(name)(result) != attrgetter(name)(settings)}
    return replace(result, found=settings.found | found)


def _without_misleading_flip(settings: Settings, index: Index, is_training: bool) -> Settings:
    """Leave out the default flip where it would turn one class into another."""
    if _FLIP_KEY not in settings.automatic or not settings.dataset.split(is_training).data_aug:
        return settings
    pair = _sided_pair(index)
    if not pair:
        return settings
    inform(
        f"No sample is flipped from left to right, since {quoted(pair[0])} would then look like "
        f"{quoted(pair[1])}. To flip all the same, set {_FLIP_KEY}."
    )
    return settings.changed({_FLIP_KEY: 0.0})


def _sided_pair(index: Index) -> tuple[str, str] | None:
    """Find two classes that are mirror images, such as "left hand" and "right hand".

    The dataset's original names count too, unless both were left out or merged into one.
    """
    if pairs := mirrored_pairs(index.names):
        return index.names[pairs[0][0]], index.names[pairs[0][1]]
    for part in index.parts:
        if part.has_classes_of(index.names):
            continue
        for first, second in mirrored_pairs(part.names):
            if part.class_of[first] != part.class_of[second]:
                return part.names[first], part.names[second]
    return None


def _with_box_limit(
    settings: Settings, index: Index, is_training: bool, image_weights: object = None
) -> Settings:
    """Raise the limit on a sample's boxes to what the index needs, unless the user has set it."""
    if _LIMIT_KEY not in settings.automatic:
        return settings
    recipe = Recipe.from_settings(settings, is_training)
    needed = boxes_needed(index, recipe, image_weights)
    if needed <= recipe.max_bbox:
        return settings
    limit = -(-needed // _LIMIT_STEP) * _LIMIT_STEP
    before, after = (_sample_bytes(settings, index, rows) for rows in (recipe.max_bbox, limit))
    if after > _MOST_GROWTH * before:
        raise DataError(
            f"The busiest samples of {index.origin} can have {needed} boxes. Room for them would "
            f"make each batch {after / before:.1f} times as large, at {after / 1e6:.3g} MB per "
            f"sample. Set {_LIMIT_KEY} to {limit} to accept that, or to a lower number to let "
            f"such samples lose their smallest boxes.{_mask_layout_hint(settings)}"
        )
    inform(
        f"{_LIMIT_KEY} is raised from {recipe.max_bbox} to {limit}, since the busiest samples can "
        f"have {needed} boxes."
    )
    return settings.changed({_LIMIT_KEY: limit})


def boxes_needed(index: Index, recipe: Recipe, image_weights: object = None) -> int:
    """Count the boxes in the images of the busiest samples, whatever the seed and the epoch.

    The count is exact or too high. It may be any number that fits, if `recipe.max_bbox` is enough.
    """
    counts, uses = np.diff(index.box_offsets), _uses_of_images(recipe)
    most = int(counts.max(initial=0) * uses.sum())
    if most <= recipe.max_bbox:
        return most
    weights = sampling_weights(index, recipe, image_weights)
    if weights is None:
        most = int(_largest_box_counts(counts, recipe) @ uses)
    else:  # An image that an epoch takes several times can be in one sample twice.
        counts, weights = counts[weights > 0], weights[weights > 0]
        most = int(counts.max() * uses.sum())
    # Where partners are not random, several crowded images may well come together.
    meets_neighbours = index.tiling or recipe.shuffles_shards or not recipe.is_training
    if meets_neighbours or len(uses) == 1:
        return most
    fullest_alone = int(counts.max() * uses.max())
    return min(most, max(_rarely_exceeded(counts, weights, uses), fullest_alone))


def _uses_of_images(recipe: Recipe) -> np.ndarray:
    """Say for each image of a sample how often its boxes can appear, in descending order."""
    uses = np.ones(recipe.images_per_sample, np.int64)
    uses[: recipe.mirror_count] = 2
    return uses


def _largest_box_counts(counts: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Return the most boxes that a sample's images can have. Only a tiny block repeats one."""
    block_count = -(-len(counts) // recipe.block_size)
    distinct = min(len(counts) // block_count, recipe.images_per_sample)
    fullest = np.sort(np.partition(counts, -distinct)[-distinct:])[::-1]
    repeats = -(-recipe.images_per_sample // distinct)
    return fullest.repeat(repeats)[: recipe.images_per_sample]


def _rarely_exceeded(counts: np.ndarray, weights: np.ndarray | None, uses: np.ndarray) -> int:
    """Return the number of boxes that only a negligible share of random samples exceed."""
    bin_width = -(-int(counts.max()) // _BINS) or 1
    image_chances = np.bincount(-(-counts // bin_width), weights).astype(np.float64)
    image_chances /= image_chances.sum()
    sample_chances = np.ones(1)
    for use in uses.tolist():
        use_chances = np.zeros((len(image_chances) - 1) * use + 1)
        use_chances[::use] = image_chances
        sample_chances = np.convolve(sample_chances, use_chances)
    at_least = np.cumsum(sample_chances[::-1])[::-1]
    return int(np.flatnonzero(at_least > _NEGLIGIBLE)[-1]) * bin_width


def _sample_bytes(settings: Settings, index: Index, max_bbox: int) -> int:
    """Count a sample's bytes. Floats count as float32, so that every device agrees."""
    model, dataset = settings.model, settings.dataset
    pixels = model.size.width * model.size.height
    fixed_bytes = pixels * model.input_channels * (1 if model.uint_io else 4)
    row_bytes = 5 * 4
    if dataset.task == "segment" and dataset.mask_layout == "planes":
        row_bytes += pixels // dataset.mask_ratio**2
    elif dataset.task == "segment":
        fixed_bytes += 2 * pixels // dataset.mask_ratio**2
    elif dataset.task == "obb":
        row_bytes += 5 * 4
    elif dataset.task == "pose" and index.geometry:
        row_bytes += len(index.geometry.skeleton.names) * 3 * 4
    return fixed_bytes + max_bbox * row_bytes


def _mask_layout_hint(settings: Settings) -> str:
    if settings.dataset.task == "segment" and settings.dataset.mask_layout == "planes":
        return " With dataset.mask_layout 'overlap', more boxes take hardly any more room."
    return ""
