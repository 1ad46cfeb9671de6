"""Reading a split of one dataset or several, as the config chooses from it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Callable

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, warn
from yolo_data.index.choosing.classes import with_joined_classes
from yolo_data.index.lacking_shapes import notes_on_lack
from yolo_data.index.missing_outlines import with_missing_outlines_settled
from yolo_data.index.mixing import joined_by_name, mix
from yolo_data.index.parts import PartRequest
from yolo_data.index.record import Index
from yolo_data.index.split_names import SPLITS, split_of
from yolo_data.reading.cache.fast_start import Opened, opened_split
from yolo_data.reading.cache.scans import cached_scan
from yolo_data.reading.chosen_by_keys import chosen_by_keys
from yolo_data.reading.discovery.splits import MissingSplitError
from yolo_data.reading.formats.given_keys import LOCATING_KEYS, find_source, has_given_file
from yolo_data.reading.locating import (
    Data,
    cache_folder_of,
    dataset_splits,
    discovering,
    found_sources,
    paths_in,
    place_of,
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
    place, split, dataset, task, _, is_called_val = request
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
        index = read_part(PartRequest(place, split, dataset, task, read_part, is_called_val))
    role = index.parts[0].role
    if role and not split_of(split):  # A split of any other name that was found has no role.
        raise MissingSplitError(f"{index.origin} has no {split!r} split. {_KNOWN_SPLITS}")
    # Alone, a dataset without splits serves as test. In a mix or beside val_fraction, it is in use.
    if split_of(split) == "test" and role != "test" and (dataset.val_fraction or not is_alone):
        raise MissingSplitError(f"{path} has no 'test' split.")
    return index
