"""Every random choice within a sample, once its images are known."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.config import TrainSettings
from yolo_data.layout.boxes import pixel_corners
from yolo_data.layout.letterbox import centred_xy, fitted_wh
from yolo_data.layout.levels import LUMA
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, NO_DISTORTION, NO_IMAGE, Samples

# Top left, top right, bottom left, bottom right: whether a cell lies before the centre, in x and y.
IS_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_CUTMIX_LAYER, _COPY_PASTE_LAYER = 2, 3  # They key the random numbers, whatever other layers exist.
_MIXUP_BETA = 32  # Both parameters of the shares' beta distribution: 0.5, give or take 0.06.
_WIDEST_ZOOM_OUT = 4
_LARGEST_DISTORTION = np.array([0.125, 0.5, 0.5, 0.05])  # Brightness, contrast, saturation, hue.
_QUARTER_COSINES = np.array([1, 0, -1, 0])
NUMBERS_PER_PATCH = 7
_DARKEST, _LIGHTEST = 64, 190  # The levels of Graphcore's cutout patches.


class SourceBoxes(NamedTuple):
    """The `box_rows` and `box_offsets` of an Index. Only the IoU crop looks at them."""

    rows: np.ndarray
    offsets: np.ndarray


NO_BOXES = SourceBoxes(np.empty((0, 5), np.float32), np.zeros(1, np.int64))


class _Layer(NamedTuple):
    """One layer's columns of the fields of Samples that have these names."""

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
    layers = []
    for number, layer_ids in enumerate(np.hsplit(image_ids[:, :first_paste], recipe.layer_count)):
        layers.append(_plan_layer(layer_ids, image_wh, boxes, recipe, streams.of_layer(number)))
    mix = _mixup_shares(count, recipe.mixup, streams)
    if recipe.mixup:
        layers[1].image_ids[mix == 0] = NO_IMAGE

    donor_layers = []  # The pastes that take another image: each one's layer and chance.
    if recipe.cutmix:
        donor_layers.append((_CUTMIX_LAYER, recipe.cutmix))
    if recipe.copy_paste and not recipe.mirror_count:
        donor_layers.append((_COPY_PASTE_LAYER, recipe.copy_paste))
    pastes = np.empty((count, recipe.paste_count, 5))
    for paste, (number, chance) in enumerate(donor_layers):
        layer_streams, donors = streams.of_layer(number), image_ids[:, [first_paste + paste]]
        uniform = layer_streams.uniform(Stream.PASTE, count, 5)
        layers.append(_plan_layer(donors, image_wh, boxes, recipe.closed, layer_streams))
        layers[-1].image_ids[uniform[:, 0] >= chance] = NO_IMAGE
        pastes[:, paste] = _paste_rows(uniform[:, 1:])
    if mirrors := recipe.mirror_count:
        layers += [_mirrored(layers[0], cell) for cell in range(mirrors)]
        uniform = streams.of_layer(_COPY_PASTE_LAYER).uniform(Stream.PASTE, count * mirrors, 4)
        pastes[:, -mirrors:] = _paste_rows(uniform).reshape(count, mirrors, 5)

    joined = _Layer(*(np.concatenate(columns, axis=1) for columns in zip(*layers)))
    seeds = np.empty((count, 0), np.int64)
    if recipe.has_hook:
        seeds = streams.seeds(Stream.HOOK, count)[:, None]
    return Samples(
        image_ids=joined.image_ids,
        placed=joined.placed,
        windows=joined.windows,
        output_from_canvas=joined.output_from_canvas,
        zoom=joined.zoom,
        mix=mix,
        gains=_hsv_gains(count, recipe, streams),
        patches=_patches(count, recipe, streams),
        pastes=pastes,
        crops=joined.crops if recipe.iou_crop else joined.crops[:, :0],
        distortions=_distortions(count, recipe, streams),
        colour_maps=_colour_maps(count, recipe, streams),
        seeds=seeds,
    )


