"""Every random choice within a sample, once its images are known."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.layout.letterbox import centred_xy, fitted_wh
from yolo_data.layout.levels import LUMA
from yolo_data.plan.cutout import DRAWS_PER_PATCH, patches_from
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, NO_DISTORTION, NO_IMAGE, Placement, Samples
from yolo_data.plan.warp import random_turns, random_warps

# Top left, top right, bottom left, bottom right: whether a cell lies before the centre, in x and y.
IS_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_CUTMIX_LAYER, _COPY_PASTE_LAYER = 2, 3  # For their draws, which no other layer may change.
_MIXUP_BETA = 32  # Both parameters of the shares' beta distribution: 0.5, give or take 0.06.
_BY_CELL = ("image_ids", "placed", "windows", "crops")
_WIDEST_ZOOM_OUT = 4
_REACH = np.array([0.125, 0.5, 0.5, 0.05])  # Of the first four, either way.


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
    image_ids: np.ndarray,
    image_wh: np.ndarray,
    boxes: SourceBoxes,
    recipe: Recipe,
    streams: RandomStreams,
) -> Samples:
    """Plan one sample for each row of (B, T) `image_ids`, given all images' (N, 2) sizes."""
    count, first_paste = len(image_ids), recipe.cell_count - recipe.paste_count
    layers = [
        _layer(own_ids, image_wh, boxes, recipe, streams.of_layer(number))
        for number, own_ids in enumerate(np.hsplit(image_ids[:, :first_paste], recipe.layer_count))
    ]
    mix = _mix(count, recipe.mixup, streams)
    for layer in layers[1:]:
        layer.image_ids[mix == 0] = NO_IMAGE
    pastes = np.empty((count, recipe.paste_count, 5))
    chances = {_CUTMIX_LAYER: recipe.cutmix, _COPY_PASTE_LAYER: recipe.copy_paste}
    chances[_COPY_PASTE_LAYER] *= not recipe.mirror_count
    for paste, number in enumerate(filter(chances.get, chances)):
        own_draws, donors = streams.of_layer(number), image_ids[:, [first_paste + paste]]
        uniform = own_draws.uniform(Stream.PASTE, count, 5)
        layers.append(_layer(donors, image_wh, boxes, recipe.closed, own_draws))
        layers[-1].image_ids[uniform[:, 0] >= chances[number]] = NO_IMAGE
        pastes[:, paste] = _paste(uniform[:, 1:])
    if mirrors := recipe.mirror_count:
        layers += [_mirrored(layers[0], cell) for cell in range(mirrors)]
        uniform = streams.of_layer(_COPY_PASTE_LAYER).uniform(Stream.PASTE, count * mirrors, 4)
        pastes[:, -mirrors:] = _paste(uniform).reshape(count, mirrors, 5)
    *placement, crops, _ = (np.concatenate(parts, axis=1) for parts in zip(*layers))
    seeds = streams.seeds(Stream.HOOK, count) if recipe.has_hook else np.empty(0, np.int64)
    return Samples(
        **Placement(*placement)._asdict(),
        mix=mix,
        gains=hsv_gains(count, recipe, streams),
        patches=_patches(count, recipe, streams),
        pastes=pastes,
        crops=crops if recipe.iou_crop else crops[:, :0],
        distortions=distortions(count, recipe, streams),
        colour_maps=colour_maps(count, recipe, streams),
        seeds=seeds.reshape(count, int(recipe.has_hook)),
    )


def _paste(uniform: np.ndarray) -> np.ndarray:
    """As in the paper on CutMix, the rectangle's centre and its share of the area are uniform."""
    centres, half = uniform[:, :2], np.sqrt(uniform[:, 2:3]) / 2
    return np.hstack([centres - half, centres + half, uniform[:, 3:] * 2**CHOICE_BITS])


def _layer(
    image_ids: np.ndarray,
    image_wh: np.ndarray,
    boxes: SourceBoxes,
    recipe: Recipe,
    streams: RandomStreams,
) -> _Layer:
    count, strengths, own_wh = len(image_ids), recipe.augmentation, image_wh[image_ids]
    frames = None
    if recipe.zoom_out or recipe.iou_crop:
        frames = random_frames(image_ids, image_wh, boxes, recipe, streams)
    frame_wh = own_wh if frames is None else frames[..., 2:]
    size, cell_wh = (
        np.tile(recipe.size, (count, 1, 1)),
        fitted_wh(frame_wh, recipe.size, recipe.fit),
    )
    turns = random_turns(count, strengths.rot90 if strengths else 0, streams)
    if (lies := turns % 2 == 1).any():  # Such a layer is planned for the output on its side.
        size[lies] = size[lies, :, ::-1]
        cell_wh[lies] = fitted_wh(frame_wh[lies], (recipe.size[1], recipe.size[0]), recipe.fit)

    corners, canvas_wh = centred_xy(cell_wh, size).astype(np.float64), size[:, 0].copy()
    image_ids = image_ids.copy()
    if strengths and recipe.mosaic:
        is_mosaic = streams.uniform(Stream.MOSAIC, count) < recipe.mosaic
        jitter = streams.symmetric(Stream.MOSAIC_CENTRE, count, 1, 2) * strengths.mosaic_jitter
        corners[is_mosaic] = (np.round(size * (1 + jitter)) - cell_wh * IS_BEFORE_CENTRE)[is_mosaic]
        canvas_wh[is_mosaic] *= 2
        image_ids[~is_mosaic, 1:] = NO_IMAGE
    placed = np.concatenate([corners, corners + cell_wh], axis=-1)
    windows = placed.clip(0, np.tile(canvas_wh, 2)[:, None])
    crops = np.broadcast_to([0.0, 0.0, 1.0, 1.0], placed.shape)
    if frames is not None:  # So far, the frame has stood in for the image.
        near, far = frames[..., :2], frames[..., :2] + frame_wh
        crops = np.dstack([near / own_wh, far / own_wh])
        edges = np.dstack([-near, own_wh - near]) * np.tile(cell_wh, 2) / np.tile(frame_wh, 2)
        placed = np.tile(corners, 2) + edges
        windows = placed.clip(np.tile(windows[..., :2], 2), np.tile(windows[..., 2:], 2))
    if strengths:
        matrices, zoom = random_warps(canvas_wh, size[:, 0], turns, strengths, streams)
    else:
        matrices, zoom = np.tile(np.eye(3), (count, 1, 1)), np.ones(count)
    warps = matrices[:, None], zoom[:, None]
    return _Layer(image_ids, placed, windows, *warps, crops, canvas_wh[:, :1])


