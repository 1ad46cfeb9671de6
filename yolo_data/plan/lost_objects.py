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
        rows = rows[index.tiling.box_shares[rows] > 0.99]
    if not len(rows):
        return []
    train, image_wh = recipe.augmentation, index.image_wh[index.images_of(rows)]
    own = (index.box_rows[rows, 3:] * image_wh).min(axis=1)
    sides = index.box_rows[rows, 3:] * fitted_wh(image_wh, recipe.size, recipe.fit)
    short, long = np.sort(sides, axis=1).T
    low, high = train.zooms if train else (1, 1)
    zooms = np.linspace(low, high, 2 * _ZOOMS + 1)[1::2, None]
    least = (train or TrainSettings).min_box_side
    is_small = short * zooms <= least
    is_shrunk = is_small & (own * zooms > least) & (own > TrainSettings.min_box_side)
    is_small &= ~is_shrunk
    is_thin = long >= recipe.box_limits[1] * short
    is_lost = is_shrunk | (bool(train) & (is_small | is_thin))
    if is_lost.mean() < _LARGE_SHARE:
        return []
    fate = "are dropped by the box filter" if train else "can hardly be seen"
    tile_size = max(min(recipe.size), SMALLEST_TILE)
    causes = {
        f"the images are shrunk until they are {least:g} px or less across. To keep them, set "
        f"dataset.tile_size to {tile_size}, or raise model.image_size": is_shrunk.mean(),
        f"they are {least:g} px or less across. Lower dataset.train.min_box_side, or raise "
        "model.image_size": is_small.mean() * bool(train),
        "they are long and thin. Raise dataset.train.max_box_aspect": is_thin.mean(),
    }
    cause = max(causes, key=causes.__getitem__)
    return [f"About {is_lost.mean():.0%} of the objects {fate}, mostly because {cause}."]
