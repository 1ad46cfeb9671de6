"""Every random choice within a sample, once its images are known."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.layout.letterbox import centred_xy, fitted_wh
from yolo_data.plan import colour
from yolo_data.plan.cropping import SourceBoxes, random_frames
from yolo_data.plan.cutout import DRAWS_PER_PATCH, patches_from
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, NO_IMAGE, Placement, Samples
from yolo_data.plan.warp import random_turns, random_warps

# Top left, top right, bottom left, bottom right: whether a tile lies before the centre, in x and y.
IS_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_CUTMIX_LAYER, _COPY_PASTE_LAYER = 2, 3  # For their draws, which no other layer may change.
_MIXUP_BETA = 32  # Both parameters of the shares' beta distribution: 0.5, give or take 0.06.
_BY_TILE = ("image_ids", "placed", "windows", "crops")


class _Layer(NamedTuple):
    """Its part of the fields of Samples that have these names."""

    image_ids: np.ndarray
    placed: np.ndarray
    windows: np.ndarray
    output_from_canvas: np.ndarray
    zoom: np.ndarray
    crops: np.ndarray
    canvas_widths: np.ndarray  # (B, 1). Samples has no such field.


def plan_samples(
    image_ids: np.ndarray, image_wh: np.ndarray, boxes: SourceBoxes, recipe: Recipe, draws: Draws
) -> Samples:
    """Plan one sample for each row of (B, T) `image_ids`, given all images' (N, 2) sizes."""
    count, first_paste = len(image_ids), recipe.tile_count - recipe.paste_count
    layers = [
        _layer(own_ids, image_wh, boxes, recipe, draws.of_layer(number))
        for number, own_ids in enumerate(np.hsplit(image_ids[:, :first_paste], recipe.layer_count))
    ]
    mix = _mix(count, recipe.mixup, draws)
    for layer in layers[1:]:
        layer.image_ids[mix == 0] = NO_IMAGE
    pastes = np.empty((count, recipe.paste_count, 5))
    chances = {_CUTMIX_LAYER: recipe.cutmix, _COPY_PASTE_LAYER: recipe.copy_paste}
    chances[_COPY_PASTE_LAYER] *= not recipe.mirror_count
    for paste, number in enumerate(filter(chances.get, chances)):
        own_draws, donors = draws.of_layer(number), image_ids[:, [first_paste + paste]]
        uniform = own_draws.uniform(Stream.PASTE, count, 5)
        layers.append(_layer(donors, image_wh, boxes, recipe.closed, own_draws))
        layers[-1].image_ids[uniform[:, 0] >= chances[number]] = NO_IMAGE
        pastes[:, paste] = _paste(uniform[:, 1:])
    if mirrors := recipe.mirror_count:
        layers += [_mirrored(layers[0], tile) for tile in range(mirrors)]
        uniform = draws.of_layer(_COPY_PASTE_LAYER).uniform(Stream.PASTE, count * mirrors, 4)
        pastes[:, -mirrors:] = _paste(uniform).reshape(count, mirrors, 5)
    *placement, crops, _ = (np.concatenate(parts, axis=1) for parts in zip(*layers))
    seeds = draws.seeds(Stream.HOOK, count) if recipe.has_hook else np.empty(0, np.int64)
    return Samples(
        **Placement(*placement)._asdict(),
        mix=mix,
        gains=colour.hsv_gains(count, recipe, draws),
        patches=_patches(count, recipe, draws),
        pastes=pastes,
        crops=crops if recipe.iou_crop else crops[:, :0],
        distortions=colour.distortions(count, recipe, draws),
        colour_maps=colour.colour_maps(count, recipe, draws),
        seeds=seeds.reshape(count, int(recipe.has_hook)),
    )


def _paste(uniform: np.ndarray) -> np.ndarray:
    """As in the paper on CutMix, the rectangle's centre and its share of the area are uniform."""
    centres, half = uniform[:, :2], np.sqrt(uniform[:, 2:3]) / 2
    return np.hstack([centres - half, centres + half, uniform[:, 3:] * 2**CHOICE_BITS])


