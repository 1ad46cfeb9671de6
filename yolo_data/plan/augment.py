"""Every random choice within a sample, once its images are known."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from yolo_data.batching.letterbox import centred_xy, fitted_wh
from yolo_data.plan.cutout import DRAWS_PER_PATCH, patches_from
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, NO_IMAGE, Placement, Samples
from yolo_data.plan.warp import random_warps

# Top left, top right, bottom left, bottom right: whether a tile lies before the centre, in x and y.
IS_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_CUTMIX_LAYER, _COPY_PASTE_LAYER = 2, 3  # For their draws, which no other layer may change.
_MIXUP_BETA = 32  # Both parameters of the shares' beta distribution: 0.5, give or take 0.06.


def plan_samples(
    image_ids: np.ndarray, image_wh: np.ndarray, recipe: Recipe, draws: Draws
) -> Samples:
    """Plan one sample for each row of (B, T) `image_ids`, given all images' (N, 2) sizes."""
    count, first_paste = len(image_ids), recipe.tile_count - recipe.paste_count
    layers = [
        _layer(own_ids, image_wh, recipe, draws.of_layer(number))
        for number, own_ids in enumerate(np.hsplit(image_ids[:, :first_paste], recipe.layer_count))
    ]
    mix = _mix(count, recipe.mixup, draws)
    for layer in layers[1:]:
        layer.image_ids[mix == 0] = NO_IMAGE
    pastes = np.empty((count, recipe.paste_count, 5))
    chances = {_CUTMIX_LAYER: recipe.cutmix, _COPY_PASTE_LAYER: recipe.copy_paste}
    for paste, number in enumerate(filter(chances.get, chances)):
        own_draws, donors = draws.of_layer(number), image_ids[:, [first_paste + paste]]
        uniform = own_draws.uniform(Stream.PASTE, count, 5)
        layers.append(_layer(donors, image_wh, replace(recipe, mosaic=0), own_draws))
        layers[-1].image_ids[uniform[:, 0] >= chances[number]] = NO_IMAGE
        pastes[:, paste] = _paste(uniform[:, 1:])
    whole = Placement(*(np.concatenate(parts, axis=1) for parts in zip(*layers)))
    gains, patches = _gains(count, recipe, draws), _patches(count, recipe, draws)
    return Samples(*whole, mix, gains, patches, pastes)


def _paste(uniform: np.ndarray) -> np.ndarray:
    """As in the paper on CutMix, the rectangle's centre and its share of the area are uniform."""
    centres, half = uniform[:, :2], np.sqrt(uniform[:, 2:3]) / 2
    return np.hstack([centres - half, centres + half, uniform[:, 3:] * 2**CHOICE_BITS])


def _layer(image_ids: np.ndarray, image_wh: np.ndarray, recipe: Recipe, draws: Draws) -> Placement:
    count, size, strengths = len(image_ids), np.array(recipe.size), recipe.augmentation
    tile_wh = fitted_wh(image_wh[image_ids], recipe.size).astype(np.float64)
    corners, canvas_wh = centred_xy(tile_wh, size), np.tile(size, (count, 1))
    image_ids = image_ids.copy()
    if strengths and recipe.mosaic:
        is_mosaic = draws.uniform(Stream.MOSAIC, count) < recipe.mosaic
        jitter = draws.symmetric(Stream.MOSAIC_CENTRE, count, 1, 2) * strengths.mosaic_jitter
        corners[is_mosaic] = (np.round(size * (1 + jitter)) - tile_wh * IS_BEFORE_CENTRE)[is_mosaic]
        canvas_wh[is_mosaic] *= 2
        image_ids[~is_mosaic, 1:] = NO_IMAGE
    placed = np.concatenate([corners, corners + tile_wh], axis=-1)
    windows = placed.clip(0, np.tile(canvas_wh, 2)[:, None])
    if strengths:
        matrices, zoom = random_warps(canvas_wh, recipe.size, strengths, draws)
    else:
        matrices, zoom = np.tile(np.eye(3), (count, 1, 1)), np.ones(count)
    return Placement(image_ids, placed, windows, matrices[:, None], zoom[:, None])


def _mix(count: int, chance: float, draws: Draws) -> np.ndarray:
    if not chance:
        return np.zeros(count)
    # The median of 2k - 1 uniform draws is exactly Beta(k, k), and needs no sampler of numpy's.
    uniform = draws.uniform(Stream.MIXUP, count, 2 * _MIXUP_BETA)
    return np.sort(uniform[:, 1:])[:, _MIXUP_BETA - 1] * (uniform[:, 0] < chance)


def _gains(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    strengths = recipe.augmentation
    if not (strengths and recipe.color):
        return np.ones((count, 3))
    reach = [strengths.hsv_h_gain, strengths.hsv_s_gain, strengths.hsv_v_gain]
    return 1 + draws.symmetric(Stream.COLOUR, count, 3) * reach


def _patches(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    strengths, scales = recipe.augmentation, recipe.patch_scales
    if not (strengths and scales):
        return np.zeros((count, 0, 7), np.int64)
    is_chosen = draws.uniform(Stream.CUTOUT, count, 1, 1) < strengths.cutout
    uniform = draws.uniform(Stream.PATCHES, count, len(scales), DRAWS_PER_PATCH)
    return patches_from(uniform, scales, recipe.size) * is_chosen
