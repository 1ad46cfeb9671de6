"""Selecting from an index: some of its images, or some of its classes. No image is copied."""

from __future__ import annotations

import difflib
import os
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.arrays import AnyIndex, IndexArrays, take_boxes, take_images
from yolo_data.index.parts import NO_CLASS
from yolo_data.index.random_numbers import FRACTION_STREAM, random_by_path, with_stream_used
from yolo_data.storage.paths import is_url, public_part
from yolo_data.support.arguments import POSITIVE_FRACTION, checked_number, whole_number
from yolo_data.support.wording import counted, listed, quoted


def select_images(index: AnyIndex, images: Any) -> AnyIndex:
    """Keep the images that are given by positions, file names, paths or a mask."""
    positions = _checked_positions(images, index)
    choice = f"{len(positions)} chosen images, {zlib.crc32(positions.tobytes()):08x}"
    return with_part_fields(take_images(index, positions, choice), role="")


def select_fraction(index: AnyIndex, fraction: Any, seed: Any) -> AnyIndex:
    checked_number("fraction", fraction, POSITIVE_FRACTION)
    seed = whole_number("seed", seed, 0)
    if fraction == 1:
        return index
    files, file_of = one_row_per_file(index)
    order = np.argsort(random_by_path(files, seed, FRACTION_STREAM), kind="stable")
    share_ids, is_kept = files.share_ids()[order], np.zeros(len(files), bool)
    for share_id in np.unique(share_ids):  # So that every dataset with a share keeps an image.
        members = order[share_ids == share_id]
        is_kept[members[: max(round(fraction * len(members)), 1)]] = True
    index = with_stream_used(index, seed, FRACTION_STREAM)
    choice = f"fraction {fraction:g}, seed {seed}"
    return take_images(index, np.flatnonzero(is_kept[file_of]), choice)


def drop_empty_images(index: AnyIndex) -> AnyIndex:
    positions = np.flatnonzero(np.diff(index.box_offsets))
    if not len(positions):
        raise DataError(f"No image of {index.origin} has a box, so none would be left.")
    if len(positions) == len(index):
        return index
    return take_images(index, positions, f"not empty, {zlib.crc32(positions.tobytes()):08x}")


def select_classes(index: AnyIndex, classes: Any) -> AnyIndex:
    """Keep a list of class names, or rename and merge the classes by a mapping."""
    new_name_of = _checked_classes(classes, index.names)
    names = tuple(dict.fromkeys(new_name_of.values()))
    class_of = {name: number for number, name in enumerate(names)}
    new_classes = [class_of[new_name_of[n]] if n in new_name_of else NO_CLASS for n in index.names]
    # A name such as "7" is no longer the class's id, so no other list of names may replace it.
    has_names = index.has_names or names != index.names
    return replace(renumber_classes(index, new_classes, names), has_names=has_names)


def with_joined_classes(indexes: Sequence[AnyIndex]) -> list[AnyIndex]:
    """Give some indexes the same classes: all of their names, in order of first appearance."""
    names = tuple(dict.fromkeys(name for index in indexes for name in index.names))
    class_of = {name: number for number, name in enumerate(names)}
    return [
        renumber_classes(index, [class_of[name] for name in index.names], names)
        for index in indexes
    ]


def renumber_classes(
    index: AnyIndex, new_classes: Sequence[int], names: tuple[str, ...]
) -> AnyIndex:
    """Turn each class `c` into `new_classes[c]`, and drop the boxes of NO_CLASS."""
    parts = []
    for part in index.parts:
        class_of = (NO_CLASS if old == NO_CLASS else new_classes[old] for old in part.class_of)
        parts.append(replace(part, class_of=tuple(class_of)))
    index = replace(index, names=names, parts=tuple(parts))
    if index.tiling:
        whole = renumber_classes(index.whole, new_classes, names)
        index = replace(index, tiling=replace(index.tiling, whole=whole))
    if list(new_classes) == list(range(len(new_classes))):
        return index
    classes = np.array(new_classes, np.float32)[index.box_rows[:, 0].astype(np.int32)]
    kept = np.flatnonzero(classes != NO_CLASS)
    index = take_boxes(index, kept)
    index.box_rows[:, 0] = classes[kept]  # The rows are a new copy, which nothing else holds.
    return index


def with_part_fields(index: AnyIndex, **fields: Any) -> AnyIndex:
    return replace(index, parts=tuple(replace(part, **fields) for part in index.parts))


def one_row_per_file(index: AnyIndex) -> tuple[AnyIndex, np.ndarray | slice]:
    """Return an index with one tile of each image, and each tile's position in that index.

    A choice that is made on the result keeps all the tiles of an image together.
    """
    if not index.tiling:
        return index, slice(None)
    _, firsts, file_of = np.unique(index.tiling.parents, return_index=True, return_inverse=True)
    return take_images(index, firsts, ""), file_of


