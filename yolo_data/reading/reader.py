"""Reading a split of one dataset or several, as the config chooses from it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Callable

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
from yolo_data.reading.formats.given_keys import LOCATING_KEYS, find_source, has_given_file
from yolo_data.reading.label_cache import Opened, cached_scan, opened_split
from yolo_data.reading.locating import (
    Data,
    cache_folder_of,
    dataset_splits,
    discovering,
    found_sources,
    paths_in,
    place_of,
)
from yolo_data.reading.missing_shapes import (
    notes_on_lack,
    notes_on_left_out,
    with_missing_outlines_settled,
)
from yolo_data.reading.roles import role_of_whole, says_val
from yolo_data.storage.archives import checking_once, hold_on
from yolo_data.storage.paths import public_part
from yolo_data.support.wording import quoted

WHOLE = ""
_KNOWN_SPLITS = "The usual splits are 'train', 'val' and 'test'."


@checking_once()
def read_split(
    data: Data,
    split: str,
    dataset: DatasetSettings,
    inspect: Callable[[Index], None] = lambda index: None,
) -> Index:
    """Read a split even if nothing in it can be used, so that its notes can be shown.

    `inspect` sees each dataset as it was read, before it is mixed or cut down, and may refuse it.
    A dataset without splits is given whole for any of the three. Its parts' roles show that.
    """
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {quoted(split)}.")
    side = split_of(split) if dataset.val_fraction else None
    for key in ("test.file", "test.annotation") if side == "val" else ():
        if dataset.given(key):
            raise DataError(
                f"dataset.val_fraction and dataset.{key} both say what val is. Keep one."
            )
    if isinstance(data, Index):
        if not split_of(split):
            raise DataError(f"An Index has no {split!r} split. {_KNOWN_SPLITS}")
        index = data
        # An index of val or test is already what the key would make.
        side = side if all(part.role in ("train", "") for part in index.parts) else None
    else:
        indexes = _read_all(paths_in(data), "train" if side == "val" else split, dataset)
        for index in indexes:
            inspect(index)
        if len(indexes) == 1:
            index = indexes[0]
        elif dataset.classes:  # That key says what becomes of classes without names.
            index = joined_by_name(indexes)
        else:
            index = mix(indexes)
    is_train = split_of(split) == "train"
    return chosen_by_keys(index, side, is_train, dataset) if len(index) else index


@checking_once()
def read_splits(
    data: Data, dataset: DatasetSettings, inspect: Callable[[Index], None] = lambda index: None
) -> tuple[dict[str, Index], list[str]]:
    """Read every split that there is, and say why any of train and val is missing.

    A dataset without splits is read once, under the name WHOLE.
    """
    splits: dict[str, Index] = {}
    absences = []
    for name in SPLITS:
        try:
            index = read_split(data, name, dataset, inspect)
        except MissingSplitError as error:
            if name != "test":
                absences.append(str(error))
            continue
        if name == "val" and "train" in splits and _is_same(index, splits["train"]):
            return {WHOLE: index}, []
        if name != "test" or any(part.role == "test" for part in index.parts):
            splits[name] = index
    if not splits:
        raise DataError(absences[0])
    return splits, absences


def _is_same(index: Index, other: Index) -> bool:
    """A manifest that names one folder twice still has two splits, whose roles differ."""
    roles, other_roles = ([part.role for part in own.parts] for own in (index, other))
    return index.whole.origin == other.whole.origin and roles == other_roles


def _read_all(paths: list[str], split: str, dataset: DatasetSettings) -> list[Index]:
    """Leave out a dataset that lacks the split, but keep its classes, so that all splits agree."""
    indexes: dict[int, Index] = {}  # By place in `paths`, as are the absences.
    absences: dict[int, MissingSplitError] = {}
    for place, path in enumerate(paths):
        try:
            indexes[place] = _read(path, split, dataset, is_alone=len(paths) == 1)
        except MissingSplitError as error:
            absences[place] = error
    if not indexes:
        raise absences[0]
    if split_of(split) == "val":
        # Datasets without splits are training data. Test mode reads them only if there is no val.
        unsplit = [place for place, index in indexes.items() if index.parts[0].role == "train"]
        if len(unsplit) < len(indexes):
            for place in unsplit:
                absences[place] = MissingSplitError(f"{paths[place]} has no 'val' split.")
    if not absences:
        return list(indexes.values())

    for place, absence in absences.items():
        if place not in indexes:
            other_split = next(iter(found_sources(paths[place], split, dataset)))
            indexes[place] = _read(paths[place], other_split, dataset, is_alone=True)
        if split_of(split) != "test":
            warn(f"{absence} It is left out of the mix's {split!r} split.")
    joined = with_joined_classes([indexes[place] for place in range(len(paths))])
    return [index for place, index in enumerate(joined) if place not in absences]


def read_part(request: PartRequest) -> Index:
    place, split, dataset, task, is_called_val = request
    folder = cache_folder_of(split, dataset)

    def usual_route() -> Opened:
        source = find_source(place, split, dataset)
        find_dataset = partial(dataset_splits, place, dataset)
        cached = cached_scan(source, task, find_dataset, folder, dataset.trust_cache)
        if source.is_whole and not has_given_file(split, dataset):
            return Opened(cached, role_of_whole(source, cached.stored.scanned.index, is_called_val))
        return Opened(cached, split_of(split) or "")

    with discovering(dataset):
        asked = (place, split, task, is_called_val, attrgetter(*LOCATING_KEYS)(dataset))
        index = opened_split(asked, folder, dataset.trust_cache, usual_route)
    part = replace(index.parts[0], request=request, hold=hold_on(request.place))
    notes = (*index.notes, *notes_on_lack(index.geometry, task, index.origin))
    index = replace(index, parts=(part,), notes=notes)
    return with_missing_outlines_settled(index, dataset) if task == dataset.task else index


def _read(path: str, split: str, dataset: DatasetSettings, is_alone: bool) -> Index:
    with discovering(dataset):
        place, task = place_of(path, split, dataset), dataset.shapes_for(split_of(split) == "train")
        is_called_val = says_val(os.path.basename(public_part(path)))
        index = read_part(PartRequest(place, split, dataset, task, is_called_val))
    role = index.parts[0].role
    if role and not split_of(split):  # A split of any other name that was found has no role.
        raise MissingSplitError(f"{index.origin} has no {split!r} split. {_KNOWN_SPLITS}")
    # Alone, a dataset without splits serves as test. In a mix or beside val_fraction, it is in use.
    if split_of(split) == "test" and role != "test" and (dataset.val_fraction or not is_alone):
        raise MissingSplitError(f"{path} has no 'test' split.")
    return index


def chosen_by_keys(
    index: Index, side: str | None, is_train: bool, dataset: DatasetSettings
) -> Index:
    """Apply the keys that were not applied when the index was opened."""
    keys = {
        name: dataset.given(name) for name in ("classes", "fraction", "val_fraction", "tile_size")
    }
    keys["val_fraction"] = keys["val_fraction"] if side in ("train", "val") else None
    _refuse_idle_groups(index, dataset)
    due = {}
    for name, value in keys.items():
        applied = {(name, value) in part.applied_keys for part in index.parts}
        if len(applied) > 1:
            raise DataError(
                f"dataset.{name} was applied to some datasets of the mix when they were opened, "
                "and not to the others. Open all of them with it, or none."
            )
        if value and not applied.pop():
            due[name] = value
    was_thinned = all(("empty_images", False) in part.applied_keys for part in index.parts)
    if not dataset.empty_images and not was_thinned:
        due["empty_images"] = False
    if not due:
        return index
    try:
        classes = due.get("classes")
        if classes and not isinstance(classes[0], str):
            classes = dict(classes)
        index = index.select(classes, due.get("fraction"))
        if "val_fraction" in due:
            index = index.split(due["val_fraction"], groups=dataset.val_groups)[side == "val"]
        if "empty_images" in due:
            if not len(index.box_rows):
                raise MissingSplitError(
                    f"No image of {index.origin} has a box, and dataset.empty_images is off."
                )
            index = index.select(empty=False)
        if "tile_size" in due:  # Scores need every tile, since false detections lie in empty ones.
            empty_share = dataset.tile_empty_share if is_train else 1
            layout = (dataset.tile_size, dataset.tile_overlap, empty_share)
            whole = with_outlines(index) if dataset.tight_boxes else index
            index = cut_into_tiles(whole, *layout, dataset.tight_boxes, dataset.empty_tiles_by_path)
    except (StorageError, MissingSplitError):
        raise
    except DataError as error:
        raise DataError(f"Cannot apply dataset.{' and dataset.'.join(due)}: {error}") from None
    if "val_fraction" in due:
        due["val_groups"] = dataset.val_groups
    parts = (replace(p, applied_keys=(*p.applied_keys, *due.items())) for p in index.parts)
    return replace(index, parts=tuple(parts))


def _refuse_idle_groups(index: Index, dataset: DatasetSettings) -> None:
    groups = dataset.given("val_groups")
    if groups and not dataset.val_fraction:
        raise DataError(
            "The config sets dataset.val_groups, which has no effect without "
            "dataset.val_fraction. Set that too. If you call split() yourself, pass it groups."
        )
    for part in index.parts:
        applied = dict(part.applied_keys).get("val_groups", groups)
        if groups and applied != groups:
            raise DataError(
                f"dataset.val_groups is {groups}, but {index.origin} was split with {applied}. "
                "Give open_index() the same config."
            )


_OF_A_TASK = (Kind.NO_SHAPES, Kind.NO_OUTLINE, Kind.NO_ORIENTATION, Kind.NO_KEYPOINTS)


def with_needed_shapes(index: Index, dataset: DatasetSettings, is_training: bool) -> Index:
    """The index may have been opened with another config, and cut into tiles by hand."""
    task = dataset.shapes_for(is_training)
    if not task and index.tiling and dataset.tight_boxes:
        task = OUTLINES
    return with_tight_boxes(with_geometry(index, task), dataset.tight_boxes)


def with_outlines(index: Index) -> Index:
    return with_geometry(index, OUTLINES)


def with_geometry(index: Index, task: str) -> Index:
    if not task or all(part.request and part.request.task == task for part in index.parts):
        return index
    if task == OUTLINES and all(part.request.task for part in index.parts if part.request):
        return index  # The outlines are read for every task, and records always have theirs.
    if index.tiling:
        return relabel_tiles(index, partial(with_geometry, task=task))
    known = index.geometry or Geometry.empty(len(index.box_rows))
    notes = [note for note in index.notes if known.task == task or note.kind not in _OF_A_TASK]
    parts, pieces, places = [], [], []
    for number, part in enumerate(index.parts):
        images = np.flatnonzero(index.part_ids == number)
        places.append(positions_in_ragged(index.box_offsets, images))
        if part.request:
            dataset = part.request.dataset  # For poses, COCO has another file.
            dataset = replace(dataset, task=task) if task == "pose" else dataset
            request = part.request._replace(dataset=dataset, task=task)
            own = _read_again(index, images, number, request)
            if not own.geometry or not np.array_equal(own.box_rows, index.box_rows[places[-1]]):
                raise _mismatch(part.origin, task)
            parts.append(replace(part, request=request))
            pieces.append(own.geometry)
            notes += [note for note in own.notes if note.kind is not Kind.SHARED_IMAGES]
        else:
            parts.append(part)
            pieces.append(known.taken(places[-1]))
            notes += notes_on_lack(pieces[-1], task, part.origin)
            if task == "segment" != known.task:
                notes += notes_on_left_out(index, places[-1])
    joined = Geometry.joined([replace(piece, task=task) for piece in pieces])
    geometry = joined.taken(np.argsort(np.concatenate(places)))
    return replace(index, geometry=geometry, parts=tuple(parts), notes=tuple(dict.fromkeys(notes)))


def _read_again(index: Index, images: np.ndarray, number: int, request: PartRequest) -> Index:
    """Choose the same images and classes from a part as `index` has."""
    part, whole, rows = index.parts[number], read_part(request), index.part_rows[images]
    if whole.names != part.names or rows.max(initial=-1) >= len(whole):
        raise _mismatch(part.origin, request.task)
    return renumber_classes(take_images(whole, rows, ""), part.class_of, index.names)


def _mismatch(origin: str, task: str) -> DataError:
    return DataError(
        f"The index of {origin} was opened without the shapes for {task}, and those belong to "
        "other objects than it has. Give open_index() the loader's config, as in "
        "open_index(data, 'train', cfg)."
    )
