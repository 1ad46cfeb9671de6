"""Keeping some of the images: chosen ones, a fraction, or those with boxes."""

from __future__ import annotations

import os
import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterable, Iterator

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.choosing.by_name import positions_of_names
from yolo_data.index.choosing.path_draws import after_draw, path_draws
from yolo_data.index.parts import IMAGE_COLUMNS
from yolo_data.index.runs import places_in_runs, taken_runs
from yolo_data.support.arguments import is_number, whole_number
from yolo_data.support.wording import quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index

_FOR_FRACTION = 0  # Its stream of draws


def with_images(index: Index, images: Any) -> Index:
    positions = _positions(images, index)
    choice = f"{len(positions)} chosen images, {zlib.crc32(positions.tobytes()):08x}"
    return _with_role(taken(index, positions, choice), "")


def with_fraction(index: Index, fraction: Any, seed: Any) -> Index:
    if not is_number(fraction) or not 0 < fraction <= 1:
        raise DataError(f"fraction must be above 0 and at most 1, not {quoted(fraction)}.")
    seed = whole_number("seed", seed, 0)
    if fraction == 1:
        return index
    files, file_of = files_of(index)
    order = np.argsort(path_draws(files, seed, _FOR_FRACTION), kind="stable")
    groups, is_kept = files.groups()[order], np.zeros(len(files), bool)
    for group in np.unique(groups):  # So that no dataset with a share of the epoch is left out.
        members = order[groups == group]
        is_kept[members[: max(round(fraction * len(members)), 1)]] = True
    index = after_draw(index, seed, _FOR_FRACTION)
    return taken(index, np.flatnonzero(is_kept[file_of]), f"fraction {fraction:g}, seed {seed}")


def without_empty(index: Index) -> Index:
    positions = np.flatnonzero(np.diff(index.box_offsets))
    if not len(positions):
        raise DataError(f"No image of {index.origin} has a box, so none would be left.")
    if len(positions) == len(index):
        return index
    return taken(index, positions, f"not empty, {zlib.crc32(positions.tobytes()):08x}")


def taken(index: Index, positions: np.ndarray, choice: str) -> Index:
    """`choice` tells the subset from any other, so that each has a pixel cache of its own."""
    path_bytes, path_offsets = taken_runs(index.path_bytes, index.path_offsets, positions)
    box_rows, box_offsets = taken_runs(index.box_rows, index.box_offsets, positions)
    geometry, tiling = index.geometry, index.tiling
    rows = places_in_runs(index.box_offsets, positions) if geometry or tiling else positions[:0]
    return replace(
        index,
        **{name: getattr(index, name).take(positions, axis=0) for name in IMAGE_COLUMNS},
        path_bytes=path_bytes,
        path_offsets=path_offsets,
        box_rows=box_rows,
        box_offsets=box_offsets,
        geometry=geometry and geometry.taken(rows),
        tiling=tiling and tiling.taken(positions, rows),
        origin=f"{index.origin} ({choice})",
    )


def files_of(index: Index) -> tuple[Index, Any]:
    """Return one tile of each image, and each tile's place among those, so that none is parted."""
    if not index.tiling:
        return index, slice(None)
    _, firsts, places = np.unique(index.tiling.parents, return_index=True, return_inverse=True)
    return taken(index, firsts, ""), places


def _as_names(images: Any) -> list[str]:
    """Return the file names or paths that `images` holds, or none if it holds anything else."""
    is_list = isinstance(images, Iterable) and getattr(images, "ndim", 1) == 1
    if isinstance(images, str) or not is_list:
        return []
    if not all(isinstance(name, (str, os.PathLike)) for name in images):
        return []
    names = [os.fsdecode(name) for name in images]
    return sorted(names) if isinstance(images, (set, frozenset)) else names


def _positions(images: Any, index: Index) -> np.ndarray:
    count = len(index)
    if isinstance(images, Iterator):
        images = list(images)
    if names := _as_names(images):
        images = positions_of_names(index, names)
    try:
        chosen = np.asarray(images)
    except (TypeError, ValueError):
        chosen = np.asarray(None)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "biu"):
        raise DataError(
            "images must be a list of file names, a list of positions or a mask, "
            f"not {quoted(images)}."
        )
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise DataError(f"The mask has {len(chosen)} values, but there are {count} images.")
        chosen = np.flatnonzero(chosen)
    if not len(chosen):
        raise DataError("images chooses no image.")
    for position in chosen[(chosen >= count) | (chosen < -count)][:1]:
        raise DataError(f"Image {position} is outside an index of {count} images.")
    positions = chosen.astype(np.int64) % count
    for position in np.flatnonzero(np.bincount(positions) > 1)[:1]:
        raise DataError(
            f"images names {position} more than once. To draw an image more often, give the "
            "loader image_weights."
        )
    return positions


def _with_role(index: Index, role: str) -> Index:
    return replace(index, parts=tuple(replace(part, role=role) for part in index.parts))