def _checked_classes(classes: Any, names: Sequence[str]) -> dict[str, str]:
    """Return the new name of each class that is kept."""
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, (str, set, frozenset))
    old_names = list(classes) if is_ordered else []
    new_names = list(classes.values()) if isinstance(classes, Mapping) else old_names
    if not old_names or not all(isinstance(name, str) and name for name in old_names + new_names):
        raise DataError(
            "classes must be a list of class names, or a mapping from old names to new ones, "
            f"not {quoted(classes)}. The names are {listed(names, 10)}."
        )
    known = set(names)
    for name, count in Counter(old_names).items():
        if name not in known:
            hint = f"It has {listed(names, 10)}."
            if nearest := difflib.get_close_matches(name, names, n=1):
                hint = f"Did you mean {quoted(nearest[0])}?"
            raise DataError(f"The dataset has no class {quoted(name)}. {hint}")
        if count > 1:
            raise DataError(f"classes names {quoted(name)} twice.")
    return dict(zip(map(str, old_names), map(str, new_names)))


def _checked_positions(images: Any, index: IndexArrays) -> np.ndarray:
    count = len(index)
    if isinstance(images, Iterator):
        images = list(images)
    if names := _as_names(images):
        images = _positions_of_names(index, names)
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
    outside = chosen[(chosen >= count) | (chosen < -count)]
    if len(outside):
        raise DataError(f"Image {outside[0]} is outside an index of {count} images.")
    positions = chosen.astype(np.int64) % count
    repeated = np.flatnonzero(np.bincount(positions) > 1)
    if len(repeated):
        raise DataError(
            f"images names {repeated[0]} more than once. To draw an image more often, give the "
            "loader image_weights."
        )
    return positions


def _as_names(images: Any) -> list[str]:
    """Return the file names or paths that `images` holds, or none if it holds anything else."""
    is_list = isinstance(images, Iterable) and getattr(images, "ndim", 1) == 1
    if isinstance(images, str) or not is_list:
        return []
    if not all(isinstance(name, (str, os.PathLike)) for name in images):
        return []
    names = [os.fsdecode(name) for name in images]
    return sorted(names) if isinstance(images, (set, frozenset)) else names


def _positions_of_names(index: IndexArrays, names: Sequence[str]) -> list[int]:
    """Return the positions of some images in the order given, with all the tiles of each.

    A name is a whole path or its last parts. Failing that, it is one of those without its suffix,
    or a path from the working folder.
    """
    paths = index.paths()
    endings = []
    for name in names:
        if is_url(name):
            endings.append(public_part(name))
        else:  # normpath is called only where it is needed, since a million calls take seconds.
            endings.append(os.path.normpath(name) if "./" in name or "//" in name else name)
    found = _paths_ending_in(paths, endings)
    if not all(found):
        stems = [os.path.splitext(path)[0] for path in paths]
        found = [hits or more for hits, more in zip(found, _paths_ending_in(stems, endings))]
    if not all(found):
        by_real_path = _paths_ending_in(_in_real_folders(paths), _in_real_folders(names))
        found = [hits or more for hits, more in zip(found, by_real_path)]

    unknown = [quoted(name) for name, positions in zip(names, found) if not positions]
    if unknown:
        raise DataError(
            f"{index.origin} lacks {counted(len(unknown), 'image')} of those named: "
            f"{listed(unknown)}. Its paths look like {quoted(paths[0])}."
        )
    seen = set()
    for name, positions in zip(names, found):
        if len(positions) > 1 and len(fitting := sorted({paths[p] for p in positions})) > 1:
            raise DataError(
                f"The name {quoted(name)} fits {len(fitting)} images: {listed(fitting, 2)}. Give "
                "more of its path."
            )
        if positions[0] in seen:
            raise DataError(
                f"images names {paths[positions[0]]} more than once. To draw an image more often, "
                "give the loader image_weights."
            )
        seen.add(positions[0])
    return [position for positions in found for position in positions]


def _in_real_folders(paths: Sequence[str]) -> list[str]:
    """Make paths absolute, and resolve the links in their folders."""
    real_folders = {}
    for folder in set(map(os.path.dirname, paths)):
        is_local = not is_url(folder) and "\0" not in folder
        real_folders[folder] = os.path.realpath(os.path.expanduser(folder)) if is_local else folder
    return [f"{real_folders[folder]}/{name}" for folder, name in map(os.path.split, paths)]


def _paths_ending_in(paths: Sequence[str], endings: Sequence[str]) -> list[list[int]]:
    """Return for each ending the positions of the paths whose last parts equal that ending."""
    positions_of = defaultdict(list)
    for slash_count in {ending.count("/") for ending in endings}:
        for position, path in enumerate(paths):
            parts = path.rsplit("/", slash_count + 1)
            if len(parts) > slash_count:
                positions_of["/".join(parts[-slash_count - 1 :])].append(position)
    return [positions_of.get(ending, []) for ending in endings]
