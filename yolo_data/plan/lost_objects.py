"""Saying when shrinking or the box filter removes a large share of a dataset's objects."""

from __future__ import annotations

import numpy as np

from yolo_data.batching.letterbox import fitted_wh
from yolo_data.config import TrainSettings
from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.plan.recipe import Recipe
from yolo_data.support.limits import SMALLEST_TILE

_LARGE_SHARE = 0.2
_PROBED_BOXES = 20_000
_ZOOMS = 9


def warn_of_lost_objects(index: Index, recipe: Recipe) -> None:
    for message in lost_objects(index, recipe):
        warn(message)


def lost_objects(index: Index, recipe: Recipe) -> list[str]:
    """Judge each box by its size once its image is fitted and zoomed. Edges cost further ones."""
    rows = np.arange(0, len(index.box_rows), len(index.box_rows) // _PROBED_BOXES + 1)
    if index.tiling:  # What a tile's edge leaves of an object is no object.
        rows = rows[index.tiling.has_whole_boxes(rows)]
    if not len(rows):
        return []
    train, image_wh = recipe.augmentation, index.image_wh[index.images_of(rows)]
    own = (index.box_rows[rows, 3:] * image_wh).min(axis=1)
    sides = index.box_rows[rows, 3:] * fitted_wh(image_wh, recipe.size, recipe.fit)
    short, long = np.sort(sides, axis=1).T
    low, high = train.zooms if train else (1, 1)
    zooms = np.linspace(low, high, 2 * _ZOOMS + 1)[1::2, None]
    least = (train or TrainSettings).min_box_side
    visible = max(least, TrainSettings.min_box_side)  # A laxer filter shows no more of them.
    is_shrunk = (short * zooms <= visible) & (own * zooms > visible)
    is_shrunk &= own > TrainSettings.min_box_side
    is_small = (short * zooms <= least) & ~is_shrunk & bool(train)
    is_thin = (long >= recipe.box_limits[1] * short) & bool(train)
    share = (is_shrunk | is_small | is_thin).mean()
    if share < _LARGE_SHARE:
        return []
    dropped = "are dropped by the box filter, mostly because"
    shrunk = dropped if train and least == visible else "can hardly be seen, mostly because"
    tile_size = max(min(recipe.size), SMALLEST_TILE)
    causes = {
        f"{shrunk} the images are shrunk until they are {visible:g} px or less across. To keep "
        f"them, set dataset.tile_size to {tile_size}, or raise model.image_size": is_shrunk.mean(),
        f"{dropped} they are {least:g} px or less across. Lower dataset.train.min_box_side, or "
        "raise model.image_size": is_small.mean(),
        f"{dropped} they are long and thin. Raise dataset.train.max_box_aspect": is_thin.mean(),
    }
    return [f"About {share:.0%} of the objects {max(causes, key=causes.__getitem__)}."]
