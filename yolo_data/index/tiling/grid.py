"""Choosing the tiles of each image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from yolo_data.batching.padding import places_in_samples
from yolo_data.config.dataset_keys import MOST_OVERLAP
from yolo_data.errors import DataError
from yolo_data.index.choosing.path_draws import tile_draws
from yolo_data.index.tiling.cutting import cut
from yolo_data.support import limits
from yolo_data.support.arguments import is_number, whole_number
from yolo_data.support.wording import quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def tiles(whole: Index, size: Any, overlap: Any, empty_share: Any, is_tight: bool) -> Index:
    size = whole_number("The tiles' size", size, limits.SMALLEST_TILE)
    for name, value, most in (("overlap", overlap, MOST_OVERLAP), ("empty_share", empty_share, 1)):
        if not is_number(value) or not 0 <= value <= most:
            raise DataError(f"The tiles' {name} must be from 0 to {most}, not {quoted(value)}.")
    if whole.tiling:
        raise DataError(f"The index is already cut into tiles: {whole.origin}.")
    origin = f"{whole.origin} (tiles of {size} px, overlap {overlap:g})"
    step = size - int(np.ceil(size * overlap - 1e-9))
    parents, rectangles = _grid(whole.image_wh, min(size, limits.IMAGE_PIXELS), step)
    index = cut(whole, parents, rectangles, origin, is_tight)
    return index if empty_share == 1 else _with_fewer_empty(index, empty_share)


def _grid(image_wh: np.ndarray, size: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's image and rectangle, row by row."""
    last = (image_wh - size).clip(min=0)
    across, down = (-(-last // min(step, size)) + 1).T
    if (count := int((across * down).sum())) > limits.TILES:
        raise DataError(
            f"There would be {count} tiles, and there may be {limits.TILES}. Raise their size "
            "(dataset.tile_size) or lower their overlap (dataset.tile_overlap)."
        )
    parents = np.arange(len(image_wh)).repeat(across * down)
    rows, columns = np.divmod(places_in_samples(across * down), across[parents])
    near = np.minimum(np.column_stack([columns, rows]) * min(step, size), last[parents])
    return parents, np.hstack([near, np.minimum(near + size, image_wh[parents])])


def _with_fewer_empty(index: Index, share: float) -> Index:
    assert index.tiling
    is_kept = np.diff(index.box_offsets) > 0
    if not is_kept.any():
        raise DataError(
            f"No tile has a box, so an empty_share below 1 leaves none: {index.origin}."
        )
    empty, room = np.flatnonzero(~is_kept), int(is_kept.sum() * share / (1 - share) + 1e-9)
    is_kept[empty[np.argsort(tile_draws(index)[empty], kind="stable")[:room]]] = True
    parents, rectangles = index.tiling.parents[is_kept], index.tiling.rectangles[is_kept]
    origin = f"{index.origin} (at most {share:g} empty)"
    return cut(index.whole, parents, rectangles, origin, index.tiling.is_tight)
