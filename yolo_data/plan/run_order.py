"""The order for tiles, and the one that `dataset.train.shuffle: shards` asks for.

A run is the tiles of one image, or images that lie together in one container. An epoch shuffles the
runs, and then the images within each block. So a block needs only a few large decodes or reads.
"""

from __future__ import annotations

import numpy as np

from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.storage.containers import ByteRanges, RowGroup

_RUN_LENGTH = 64  # Users' runs rest on it, so no release may change it.
_TOLERATED_REREADS = 4


def runs_of(index: Index, recipe: Recipe) -> np.ndarray | None:
    """Number each image's run, or return None for the usual order."""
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
    lengths = {ByteRanges: _RUN_LENGTH, RowGroup: len(index)}  # Any other image is read alone.
    run_lengths = np.array([*(lengths.get(type(each), 1) for each in images.containers), 1])
    containers = images.container_ids(slice(None))
    order = np.lexsort((index.spans[:, 1], containers))
    containers = containers[order]
    places = np.arange(len(index)) - np.searchsorted(containers, containers)
    runs = np.empty(len(index), np.int64)
    runs[order] = np.cumsum(places % run_lengths[containers] == 0) - 1
    return runs


def in_runs(image_ids: np.ndarray, runs: np.ndarray, edges: np.ndarray, draws: Draws) -> np.ndarray:
    """Regroup ids that are in a random order. `edges` are those of the blocks."""
    run_places = draws.permutation(Stream.RUNS, int(runs.max()) + 1)
    by_run = np.argsort(run_places[runs[image_ids]], kind="stable")
    blocks = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    return np.asarray(
        image_ids[
            by_run[np.argsort(blocks + draws.uniform(Stream.IN_BLOCK, len(blocks)), kind="stable")]
        ]
    )


def _warn_of_rereading(images: ImageBytes, image_count: int, recipe: Recipe) -> None:
    groups = [each for each in images.containers if isinstance(each, RowGroup)]
    if not groups:
        return
    is_group = np.array([*(isinstance(each, RowGroup) for each in images.containers), False])
    counts = np.bincount(images.container_ids(slice(None)) % len(is_group), minlength=len(is_group))
    counts = counts[is_group & (counts > 0)]
    rereads = min(counts.sum() / max(len(counts), 1), image_count / recipe.block_size)
    if rereads > _TOLERATED_REREADS:
        warn(
            f"{groups[0].path} is compressed in groups of rows, so shuffling single images reads "
            f"each group about {rereads:.0f} times in an epoch. Set dataset.train.shuffle to "
            "'shards', or pack the dataset with: yolo-data export --format shards"
        )