def _layer(
    image_ids: np.ndarray, image_wh: np.ndarray, boxes: SourceBoxes, recipe: Recipe, draws: Draws
) -> _Layer:
    count, strengths, own_wh = len(image_ids), recipe.augmentation, image_wh[image_ids]
    frames = None
    if recipe.zoom_out or recipe.iou_crop:
        frames = random_frames(image_ids, image_wh, boxes, recipe, draws)
    frame_wh = own_wh if frames is None else frames[..., 2:]
    size, tile_wh = (
        np.tile(recipe.size, (count, 1, 1)),
        fitted_wh(frame_wh, recipe.size, recipe.fit),
    )
    turns = random_turns(count, strengths.rot90 if strengths else 0, draws)
    if (lies := turns % 2 == 1).any():  # Such a layer is planned for the output on its side.
        size[lies] = size[lies, :, ::-1]
        tile_wh[lies] = fitted_wh(frame_wh[lies], (recipe.size[1], recipe.size[0]), recipe.fit)

    corners, canvas_wh = centred_xy(tile_wh, size).astype(np.float64), size[:, 0].copy()
    image_ids = image_ids.copy()
    if strengths and recipe.mosaic:
        is_mosaic = draws.uniform(Stream.MOSAIC, count) < recipe.mosaic
        jitter = draws.symmetric(Stream.MOSAIC_CENTRE, count, 1, 2) * strengths.mosaic_jitter
        corners[is_mosaic] = (np.round(size * (1 + jitter)) - tile_wh * IS_BEFORE_CENTRE)[is_mosaic]
        canvas_wh[is_mosaic] *= 2
        image_ids[~is_mosaic, 1:] = NO_IMAGE
    placed = np.concatenate([corners, corners + tile_wh], axis=-1)
    windows = placed.clip(0, np.tile(canvas_wh, 2)[:, None])
    crops = np.broadcast_to([0.0, 0.0, 1.0, 1.0], placed.shape)
    if frames is not None:  # So far, the frame has stood in for the image.
        near, far = frames[..., :2], frames[..., :2] + frame_wh
        crops = np.dstack([near / own_wh, far / own_wh])
        edges = np.dstack([-near, own_wh - near]) * np.tile(tile_wh, 2) / np.tile(frame_wh, 2)
        placed = np.tile(corners, 2) + edges
        windows = placed.clip(np.tile(windows[..., :2], 2), np.tile(windows[..., 2:], 2))
    if strengths:
        matrices, zoom = random_warps(canvas_wh, size[:, 0], turns, strengths, draws)
    else:
        matrices, zoom = np.tile(np.eye(3), (count, 1, 1)), np.ones(count)
    warps = matrices[:, None], zoom[:, None]
    return _Layer(image_ids, placed, windows, *warps, crops, canvas_wh[:, :1])


def _mirrored(layer: _Layer, tile: int) -> _Layer:
    """Return one tile as a layer, on a canvas that is flipped before the same warp."""
    flips, own = np.tile(np.diag([-1.0, 1, 1]), (len(layer.zoom), 1, 1, 1)), slice(tile, tile + 1)
    flips[..., 0, 2] = layer.canvas_widths
    tiles = {name: getattr(layer, name)[:, own] for name in _BY_TILE}
    warps = (layer.output_from_canvas[..., None] * flips[..., None, :, :]).sum(axis=-2)
    return layer._replace(**tiles, output_from_canvas=warps)


def _mix(count: int, chance: float, draws: Draws) -> np.ndarray:
    if not chance:
        return np.zeros(count)
    # The median of 2k - 1 uniform draws is exactly Beta(k, k), and needs no sampler of numpy's.
    uniform = draws.uniform(Stream.MIXUP, count, 2 * _MIXUP_BETA)
    return np.sort(uniform[:, 1:])[:, _MIXUP_BETA - 1] * (uniform[:, 0] < chance)


def _patches(count: int, recipe: Recipe, draws: Draws) -> np.ndarray:
    strengths, scales = recipe.augmentation, recipe.patch_scales
    if not (strengths and scales):
        return np.zeros((count, 0, 7), np.int64)
    is_chosen = draws.uniform(Stream.CUTOUT, count, 1, 1) < strengths.cutout
    uniform = draws.uniform(Stream.PATCHES, count, len(scales), DRAWS_PER_PATCH)
    return patches_from(uniform, scales, recipe.size) * is_chosen
