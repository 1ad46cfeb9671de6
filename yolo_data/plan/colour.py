"""The random changes of colour: HSV gains, SSD's photometric distortion, grey and swaps."""

from __future__ import annotations

import numpy as np

from yolo_data.layout.levels import LUMA
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe

# In the order in which they apply: factors for brightness, contrast and saturation, a shift of the
# hue in turns, and contrast again. At most one of the two contrasts is in use.
NO_DISTORTION = np.array([1.0, 1.0, 1.0, 0.0, 1.0])
_REACH = np.array([0.125, 0.5, 0.5, 0.05])  # Of the first four, either way.


def hsv_gains(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    strengths = recipe.augmentation
    if not (strengths and recipe.color):
        return np.ones((count, 3))
    reach = [strengths.hsv_h_gain, strengths.hsv_s_gain, strengths.hsv_v_gain]
    return 1 + draws.symmetric(Stream.COLOUR, count, 3) * reach


def distortions(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    if not recipe.photometric:
        return np.empty((count, 0))
    coins, amounts, is_late = np.hsplit(draws.uniform(Stream.PHOTOMETRIC, count, 9), [4, 8])
    changes = (coins < recipe.photometric) * (2 * amounts - 1) * _REACH
    late_contrast = changes[:, 1:2] * (is_late < 0.5)
    changes[:, 1:2] -= late_contrast
    return np.asarray(NO_DISTORTION + np.hstack([changes, late_contrast]))


def colour_maps(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    """Return the matrices that shuffle, swap or merge the channels. Each leaves grey as it is."""
    train = recipe.augmentation
    if not (train and recipe.maps_colours):
        return np.empty((count, 0, 3))
    coins, ranks = np.hsplit(draws.uniform(Stream.COLOUR_MAP, count, 6), 2)
    shuffles, swaps, greys = (coins < [recipe.photometric, train.bgr, train.gray]).T
    maps = np.eye(3)[np.where(shuffles[:, None], np.argsort(ranks), np.arange(3))]
    maps[swaps] = maps[swaps, ::-1]
    maps[greys] = LUMA
    return np.asarray(maps)