def _plan_layer(
    image_ids: np.ndarray,
    image_wh: np.ndarray,
    boxes: SourceBoxes,
    recipe: Recipe,
    streams: RandomStreams,
) -> _Layer:
    """Lay (B, 1 or 4) images out on their canvases, and choose each canvas's warp."""
    count, train, source_wh = len(image_ids), recipe.augmentation, image_wh[image_ids]
    frames = None
    if recipe.zoom_out or recipe.iou_crop:
        frames = _random_frames(image_ids, image_wh, boxes, recipe, streams)
    frame_wh = source_wh if frames is None else frames[..., 2:]
    size = np.tile(recipe.size, (count, 1, 1))
    cell_wh = fitted_wh(frame_wh, recipe.size, recipe.fit)
    turns = _random_turns(count, train.rot90 if train else 0, streams)
    is_sideways = turns % 2 == 1
    if is_sideways.any():  # Such a layer is planned for an output whose sides are swapped.
        size[is_sideways] = size[is_sideways, :, ::-1]
        swapped_wh = (recipe.size.height, recipe.size.width)
        cell_wh[is_sideways] = fitted_wh(frame_wh[is_sideways], swapped_wh, recipe.fit)

    corners, canvas_wh = centred_xy(cell_wh, size).astype(np.float64), size[:, 0].copy()
    image_ids = image_ids.copy()
    if train and recipe.mosaic:
        is_mosaic = streams.uniform(Stream.MOSAIC, count) < recipe.mosaic
        jitter = streams.symmetric(Stream.MOSAIC_CENTRE, count, 1, 2) * train.mosaic_jitter
        corners[is_mosaic] = (np.round(size * (1 + jitter)) - cell_wh * IS_BEFORE_CENTRE)[is_mosaic]
        canvas_wh[is_mosaic] *= 2
        image_ids[~is_mosaic, 1:] = NO_IMAGE
    placed = np.concatenate([corners, corners + cell_wh], axis=-1)
    windows = placed.clip(0, np.tile(canvas_wh, 2)[:, None])
    crops = np.broadcast_to([0.0, 0.0, 1.0, 1.0], placed.shape)
    if frames is not None:  # So far, the frame has stood in for the image.
        frame_xy = frames[..., :2]
        crops = np.dstack([frame_xy / source_wh, (frame_xy + frame_wh) / source_wh])
        image_in_frame = np.dstack([-frame_xy, source_wh - frame_xy])
        placed = np.tile(corners, 2) + image_in_frame * np.tile(cell_wh, 2) / np.tile(frame_wh, 2)
        windows = placed.clip(np.tile(windows[..., :2], 2), np.tile(windows[..., 2:], 2))
    if train:
        warps, zoom = _random_warps(canvas_wh, size[:, 0], turns, train, streams)
    else:
        warps, zoom = np.tile(np.eye(3), (count, 1, 1)), np.ones(count)
    return _Layer(
        image_ids, placed, windows, warps[:, None], zoom[:, None], crops, canvas_wh[:, :1]
    )


def _random_frames(
    image_ids: np.ndarray,
    image_wh: np.ndarray,
    boxes: SourceBoxes,
    recipe: Recipe,
    streams: RandomStreams,
) -> np.ndarray:
    """Choose the rectangle that fills each cell: more than its image, or after a crop less.

    Return (B, T, 4) int64 left, top, width and height, in pixels of each of (B, T) images. The
    zoom-out and the crop are those of the paper on SSD, with the ranges that torchvision uses.
    """
    source_wh = image_wh[image_ids]
    coins, zooms, shifts = np.dsplit(streams.uniform(Stream.ZOOM_OUT, *image_ids.shape, 4), [1, 2])
    growth = np.where(coins < recipe.zoom_out, zooms * (_WIDEST_ZOOM_OUT - 1), 0)
    frame_wh = np.floor(source_wh * (1 + growth))
    frames = np.dstack([-np.floor((frame_wh - source_wh) * shifts), frame_wh]).astype(np.int64)
    if recipe.iou_crop:
        from yolo_data.plan.crop_kernel import crop_frames  # No other choice needs Numba.

        coins, uniform = streams.uniform(Stream.IOU_CROP, 2, image_ids.size)
        seeds = np.where(coins < recipe.iou_crop, uniform * 2**53, 0).astype(np.uint64)
        crop_frames(image_ids.ravel(), seeds, image_wh, *boxes, frames.reshape(-1, 4))
    return frames


def _mirrored(layer: _Layer, cell: int) -> _Layer:
    """Return one cell as a layer, on a canvas that is flipped before the same warp."""
    flips = np.tile(np.diag([-1.0, 1, 1]), (len(layer.zoom), 1, 1, 1))
    flips[..., 0, 2] = layer.canvas_widths
    column = slice(cell, cell + 1)
    return layer._replace(
        image_ids=layer.image_ids[:, column],
        placed=layer.placed[:, column],
        windows=layer.windows[:, column],
        crops=layer.crops[:, column],
        output_from_canvas=(layer.output_from_canvas[..., None] * flips[..., None, :, :]).sum(-2),
    )


