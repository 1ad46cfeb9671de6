"""Judging how many objects shrinking and the box filter remove, in all and of each class."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.config import Settings, TrainSettings
from yolo_data.config.dataset_keys import SMALLEST_CROP
from yolo_data.errors import LostObjectsError, warn
from yolo_data.index import Index
from yolo_data.layout.letterbox import fitted_wh
from yolo_data.plan.recipe import Recipe
from yolo_data.support.limits import SMALLEST_TILE
from yolo_data.support.wording import quoted

_LARGE_SHARE = 0.2  # Losing this share of all objects gives a warning.
_MOST_OF_A_CLASS = 0.5  # Losing this share of a common class gives a warning.
_NEARLY_ALL = 0.9  # Filtering out this share of a common class is an error.
# A common class has at least this share of the objects, and this many.
_COMMON_SHARE, _COMMON_COUNT = 0.05, 3
_SIGNIFICANT_COUNT = 10  # With fewer objects, a loss may be mere chance.
_PROBED_BOXES = 20_000
_GOLDEN_STEP = (5**0.5 - 1) / 2  # Its multiples spread evenly, and never fall into a pattern.
_ZOOM_COUNT = 9


class _Losses(NamedTuple):
    """For each of n probed boxes, the share of the zooms at which each cause applies."""

    classes: np.ndarray  # (n,) int64
    causes: dict[str, np.ndarray]  # (n,) float64, by the message for the cause and its remedy
    lost: np.ndarray  # (n,) float64, for any cause
    dropped: np.ndarray  # (n,) float64, for the causes that lie in the box filter

    def main_cause(self, is_chosen: np.ndarray | slice) -> str:
        return max(self.causes, key=lambda cause: self.causes[cause][is_chosen].sum())

    @property
    def common_count(self) -> float:
        return max(_COMMON_SHARE * len(self.classes), _COMMON_COUNT)

    def worst_class(self, shares: np.ndarray, min_boxes: float) -> tuple[int, float]:
        """Of the classes with at least `min_boxes`, return that with the highest mean share."""
        counts = np.bincount(self.classes)
        means = np.bincount(self.classes, shares) / counts.clip(min=1)
        means[counts < min_boxes] = 0
        return int(means.argmax()), float(means.max())

    def describe_class(self, class_id: int, share: float, index: Index) -> str:
        is_chosen = self.classes == class_id
        return (
            f"About {share:.0%} of the objects of the class {quoted(index.names[class_id])} "
            f"{self.main_cause(is_chosen)}."
        )


def refuse_lost_classes(settings: Settings, index: Index, is_training: bool) -> None:
    """Refuse to train with a box filter that would remove a common class."""
    recipe = Recipe.from_settings(settings, is_training)
    if not (is_training and recipe.augmentation) or settings.dataset.allow_lost_classes:
        return
    if not (losses := _losses(index, recipe)):
        return
    class_id, share = losses.worst_class(losses.dropped, losses.common_count)
    if share >= _NEARLY_ALL:
        raise LostObjectsError(
            f"{losses.describe_class(class_id, share, index)} The class has "
            f"{(losses.classes == class_id).mean():.0%} of the objects in {index.origin}. To train "
            "without them all the same, set dataset.allow_lost_classes to true."
        )


def warn_of_lost_objects(index: Index, recipe: Recipe) -> None:
    for message in lost_objects(index, recipe):
        warn(message)


def lost_objects(index: Index, recipe: Recipe) -> list[str]:
    """Return a warning if many objects are lost, in all or of one class."""
    if not (losses := _losses(index, recipe)):
        return []
    if (share := losses.lost.mean()) >= _LARGE_SHARE:
        return [f"About {share:.0%} of the objects {losses.main_cause(slice(None))}."]
    for shares, min_boxes, min_share in (
        (losses.lost, losses.common_count, _NEARLY_ALL),
        (losses.lost, max(losses.common_count, _SIGNIFICANT_COUNT), _MOST_OF_A_CLASS),
        (losses.dropped, _SIGNIFICANT_COUNT, _NEARLY_ALL),
    ):
        class_id, share = losses.worst_class(shares, min_boxes)
        if share >= min_share:
            return [losses.describe_class(class_id, share, index)]
    return []


def _losses(index: Index, recipe: Recipe) -> _Losses | None:
    """Judge each box by its size once its image is fitted and zoomed. Clipping is ignored."""
    rows = _probed_rows(index)
    if not len(rows):
        return None
    train, image_wh = recipe.augmentation, index.image_wh[index.images_of(rows)]
    original_short = (index.box_rows[rows, 3:] * image_wh).min(axis=1)
    sides = index.box_rows[rows, 3:] * fitted_wh(image_wh, recipe.size, recipe.fit)
    short, long = np.sort(sides, axis=1).T
    zooms = _typical_zooms(train)[:, None]
    if train:  # A turn or a shear widens a box by `lean` times its length, unless it is outlined.
        lean = np.sin(np.radians(min(train.degrees / 2, 45))) + np.tan(np.radians(train.shear / 2))
        widened = np.minimum(short + long * lean, long)
        if lean and recipe.tight_boxes:
            widened = np.where(index.follows_outline[rows], short, widened)
        short = widened
        # An outline is thin only while it lies along an axis.
        is_thin = (long >= train.max_box_aspect * short) & (train.max_box_aspect * lean < 1)
        is_dropped = (short * zooms <= train.min_box_side) | is_thin
    else:
        is_thin = is_dropped = np.zeros((1, len(rows)), bool)

    min_side = train.min_box_side if train else TrainSettings.min_box_side
    # A laxer filter keeps smaller boxes, but their objects are no easier to see.
    visible = max(min_side, TrainSettings.min_box_side)
    is_shrunk = (short * zooms <= visible) & (original_short * zooms > visible)
    is_shrunk &= original_short > TrainSettings.min_box_side
    is_small = is_dropped & (short * zooms <= min_side) & ~is_shrunk
    dropped = "are dropped by the box filter, mostly because"
    shrunk = dropped if train and min_side == visible else "can hardly be seen, mostly because"
    tile_size = max(min(recipe.size), SMALLEST_TILE)
    causes = {
        f"{shrunk} the images are shrunk until they are {visible:g} px or less across. To keep "
        f"them, set dataset.tile_size to {tile_size}, or raise model.image_size": is_shrunk,
        f"{dropped} they are {min_side:g} px or less across. Lower dataset.train.min_box_side, "
        "or raise model.image_size": is_small,
        f"{dropped} they are long and thin. Raise dataset.train.max_box_aspect": is_thin,
    }
    return _Losses(
        index.box_rows[rows, 0].astype(np.int64),
        {cause: np.atleast_2d(applies).mean(axis=0) for cause, applies in causes.items()},
        (is_shrunk | is_dropped).mean(axis=0),
        is_dropped.mean(axis=0),
    )


def _probed_rows(index: Index) -> np.ndarray:
    count = len(index.box_rows)
    if count <= _PROBED_BOXES:
        rows = np.arange(count)
    else:
        rows = np.sort(np.arange(_PROBED_BOXES) * _GOLDEN_STEP % 1 * count).astype(np.int64)
    if index.tiling:  # A sliver at a tile's edge is no fault of the recipe.
        rows = rows[index.tiling.has_whole_boxes(rows)]
    return rows


def _typical_zooms(train: TrainSettings | None) -> np.ndarray:
    """Return equally likely factors, from the warp and from any crop."""
    if not train:
        return np.ones(1)
    quantiles = (np.arange(_ZOOM_COUNT) + 0.5) / _ZOOM_COUNT
    low, high = train.zooms
    zooms = low + (high - low) * quantiles
    if not train.iou_crop:
        return zooms
    kept_sides = SMALLEST_CROP + (1 - SMALLEST_CROP) * (quantiles / train.iou_crop).clip(max=1)
    return np.outer(zooms, 1 / kept_sides).ravel()
