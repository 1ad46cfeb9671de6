"""Keeping some of the images: chosen ones, a fraction, or those with boxes."""

from __future__ import annotations

import difflib
import os
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.parts import IMAGE_COLUMNS, NO_CLASS
from yolo_data.index.ragged import places_in_runs, taken_runs
from yolo_data.index.random_numbers import after_draw, path_draws
from yolo_data.storage.paths import is_url, public_part
from yolo_data.support.arguments import is_number, whole_number
from yolo_data.support.wording import counted, listed, quoted

if TYPE_CHECKING:
    from yolo_data.index.index import Index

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


def with_classes(index: Index, classes: Any) -> Index:
    new_name_of = _checked(classes, index.names)
    names = tuple(dict.fromkeys(new_name_of.values()))
    class_of = {name: number for number, name in enumerate(names)}
    new_classes = [class_of[new_name_of[n]] if n in new_name_of else NO_CLASS for n in index.names]
    # A name such as "7" no longer tells its place, so no other list of names may stand in for it.
    has_names = index.has_names or names != index.names
    return replace(renumbered(index, new_classes, names), has_names=has_names)


def with_joined_classes(indexes: Sequence[Index]) -> list[Index]:
    """Give some indexes the same classes: all of their names, in order of first appearance."""
    names = tuple(dict.fromkeys(name for index in indexes for name in index.names))
    class_of = {name: number for number, name in enumerate(names)}
    return [renumbered(index, [class_of[name] for name in index.names], names) for index in indexes]


def renumbered(index: Index, new_classes: Sequence[int], names: tuple[str, ...]) -> Index:
    """Turn each class `c` into `new_classes[c]`, and drop the boxes of NO_CLASS."""
    parts = tuple(part.renumbered(new_classes) for part in index.parts)
    tiling = index.tiling and replace(
        index.tiling, whole=renumbered(index.whole, new_classes, names)
    )
    if list(new_classes) == list(range(len(new_classes))):
        return replace(index, names=names, parts=parts, tiling=tiling)
    classes = np.array(new_classes, np.float32)[index.box_rows[:, 0].astype(np.int32)]
    kept = np.flatnonzero(classes != NO_CLASS)
    rows = index.box_rows.take(kept, axis=0)
    rows[:, 0] = classes[kept]
    offsets = np.searchsorted(kept, index.box_offsets)
    geometry = index.geometry and index.geometry.taken(kept)
    tiling = tiling and tiling.with_boxes(kept)
    labels: Any = {"box_rows": rows, "box_offsets": offsets, "geometry": geometry}
    return replace(index, names=names, parts=parts, tiling=tiling, **labels)


def _checked(classes: Any, names: Sequence[str]) -> dict[str, str]:
    """Return the new name of each class that is kept."""
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, (str, set, frozenset))
    olds = list(classes) if is_ordered else []
    news = list(classes.values()) if isinstance(classes, Mapping) else olds
    if not olds or not all(isinstance(name, str) and name for name in olds + news):
        raise DataError(
            "classes must be a list of class names, or a mapping from old names to new ones, "
            f"not {quoted(classes)}. The names are {listed(names, 10)}."
        )
    known = set(names)
    for name, count in Counter(olds).items():
        if name not in known:
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = (
                f"Did you mean {quoted(nearest[0])}?" if nearest else f"It has {listed(names, 10)}."
            )
            raise DataError(f"The dataset has no class {quoted(name)}. {hint}")
        if count > 1:
            raise DataError(f"classes names {quoted(name)} twice.")
    return dict(zip(map(str, olds), map(str, news)))


def positions_of_names(index: Index, names: Sequence[str]) -> list[int]:
    """Return the positions of some images in the order given, with all the tiles of each.

    A name is a whole path or its last parts. Failing that, it is one of those without its suffix,
    or a path from the working folder.
    """
    paths = index.paths()
    endings = [public_part(name) if is_url(name) else _normalised(name) for name in names]
    found = _ending_in(paths, endings)
    lacking = [number for number, positions in enumerate(found) if not positions]
    if lacking:
        stems = [os.path.splitext(path)[0] for path in paths]
        for number, positions in zip(lacking, _ending_in(stems, [endings[n] for n in lacking])):
            found[number] = positions
        lacking = [number for number in lacking if not found[number]]
    if lacking:
        real_folder_of = {folder: _real(folder) for folder in set(map(os.path.dirname, paths))}
        real_paths = [f"{real_folder_of[f]}/{name}" for f, name in map(os.path.split, paths)]
        wanted = [
            f"{_real(os.path.dirname(names[n]))}/{os.path.basename(names[n])}" for n in lacking
        ]
        for number, positions in zip(lacking, _ending_in(real_paths, wanted)):
            found[number] = positions
    _refuse_unless_distinct(index, paths, names, found)
    return [position for positions in found for position in positions]


def _normalised(name: str) -> str:
    """Most names need nothing, and a million calls of normpath take seconds."""
    return os.path.normpath(name) if "./" in name or "//" in name else name


def _real(folder: str) -> str:
    if is_url(folder) or "\0" in folder:
        return folder
    return os.path.realpath(os.path.expanduser(folder))


def _ending_in(paths: Sequence[str], endings: Sequence[str]) -> list[list[int]]:
    """Return for each ending the positions of the paths whose last parts it is."""
    positions_of = defaultdict(list)
    for slash_count in {ending.count("/") for ending in endings}:
        for position, path in enumerate(paths):
            parts = path.rsplit("/", slash_count + 1)
            if len(parts) > slash_count:
                positions_of["/".join(parts[-slash_count - 1 :])].append(position)
    return [positions_of.get(ending, []) for ending in endings]


def _refuse_unless_distinct(
    index: Index, paths: Sequence[str], names: Sequence[str], found: Sequence[list[int]]
) -> None:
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
