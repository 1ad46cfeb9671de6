"""Splits that folders and lists only mention, as in `Orchard-val` or `autosplit_val.txt`."""

from __future__ import annotations

import os
from collections import Counter, defaultdict

from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import is_image_name, split_listing, walk
from yolo_data.reading.discovery.image_lists import is_image_list
from yolo_data.reading.discovery.splits import (
    are_split_names,
    split_places,
    split_word_in,
    whole_place,
)
from yolo_data.storage.files import (
    can_list,
)
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed

_MOST_LISTS = 100


def places_by_split(folder: str, split: str) -> dict[str, tuple[str, ...]]:
    """Return the folders or lists of each split. Exact names come first."""
    exact: dict[str, tuple[str, ...]] = {
        name: (place,) for name, place in split_places(folder).items()
    }
    found = set(map(split_of, exact))
    if split_of(split) in found:
        return exact
    for search in (_lists, _folders):
        loose = {name: places for name, places in search(folder).items() if name not in found}
        ways = [place[len(folder) :] for places in loose.values() for place in places]
        names = [part for way in ways for part in way.split(os.sep)]
        if loose and (found or are_split_names(names)):
            own = loose.get(split_of(split) or split, ())
            if search is _lists and len(own) > 1:  # They may be folds, or subsets of each other.
                raise DataError(
                    f"Several lists could be the {split!r} split: {listed(own)}. Choose with "
                    "dataset.train.file and dataset.test.file."
                )
            return {**exact, **loose}
    return exact


@remembered
def _lists(top: str) -> dict[str, tuple[str, ...]]:
    lists: dict[str, tuple[str, ...]] = defaultdict(tuple)
    inner = (os.path.join(top, name) for name in sorted(split_listing(top)[1]))
    for folder in filter(can_list, (top, *inner)):
        files = split_listing(folder)[0]
        names = [name for name in files if name.endswith((".txt", ".list"))]
        if len(names) > _MOST_LISTS:  # Most are labels, which have their images' names.
            stems = {name.rpartition(".")[0] for name in files if is_image_name(name)}
            names = [name for name in names if folder == top and name[:-4] not in stems]
        for name in sorted(names):
            path = os.path.join(folder, name)
            if (split := split_word_in(name)) and is_image_list(path):
                lists[split] += (path,)
    return dict(lists)


@remembered
def _folders(top: str) -> dict[str, tuple[str, ...]]:
    """Take the uppermost folders that mention a split, if the dataset's images lie in them."""
    start = whole_place(top)
    counts: Counter[tuple[str, str]] = Counter()
    for folder, names in walk(start, []):
        parts = folder[len(start) :].split(os.sep)
        depth = next((depth for depth, part in enumerate(parts) if split_word_in(part)), 0)
        if not depth and _has_labelled_images(names):  # The others may be a trainer's plots.
            return {}
        place = start + os.sep.join(parts[: depth + 1])
        counts[split_word_in(parts[depth]) or "", place] += sum(map(is_image_name, names))
    places: dict[str, tuple[str, ...]] = defaultdict(tuple)
    if counts.pop(("", start), 0) < sum(counts.values()):
        for split, place in +counts:
            places[split] += (whole_place(place),)
    return dict(places)


def _has_labelled_images(names: list[str]) -> bool:
    stems = {name.rpartition(".")[0] for name in names if name.endswith((".txt", ".xml", ".json"))}
    return any(name.rpartition(".")[0] in stems for name in filter(is_image_name, names))