def _mirrored(layer: _Layer, cell: int) -> _Layer:
    """Return one cell as a layer, on a canvas that is flipped before the same warp."""
    flips, own = np.tile(np.diag([-1.0, 1, 1]), (len(layer.zoom), 1, 1, 1)), slice(cell, cell + 1)
    flips[..., 0, 2] = layer.canvas_widths
    cells = {name: getattr(layer, name)[:, own] for name in _BY_CELL}
    warps = (layer.output_from_canvas[..., None] * flips[..., None, :, :]).sum(axis=-2)
    return layer._replace(**cells, output_from_canvas=warps)


def _mix(count: int, chance: float, streams: RandomStreams) -> np.ndarray:
    if not chance:
        return np.zeros(count)
    # The median of 2k - 1 uniform draws is exactly Beta(k, k), and needs no sampler of numpy's.
    uniform = streams.uniform(Stream.MIXUP, count, 2 * _MIXUP_BETA)
    return np.sort(uniform[:, 1:])[:, _MIXUP_BETA - 1] * (uniform[:, 0] < chance)


def _patches(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    strengths, scales = recipe.augmentation, recipe.patch_scales
    if not (strengths and scales):
        return np.zeros((count, 0, 7), np.int64)
    is_chosen = streams.uniform(Stream.CUTOUT, count, 1, 1) < strengths.cutout
    uniform = streams.uniform(Stream.PATCHES, count, len(scales), DRAWS_PER_PATCH)
    return patches_from(uniform, scales, recipe.size) * is_chosen


class SourceBoxes(NamedTuple):
    """As in an Index."""

    rows: np.ndarray
    offsets: np.ndarray


NO_BOXES = SourceBoxes(np.empty((0, 5), np.float32), np.zeros(1, np.int64))


def random_frames(
    image_ids: np.ndarray,
    image_wh: np.ndarray,
    boxes: SourceBoxes,
    recipe: Recipe,
    streams: RandomStreams,
) -> np.ndarray:
    """Return (B, T, 4) int64 left, top, width and height, in pixels of each of (B, T) images."""
    own_wh = image_wh[image_ids]
    coins, zooms, places = np.dsplit(streams.uniform(Stream.ZOOM_OUT, *image_ids.shape, 4), [1, 2])
    frame_wh = (own_wh * (1 + (coins < recipe.zoom_out) * zooms * (_WIDEST_ZOOM_OUT - 1))) // 1
    frames = np.dstack([-((frame_wh - own_wh) * places // 1), frame_wh]).astype(np.int64)
    if recipe.iou_crop:
        from yolo_data.plan.crop_kernel import crop_frames  # No other choice needs Numba.

        coins, seeds = streams.uniform(Stream.IOU_CROP, 2, image_ids.size)
        seeds = ((coins < recipe.iou_crop) * seeds * 2**53).astype(np.uint64)
        crop_frames(image_ids.ravel(), seeds, image_wh, *boxes, frames.reshape(-1, 4))
    return frames


def hsv_gains(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    strengths = recipe.augmentation
    if not (strengths and recipe.color):
        return np.ones((count, 3))
    reach = [strengths.hsv_h_gain, strengths.hsv_s_gain, strengths.hsv_v_gain]
    return 1 + streams.symmetric(Stream.COLOUR, count, 3) * reach


def distortions(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    if not recipe.photometric:
        return np.empty((count, 0))
    coins, amounts, is_late = np.hsplit(streams.uniform(Stream.PHOTOMETRIC, count, 9), [4, 8])
    changes = (coins < recipe.photometric) * (2 * amounts - 1) * _REACH
    late_contrast = changes[:, 1:2] * (is_late < 0.5)
    changes[:, 1:2] -= late_contrast
    return np.asarray(NO_DISTORTION + np.hstack([changes, late_contrast]))


def colour_maps(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    """Return the matrices that shuffle, swap or merge the channels. Each leaves grey as it is."""
    train = recipe.augmentation
    if not (train and recipe.maps_colours):
        return np.empty((count, 0, 3))
    coins, ranks = np.hsplit(streams.uniform(Stream.COLOUR_MAP, count, 6), 2)
    shuffles, swaps, greys = (coins < [recipe.photometric, train.bgr, train.gray]).T
    maps = np.eye(3)[np.where(shuffles[:, None], np.argsort(ranks), np.arange(3))]
    maps[swaps] = maps[swaps, ::-1]
    maps[greys] = LUMA
    return np.asarray(maps)