def _paste_rows(uniform: np.ndarray) -> np.ndarray:
    """As in the paper on CutMix, the rectangle's centre and its share of the area are uniform."""
    centres, half = uniform[:, :2], np.sqrt(uniform[:, 2:3]) / 2
    return np.hstack([centres - half, centres + half, uniform[:, 3:] * 2**CHOICE_BITS])


def _mixup_shares(count: int, chance: float, streams: RandomStreams) -> np.ndarray:
    if not chance:
        return np.zeros(count)
    # The median of 2k - 1 uniform numbers is exactly Beta(k, k), and needs no sampler of numpy's.
    uniform = streams.uniform(Stream.MIXUP, count, 2 * _MIXUP_BETA)
    return np.where(uniform[:, 0] < chance, np.sort(uniform[:, 1:])[:, _MIXUP_BETA - 1], 0)


def _patches(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    train, scales = recipe.augmentation, recipe.patch_scales
    if not (train and scales):
        return np.zeros((count, 0, 7), np.int64)
    is_chosen = streams.uniform(Stream.CUTOUT, count, 1, 1) < train.cutout
    uniform = streams.uniform(Stream.PATCHES, count, len(scales), NUMBERS_PER_PATCH)
    return np.where(is_chosen, patches_from(uniform, scales, recipe.size), 0)


def _hsv_gains(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    train = recipe.augmentation
    if not (train and recipe.color):
        return np.ones((count, 3))
    largest = [train.hsv_h_gain, train.hsv_s_gain, train.hsv_v_gain]
    return 1 + streams.symmetric(Stream.COLOUR, count, 3) * largest


def _distortions(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    """Choose SSD's photometric distortions. Contrast comes first or last, with equal chances."""
    if not recipe.photometric:
        return np.empty((count, 0))
    coins, amounts, order = np.hsplit(streams.uniform(Stream.PHOTOMETRIC, count, 9), [4, 8])
    changes = np.where(coins < recipe.photometric, (2 * amounts - 1) * _LARGEST_DISTORTION, 0)
    late_contrast = np.where(order < 0.5, changes[:, 1:2], 0)
    changes[:, 1:2] -= late_contrast
    return np.asarray(NO_DISTORTION + np.hstack([changes, late_contrast]))


def _colour_maps(count: int, recipe: Recipe, streams: RandomStreams) -> np.ndarray:
    """Return the matrices that shuffle, swap or merge the channels. None changes a grey pixel."""
    train = recipe.augmentation
    if not (train and recipe.maps_colours):
        return np.empty((count, 0, 3))
    coins, ranks = np.hsplit(streams.uniform(Stream.COLOUR_MAP, count, 6), 2)
    is_shuffled, is_swapped, is_grey = (coins < [recipe.photometric, train.bgr, train.gray]).T
    maps = np.eye(3)[np.where(is_shuffled[:, None], np.argsort(ranks), np.arange(3))]
    maps[is_swapped] = maps[is_swapped, ::-1]
    maps[is_grey] = LUMA
    return np.asarray(maps)


def _random_turns(count: int, chance: float, streams: RandomStreams) -> np.ndarray:
    """Return a number of quarter turns, anticlockwise, for each of `count` layers."""
    if not chance:
        return np.zeros(count, np.int64)
    coins, amounts = streams.uniform(Stream.TURNS, count, 2).T
    return np.where(coins < chance, 1 + 3 * amounts, 0).astype(np.int64)


def _random_warps(
    canvas_wh: np.ndarray,
    output_wh: np.ndarray,
    turns: np.ndarray,
    train: TrainSettings,
    streams: RandomStreams,
) -> tuple[np.ndarray, np.ndarray]:
    """Return matrices that warp, flip and turn canvases of (n, 2) sizes, and each one's zoom.

    `output_wh` has the (n, 2) sizes of the outputs before they are turned.
    """
    count, (width, height) = len(canvas_wh), output_wh.T
    signed = streams.symmetric(Stream.WARP, count, 8)
    warps, zoom = warp_matrices(signed, canvas_wh, output_wh, train)
    chances = [train.fliplr, train.flipud]
    flip_x, flip_y = (streams.uniform(Stream.FLIPS, count, 2) < chances).T
    flips = [
        [np.where(flip_x, -1, 1), 0, np.where(flip_x, width, 0)],
        [0, np.where(flip_y, -1, 1), np.where(flip_y, height, 0)],
        [0, 0, 1],
    ]
    warps = _stacked(flips, count) @ warps
    if not turns.any():
        return warps, zoom
    cos, sin = _QUARTER_COSINES[turns], _QUARTER_COSINES[turns - 1]
    # A turn about the origin leaves the picture outside the output. These shifts bring it back.
    shift_x = np.choose(turns, [0, 0, width, height])
    shift_y = np.choose(turns, [0, width, height, 0])
    return _stacked([[cos, sin, shift_x], [-sin, cos, shift_y], [0, 0, 1]], count) @ warps, zoom


def warp_matrices(
    signed: np.ndarray,
    canvas_wh: np.ndarray | tuple[int, int],
    output_wh: np.ndarray | tuple[int, int],
    train: TrainSettings,
) -> tuple[np.ndarray, np.ndarray]:
    """Turn (n, 8) numbers in [-1, 1) into (n, 3, 3) matrices for column vectors, and (n,) zooms.

    In turn: centre the canvas on the origin, tilt, rotate and zoom, shear, translate.
    """
    scale, mean_zoom = train.scale, 1.0
    if train.zoom_range:
        low, high = train.zooms
        scale, mean_zoom = (high - low) / 2, (high + low) / 2
    half_x, half_y = np.divide(canvas_wh, 2).T
    tilt_x, tilt_y = (signed[:, 0:2] * train.perspective).T
    angle = np.radians(signed[:, 2] * train.degrees)
    zoom = mean_zoom + signed[:, 3] * scale
    shear_x, shear_y = np.tan(np.radians(signed[:, 4:6] * train.shear)).T
    shift_x, shift_y = ((0.5 + signed[:, 6:8] * train.translate) * output_wh).T
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)

    steps = (
        [[1, 0, -half_x], [0, 1, -half_y], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [tilt_x, tilt_y, 1]],
        [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]],
        [[1, shear_x, 0], [shear_y, 1, 0], [0, 0, 1]],
        [[1, 0, shift_x], [0, 1, shift_y], [0, 0, 1]],
    )
    matrices = (_stacked(step, len(signed)) for step in steps)
    return functools.reduce(lambda so_far, step: step @ so_far, matrices), zoom


def _stacked(rows: Sequence[Any], count: int) -> np.ndarray:
    """Turn a 3x3 table of numbers and (count,) arrays into (count, 3, 3) matrices."""
    matrices = np.empty((count, 3, 3))
    for y, row in enumerate(rows):
        for x, entry in enumerate(row):
            matrices[:, y, x] = entry
    return matrices


def patches_from(
    uniform: np.ndarray, scales: Sequence[float], image_wh: tuple[int, int]
) -> np.ndarray:
    """Turn (..., P, 7) numbers in [0, 1) into cutout's int64 x0, y0, x1, y1, red, green, blue.

    A side is from 1 up to, but not including, its patch's scale times the image's side. Where
    that leaves no choice the row is all zeros, which is a patch that covers nothing.
    """
    bounds = (np.reshape(scales, (-1, 1)) * image_wh).astype(np.int64)
    sides = 1 + (uniform[..., 0:2] * (bounds - 1)).astype(np.int64)
    centres = (uniform[..., 2:4] * image_wh).astype(np.int64)
    top_left = np.maximum(centres - sides // 2, 0)
    bottom_right = np.minimum(top_left + sides, image_wh)
    colours = _DARKEST + (uniform[..., 4:7] * (_LIGHTEST + 1 - _DARKEST)).astype(np.int64)
    has_size = (bounds > 1).all(axis=1, keepdims=True)
    return np.where(has_size, np.concatenate([top_left, bottom_right, colours], axis=-1), 0)


def is_hidden(
    boxes: np.ndarray, patches: np.ndarray, image_wh: tuple[int, int], obscured_share: float
) -> np.ndarray:
    """Say which (n, 4) boxes have `obscured_share` under one of (n, P, 7) or (P, 7) patches."""
    corners = pixel_corners(boxes, image_wh)[:, None]
    top_left = np.maximum(corners[..., :2], patches[..., :2])
    bottom_right = np.minimum(corners[..., 2:], patches[..., 2:4])
    areas = (corners[..., 2:] - corners[..., :2]).prod(axis=-1).clip(min=np.finfo(np.float32).tiny)
    is_obscured = (bottom_right - top_left).clip(min=0).prod(axis=-1) / areas >= obscured_share
    is_real = patches[..., 2] > 0
    return np.asarray((is_obscured & is_real).any(axis=1))
