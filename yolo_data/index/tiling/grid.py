"""Choosing the tiles of each image."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from yolo_data.config.dataset_keys import MOST_OVERLAP
from yolo_data.errors import DataError
from yolo_data.index.choosing.path_draws import tile_draws, tile_draws_by_path
from yolo_data.index.tiling.cutting import cut
from yolo_data.layout.padding import places_in_samples
from yolo_data.support import limits
from yolo_data.support.arguments import is_number, whole_number
from yolo_data.support.wording import quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def tiles(
    whole: Index, size: Any, overlap: Any, empty_share: Any, is_tight: bool, is_by_path: bool
) -> Index:
    """`is_by_path` is the key `dataset.empty_tiles_by_path`."""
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
    return index if empty_share == 1 else _with_fewer_empty(index, empty_share, is_by_path)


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


def _with_fewer_empty(index: Index, share: float, is_by_path: bool) -> Index:
    assert index.tiling
    is_kept = np.diff(index.box_offsets) > 0
    if not is_kept.any():
        raise DataError(
            f"No tile has a box, so an empty_share below 1 leaves none: {index.origin}."
        )
    empty, room = np.flatnonzero(~is_kept), int(is_kept.sum() * share / (1 - share) + 1e-9)
    by_content, by_path = (
        np.sort(empty[np.argsort(draws(index)[empty], kind="stable")[:room]])
        for draws in (tile_draws, tile_draws_by_path)
    )
    # States and pixel caches of release 0.3.0, which went by path, hold only if the two agree.
    is_by_content = not is_by_path and not np.array_equal(by_content, by_path)
    is_kept[by_content if is_by_content else by_path] = True
    parents, rectangles = index.tiling.parents[is_kept], index.tiling.rectangles[is_kept]
    choice = f"at most {share:g} empty, by content" if is_by_content else f"at most {share:g} empty"
    origin = f"{index.origin} ({choice})"
    thinned = cut(index.whole, parents, rectangles, origin, index.tiling.is_tight)
    assert thinned.tiling
    return replace(thinned, tiling=replace(thinned.tiling, is_by_content=is_by_content))
