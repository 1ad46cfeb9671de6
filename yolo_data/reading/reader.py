"""Reading a split into an Index, from the top down.

1. `read_split` reads each dataset that the user named, and mixes them.
2. `read_part` reads one split of one dataset, through the label cache.
3. `_apply_keys` selects, splits and tiles, as the config asks.
4. `with_geometry` reads the parts again, for a task that needs shapes which the index lacks.

Flaws in a dataset become notes here. Refusing an index that cannot be used is left to `opening`.
"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.errors import DataError, StorageError, warn
from yolo_data.index import (
    Index,
    cut_into_tiles,
    joined_by_name,
    mix,
    relabel_tiles,
    renumber_classes,
    take_images,
    with_joined_classes,
    with_tight_boxes,
)
from yolo_data.index.geometry import Geometry
from yolo_data.index.notes import Kind
from yolo_data.index.parts import SPLITS, PartRequest, split_of
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.reading.finding import Data, found_sources, paths_in, reach_dataset
from yolo_data.reading.label_cache import read_through_cache
from yolo_data.reading.missing_shapes import (
    notes_on_left_out,
    notes_on_missing_shapes,
    with_missing_outlines_settled,
)
from yolo_data.reading.roles import says_val
from yolo_data.storage.archives import hold_on
from yolo_data.storage.files import Storage, watching
from yolo_data.storage.paths import public_part
from yolo_data.support.wording import quoted

WHOLE = ""  # The name of the one split of a dataset that has no splits.
Inspect = Callable[[Index], None]
_KNOWN_SPLITS = "The usual splits are 'train', 'val' and 'test'."
_TASK_NOTES = (Kind.NO_SHAPES, Kind.NO_OUTLINE, Kind.NO_ORIENTATION, Kind.NO_KEYPOINTS)


def read_splits(
    data: Data, dataset: DatasetSettings, inspect: Inspect | None = None
) -> tuple[dict[str, Index], list[str]]:
    """Return every split that there is, by name, and a message for a missing train or val.

    A dataset without splits is read once, under the name WHOLE.
    """
    splits: dict[str, Index] = {}
    absences = []
    with watching(dataset.storage_timeout) as storage:
        for name in SPLITS:
            try:
                index = read_split(data, name, dataset, storage, inspect)
            except MissingSplitError as error:
                if name != "test":
                    absences.append(str(error))
                continue
            if name == "val" and "train" in splits and _is_same_split(index, splits["train"]):
                return {WHOLE: index}, []
            if name != "test" or "test" in _roles_of(index):
                splits[name] = index
    if not splits:
        raise DataError(absences[0])
    return splits, absences


def _is_same_split(index: Index, other: Index) -> bool:
    """A manifest that names one folder twice still has two splits, whose roles differ."""
    return index.whole.origin == other.whole.origin and _roles_of(index) == _roles_of(other)


def _roles_of(index: Index) -> list[str]:
    return [part.role for part in index.parts]


# 1. The datasets that the user named


def read_split(
    data: Data,
    split: str,
    dataset: DatasetSettings,
    storage: Storage,
    inspect: Inspect | None = None,
) -> Index:
    """Read a split even if nothing in it can be used, so that its notes can be shown.

    `inspect` sees each dataset as it was read, before it is mixed or cut down, and may refuse it.
    A dataset without splits is given whole for any of the three. Its parts' roles show that.
    """
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {quoted(split)}.")
    side = split_of(split) if dataset.val_fraction else None  # Which side of val_fraction's cut.
    if side == "val":
        for key in ("test.file", "test.annotation"):
            if dataset.given(key):
                raise DataError(
                    f"dataset.val_fraction and dataset.{key} both say what val is. Keep one."
                )
    if isinstance(data, Index):
        if not split_of(split):
            raise DataError(f"An Index has no {split!r} split. {_KNOWN_SPLITS}")
        index = data
        if any(role in ("val", "test") for role in _roles_of(index)):
            side = None  # The index is already held out, so it is not cut again.
    else:
        stored_split = "train" if side == "val" else split
        indexes = _read_datasets(paths_in(data), stored_split, dataset, storage)
        if inspect:
            for index in indexes:
                inspect(index)
        if len(indexes) == 1:
            index = indexes[0]
        elif dataset.classes:  # That key says what becomes of classes without names.
            index = joined_by_name(indexes)
        else:
            index = mix(indexes)
    return _apply_keys(index, side, split_of(split) == "train", dataset) if len(index) else index


def _read_datasets(
    paths: list[str], split: str, dataset: DatasetSettings, storage: Storage
) -> list[Index]:
    """Leave out a dataset that lacks the split, but keep its classes, so that all splits agree."""
    indexes: dict[int, Index] = {}  # By position in `paths`, as are the absences.
    absences: dict[int, MissingSplitError] = {}
    for number, path in enumerate(paths):
        try:
            indexes[number] = _read_dataset(path, split, dataset, storage, is_alone=len(paths) == 1)
        except MissingSplitError as error:
            absences[number] = error
    if not indexes:
        raise absences[0]
    if split_of(split) == "val":
        # Datasets without splits are training data. Test mode reads them only if there is no val.
        unsplit = [number for number, index in indexes.items() if index.parts[0].role == "train"]
        if len(unsplit) < len(indexes):
            for number in unsplit:
                absences[number] = MissingSplitError(f"{paths[number]} has no 'val' split.")
    if not absences:
        return list(indexes.values())

    for number, absence in absences.items():
        if number not in indexes:
            path = paths[number]
            other_split = next(iter(found_sources(path, split, dataset)))
            indexes[number] = _read_dataset(path, other_split, dataset, storage, is_alone=True)
        if split_of(split) != "test":
            warn(f"{absence} It is left out of the mix's {split!r} split.")
    joined = with_joined_classes([indexes[number] for number in range(len(paths))])
    return [index for number, index in enumerate(joined) if number not in absences]


def _read_dataset(
    path: str, split: str, dataset: DatasetSettings, storage: Storage, is_alone: bool
) -> Index:
    task = dataset.shapes_for(split_of(split) == "train")
    is_called_val = says_val(os.path.basename(public_part(path)))
    absolute_path = reach_dataset(storage, path, split, dataset)
    request = PartRequest(absolute_path, split, dataset, task, is_called_val)
    index = read_part(request, storage)
    role = index.parts[0].role
    if role and not split_of(split):  # A split of any other name that was found has no role.
        raise MissingSplitError(f"{index.origin} has no {split!r} split. {_KNOWN_SPLITS}")
    # A dataset without splits serves as test, unless a mix or val_fraction makes it training data.
    if split_of(split) == "test" and role != "test" and (dataset.val_fraction or not is_alone):
        raise MissingSplitError(f"{path} has no 'test' split.")
    return index


# 2. One split of one dataset


def read_part(request: PartRequest, storage: Storage) -> Index:
    index, dataset = read_through_cache(request, storage), request.dataset
    part = replace(index.parts[0], request=request, hold=hold_on(request.path))
    notes = (*index.notes, *notes_on_missing_shapes(index.geometry, request.task, index.origin))
    index = replace(index, parts=(part,), notes=notes)
    return with_missing_outlines_settled(index, dataset) if request.task == dataset.task else index


def reread_part(request: PartRequest) -> Index:
    """Read a part again, with a new Storage, since the first one has been closed."""
    with watching(request.dataset.storage_timeout) as storage:
        return read_part(request, storage)


# 3. The config's keys that select, split and tile


def _apply_keys(index: Index, side: str | None, is_train: bool, dataset: DatasetSettings) -> Index:
    """Apply the keys that were not applied when the index was opened."""
    _check_val_groups(index, dataset)
    pending = _pending_keys(index, side, dataset)
    if not pending:
        return index
    try:
        classes = pending.get("classes")
        if classes and not isinstance(classes[0], str):  # Settings hold a mapping as pairs.
            classes = dict(classes)
        index = index.select(classes, pending.get("fraction"))
        if "val_fraction" in pending:
            train, val = index.split(pending["val_fraction"], groups=dataset.val_groups)
            index = val if side == "val" else train
        if "empty_images" in pending:
            if not len(index.box_rows):
                raise MissingSplitError(
                    f"No image of {index.origin} has a box, and dataset.empty_images is off."
                )
            index = index.select(empty=False)
        if "tile_size" in pending:
            index = cut_into_tiles(
                with_geometry(index, OUTLINES) if dataset.tight_boxes else index,
                dataset.tile_size,
                dataset.tile_overlap,
                # Scores need every tile, since false detections lie in empty ones.
                empty_share=dataset.tile_empty_share if is_train else 1,
                is_tight=dataset.tight_boxes,
                is_by_path=dataset.empty_tiles_by_path,
            )
    except (StorageError, MissingSplitError):
        raise
    except DataError as error:
        raise DataError(f"Cannot apply dataset.{' and dataset.'.join(pending)}: {error}") from None
    if "val_fraction" in pending:
        pending["val_groups"] = dataset.val_groups
    parts = (replace(p, applied_keys=(*p.applied_keys, *pending.items())) for p in index.parts)
    return replace(index, parts=tuple(parts))


def _pending_keys(index: Index, side: str | None, dataset: DatasetSettings) -> dict[str, Any]:
    """Return the keys that the config sets and that have not been applied, with their values."""
    pending = {}
    for name in ("classes", "fraction", "val_fraction", "tile_size"):
        value = dataset.given(name)
        if not value or (name == "val_fraction" and side not in ("train", "val")):
            continue
        was_applied = [(name, value) in part.applied_keys for part in index.parts]
        if not any(was_applied):
            pending[name] = value
        elif not all(was_applied):
            raise DataError(
                f"dataset.{name} was applied to some datasets of the mix when they were opened, "
                "and not to the others. Open all of them with it, or none."
            )
    were_dropped = all(("empty_images", False) in part.applied_keys for part in index.parts)
    if not dataset.empty_images and not were_dropped:
        pending["empty_images"] = False
    return pending


def _check_val_groups(index: Index, dataset: DatasetSettings) -> None:
    groups = dataset.given("val_groups")
    if not groups:
        return
    if not dataset.val_fraction:
        raise DataError(
            "The config sets dataset.val_groups, which has no effect without "
            "dataset.val_fraction. Set that too. If you call split() yourself, pass it groups."
        )
    for part in index.parts:
        applied = dict(part.applied_keys).get("val_groups", groups)
        if applied != groups:
            raise DataError(
                f"dataset.val_groups is {groups}, but {index.origin} was split with {applied}. "
                "Give open_index() the same config."
            )


# 4. Shapes for another task than the index was opened for


def with_needed_shapes(index: Index, dataset: DatasetSettings, is_training: bool) -> Index:
    """Give an index the shapes that a config needs. It may have been opened or tiled without it."""
    task = dataset.shapes_for(is_training)
    if not task and index.tiling and dataset.tight_boxes:
        task = OUTLINES
    return with_tight_boxes(with_geometry(index, task), dataset.tight_boxes)


def with_geometry(index: Index, task: str) -> Index:
    """Give an index the shapes of a task, by reading again each part that has label files."""
    if not task or all(part.request and part.request.task == task for part in index.parts):
        return index
    if task == OUTLINES and all(part.request.task for part in index.parts if part.request):
        return index  # The outlines are read for every task, and records always have theirs.
    if index.tiling:
        return relabel_tiles(index, partial(with_geometry, task=task))
    known = index.geometry or Geometry.empty(len(index.box_rows))
    notes = [note for note in index.notes if known.task == task or note.kind not in _TASK_NOTES]
    parts, geometries, rows_by_part = [], [], []
    for part_id, part in enumerate(index.parts):
        images = np.flatnonzero(index.part_ids == part_id)
        rows = positions_in_ragged(index.box_offsets, images)
        if part.request:
            request = part.request._replace(task=task)
            if task == "pose":  # For poses, COCO has another file, which the config's task chooses.
                request = request._replace(dataset=replace(request.dataset, task=task))
            reread, part_rows = reread_part(request), index.part_rows[images]
            if reread.names != part.names or part_rows.max(initial=-1) >= len(reread):
                raise _other_objects_error(part.origin, task)
            # Choose again the images and classes that `index` has of this part.
            reread = take_images(reread, part_rows, "")
            reread = renumber_classes(reread, part.class_of, index.names)
            if not reread.geometry or not np.array_equal(reread.box_rows, index.box_rows[rows]):
                raise _other_objects_error(part.origin, task)
            part, geometry = replace(part, request=request), reread.geometry
            notes += [note for note in reread.notes if note.kind is not Kind.SHARED_IMAGES]
        else:
            geometry = known.taken(rows)
            notes += notes_on_missing_shapes(geometry, task, part.origin)
            if task == "segment" and known.task != "segment":
                notes += notes_on_left_out(index, rows)
        parts.append(part)
        geometries.append(replace(geometry, task=task))
        rows_by_part.append(rows)
    geometry = Geometry.joined(geometries).taken(np.argsort(np.concatenate(rows_by_part)))
    return replace(index, geometry=geometry, parts=tuple(parts), notes=tuple(dict.fromkeys(notes)))


def _other_objects_error(origin: str, task: str) -> DataError:
    return DataError(
        f"The index of {origin} was opened without the shapes for {task}, and those belong to "
        "other objects than it has. Give open_index() the loader's config, as in "
        "open_index(data, 'train', cfg)."
    )
