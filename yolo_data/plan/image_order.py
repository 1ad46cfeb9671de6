"""Which images an epoch takes and in what order, where a plain shuffle will not do.

With weights, an epoch takes some images several times and others not at all.

A shuffle group is the tiles of one image or, with `dataset.train.shuffle: shards`, images that lie
together in one container. An epoch shuffles the groups, and then the images within each block. So
a block needs only a few large decodes or reads.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from yolo_data.errors import DataError, warn
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.storage.containers import ByteRanges, RowGroup
from yolo_data.support.imports import is_tensor

_IMAGES_PER_GROUP = 64  # Of a shard. Saved states depend on it, so no release may change it.
_TOLERATED_REREADS = 4


def sampling_weights(index: Index, recipe: Recipe, image_weights: Any) -> np.ndarray | None:
    """Return (N,) float64 weights of at most 1, or None to take each image once."""
    if image_weights is not None and not recipe.is_training:
        raise DataError("image_weights is for train mode. Test mode sees each image once.")
    factors = [] if image_weights is None else [_checked_weights(image_weights, index)]
    if index.shares and recipe.is_training:
        factors.append(_mix_weights(index))
    if recipe.balance_classes:
        factors.append(_balancing_weights(index))
    if not factors:
        return None
    weights = reduce(np.multiply, factors)
    if not weights.any():
        raise DataError("The weights of the mix and image_weights leave no image to draw.")
    return weights


def weighted_images(weights: np.ndarray, streams: RandomStreams) -> np.ndarray:
    """Pick N image ids in proportion to their weights, and return them sorted.

    The picks are evenly spaced from one random start. So an image appears its expected number of
    times, rounded up or down, where independent picks would miss a third of a dataset by chance.
    """
    ends = np.cumsum(weights)
    start = streams.uniform(Stream.WEIGHTS, 1)
    picks = (start + np.arange(len(weights))) * (ends[-1] / len(weights))
    return np.searchsorted(ends, np.minimum(picks, np.nextafter(ends[-1], 0)), side="right")


def _checked_weights(image_weights: Any, index: Index) -> np.ndarray:
    if is_tensor(image_weights):
        image_weights = image_weights.detach().cpu().double()
    try:
        weights = np.asarray(image_weights, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"image_weights must be a sequence of numbers: {error}.") from None
    if weights.shape != (len(index),):
        raise DataError(
            f"image_weights has shape {weights.shape}, but there are {len(index)} images. Give one "
            "number for each image of the index, in its order."
        )
    is_invalid = ~np.isfinite(weights) | (weights < 0)
    if is_invalid.any():
        image_id = int(is_invalid.argmax())
        raise DataError(
            f"image_weights[{image_id}], for {index.path(image_id)}, is {weights[image_id]}. "
            "A weight must be finite and at least 0."
        )
    if not weights.any():
        raise DataError("image_weights are all 0, so there is no image to draw.")
    return weights / weights.max()


def _mix_weights(index: Index) -> np.ndarray:
    """Divide each dataset's share of an epoch among its images."""
    datasets = index.share_ids()
    weights = np.array(index.shares)[datasets] / np.bincount(datasets)[datasets]
    return weights / (weights.max() or 1)


def _balancing_weights(index: Index) -> np.ndarray:
    """Weigh images as if a class were picked first, and then one of the images that show it.

    Images without boxes keep the share of an epoch that they have in the dataset.
    """
    if not len(index.box_rows):
        return np.ones(len(index))
    box_classes = index.box_rows[:, 0].astype(np.int64)
    class_count = int(box_classes.max()) + 1
    pairs = np.sort(index.box_images() * class_count + box_classes)  # np.unique is far slower.
    images, classes = np.divmod(pairs[np.append(True, np.diff(pairs) > 0)], class_count)
    images_per_class = np.bincount(classes)
    weights = np.bincount(images, 1 / images_per_class[classes], len(index))
    weights[weights == 0] = np.count_nonzero(images_per_class) / np.count_nonzero(weights)
    return weights / weights.max()


def shuffle_groups(index: Index, recipe: Recipe) -> np.ndarray | None:
    """Return each image's shuffle group, or None for a plain shuffle."""
    if not recipe.is_training:
        return None
    if index.tiling:
        if recipe.shuffles_shards:
            warn("With tiles, there is no effect from dataset.train.shuffle.")
        return index.tiling.parents
    images = ImageBytes(index)
    if not recipe.shuffles_shards:
        _warn_of_rereading(images, len(index), recipe)
        return None
    lengths = {ByteRanges: _IMAGES_PER_GROUP, RowGroup: len(index)}  # Other images are read alone.
    group_lengths = np.array([*(lengths.get(type(each), 1) for each in images.containers), 1])
    containers = images.container_ids(slice(None))
    order = np.lexsort((index.spans[:, 1], containers))
    containers = containers[order]
    in_container = np.arange(len(index)) - np.searchsorted(containers, containers)
    groups = np.empty(len(index), np.int64)
    groups[order] = np.cumsum(in_container % group_lengths[containers] == 0) - 1
    return groups


def grouped_order(
    image_ids: np.ndarray, groups: np.ndarray, block_edges: np.ndarray, streams: RandomStreams
) -> np.ndarray:
    """Bring each group's shuffled ids together, and then shuffle the ids within each block."""
    group_positions = streams.permutation(Stream.GROUPS, int(groups.max()) + 1)
    by_group = np.argsort(group_positions[groups[image_ids]], kind="stable")
    blocks = np.repeat(np.arange(len(block_edges) - 1), np.diff(block_edges))
    in_blocks = np.argsort(blocks + streams.uniform(Stream.IN_BLOCK, len(blocks)), kind="stable")
    return np.asarray(image_ids[by_group[in_blocks]])


def _warn_of_rereading(images: ImageBytes, image_count: int, recipe: Recipe) -> None:
    row_groups = [each for each in images.containers if isinstance(each, RowGroup)]
    if not row_groups:
        return
    is_group = np.array([*(isinstance(each, RowGroup) for each in images.containers), False])
    counts = np.bincount(images.container_ids(slice(None)) % len(is_group), minlength=len(is_group))
    counts = counts[is_group & (counts > 0)]
    rereads = min(counts.sum() / max(len(counts), 1), image_count / recipe.block_size)
    if rereads > _TOLERATED_REREADS:
        warn(
            f"{row_groups[0].path} is compressed in groups of rows, so shuffling single images "
            f"reads each group about {rereads:.0f} times in an epoch. Set dataset.train.shuffle "
            "to 'shards', or pack the dataset with: yolo-data export --format shards"
        )
