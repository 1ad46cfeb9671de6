"""Reading a split of one dataset or several, as the config chooses from it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Callable

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, warn
from yolo_data.index.cache import cached_scan
from yolo_data.index.choosing.classes import with_joined_classes
from yolo_data.index.chosen_by_keys import chosen_by_keys
from yolo_data.index.fast_start import Opened, opened_split
from yolo_data.index.formats.given_keys import LOCATING_KEYS, find_source
from yolo_data.index.geometry.drawn import reading_for
from yolo_data.index.lacking_shapes import notes_on_lack
from yolo_data.index.layout.folders import is_under
from yolo_data.index.layout.splits import SPLITS, MissingSplitError, split_of, split_word_in
from yolo_data.index.locating import (
    Data,
    cache_folder_of,
    dataset_splits,
    discovering,
    found_sources,
    paths_in,
    place_of,
)
from yolo_data.index.mixing import mix
from yolo_data.index.parts import PartRequest
from yolo_data.index.record import Index
from yolo_data.index.source import Source
from yolo_data.storage.files import (
    is_file,
)
from yolo_data.support.wording import quoted

WHOLE = ""
_PROBES = 100


def read_split(
    data: Data,
    split: str,
    dataset: DatasetSettings,
    inspect: Callable[[Index], None] = lambda index: None,
) -> Index:
    """Read a split even if nothing in it can be used, so that its notes can be shown.

    `inspect` sees each dataset as it was read, before it is mixed or cut down, and may refuse it.
    """
    side = split_of(split) if isinstance(split, str) and dataset.val_fraction else None
    for key in ("test.file", "test.annotation") if side == "val" else ():
        if dataset.given(key):
            raise DataError(
                f"dataset.val_fraction and dataset.{key} both say what val is. Keep one."
            )
    if isinstance(data, Index):
        index = data
        # An index of val or test is already what the key would make.
        side = side if all(part.role in ("train", "") for part in index.parts) else None
    else:
        indexes = _read_all(paths_in(data), "train" if side == "val" else split, dataset)
        for index in indexes:
            inspect(index)
        index = mix(indexes) if len(indexes) > 1 else indexes[0]
    is_train = isinstance(split, str) and split_of(split) == "train"
    return chosen_by_keys(index, side, is_train, dataset) if len(index) else index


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
            absences += [str(error)] * (name != "test")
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
    indexes, absences = [], {}
    for place, path in enumerate(paths):
        try:
            indexes.append(_read(path, split, dataset, is_alone=len(paths) == 1))
        except MissingSplitError as error:
            others = found_sources(path, split, dataset) if len(paths) > 1 else {}
            absences[place] = error
            indexes += [_read(path, other, dataset, is_alone=True) for other in list(others)[:1]]
    if len(absences) == len(paths):
        raise absences[0]
    for absence in absences.values() if split_of(split) != "test" else ():
        warn(f"{absence} It is left out of the mix's {split!r} split.")
    if absences:
        indexes = with_joined_classes(indexes)
    return [index for place, index in enumerate(indexes) if place not in absences]


def read_part(request: PartRequest) -> Index:
    place, split, dataset, task = request
    folder = cache_folder_of(split, dataset)

    def usual_route() -> Opened:
        source = find_source(place, split, dataset)
        find_dataset = partial(dataset_splits, place, dataset)
        cached = cached_scan(source, find_dataset, folder, dataset.trust_cache)
        role = _role(source, cached.stored.scanned.index) if source.is_whole else split_of(split)
        return Opened(cached, role or "")

    with discovering(dataset), reading_for(task):
        asked = (place, split, task, attrgetter(*LOCATING_KEYS)(dataset))
        index = opened_split(asked, folder, dataset.trust_cache, usual_route)
    notes = (*index.notes, *notes_on_lack(index.geometry, task, index.origin))
    return replace(index, parts=(replace(index.parts[0], request=request),), notes=notes)


def _read(path: str, split: str, dataset: DatasetSettings, is_alone: bool) -> Index:
    if not isinstance(split, str) or not split:
        raise DataError(f"split must be a name such as 'train' or 'val', not {quoted(split)}.")
    with discovering(dataset):
        place, task = place_of(path, split, dataset), dataset.shapes_for(split_of(split) == "train")
        index = read_part(PartRequest(place, split, dataset, task))
    # Alone, a dataset without splits serves any. In a mix or beside val_fraction, it is in use.
    if split_of(split) == "test" != index.parts[0].role and (dataset.val_fraction or not is_alone):
        raise MissingSplitError(f"{path} has no 'test' split.")
    return index


def _role(source: Source, index: Index) -> str:
    """Judge a dataset without splits by its images' folders or its name. The default is train."""
    above, place = os.path.dirname(source.root), source.places[0]

    def split_of_folder(folder: str) -> str | None:
        way = folder[len(above) :].split(os.sep) if is_under(folder, above) else []
        return next(filter(None, map(split_of, reversed(way))), None)

    probes = range(0, len(index), len(index) // _PROBES + 1)
    roles = {split_of_folder(os.path.dirname(index.path(image_id))) for image_id in probes}
    named = split_word_in(os.path.basename(place)) if is_file(place) else None
    # An annotation file says by itself which split it is. A list may name any split's images.
    if len(roles) == 1 and place not in index.label_places:
        named = roles.pop() or named
    return named or split_of_folder(place) or "train"
