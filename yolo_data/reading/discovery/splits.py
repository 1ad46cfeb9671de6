"""Sorting the folders and files of a dataset into splits, and picking the split that is wanted.

Every format picks with `find_split`. What it picks from depends on what its splits are made of:
`images_by_split`, `image_sets_by_split`, `annotations_by_split` or `containers_by_split`.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from typing import Dict, Iterable, Mapping, NamedTuple, Sequence, Tuple

from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.image_lists import IMAGE_SET_FOLDERS, is_image_list
from yolo_data.reading.discovery.names import (
    are_split_names,
    is_image_name,
    split_in_path,
    split_word_in,
)
from yolo_data.reading.discovery.roots import folder_of_images, images_subfolder
from yolo_data.reading.discovery.view import DatasetView, memoized
from yolo_data.support.wording import listed

PathsBySplit = Dict[str, Tuple[str, ...]]  # By the split's name, as the dataset spells it.
_MOST_LISTS = 100
_NUMBER_IN_SERIES = re.compile(r"[-_.]?[0-9]+(?:-of-[0-9]+.*)?\Z")


class MissingSplitError(DataError):
    """The dataset is sound, but lacks the split that was asked for."""


class Split(NamedTuple):
    name: str  # As the dataset spells it. It is empty if the dataset has no splits.
    paths: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        return not self.name


def find_split(
    wanted: str, by_split: Mapping[str, Sequence[str]], dataset: str, whole: Sequence[str] = ()
) -> Split:
    """Pick the split of exactly that name, or else the only one with another name for it.

    A dataset without splits gives the paths `whole`, if there are any. Messages name `dataset`.
    """
    if whole and not by_split:
        return Split("", tuple(whole))
    if wanted in by_split:
        return Split(wanted, tuple(by_split[wanted]))
    names = sorted(name for name in by_split if split_of(name) == (split_of(wanted) or wanted))
    if len(names) > 1:
        raise DataError(
            f"{dataset} has several {wanted!r} splits: {', '.join(names)}. Name one's path."
        )
    if not names:
        found = ", ".join(sorted(by_split)) or "none"
        raise MissingSplitError(f"{dataset} has no {wanted!r} split. Splits found: {found}.")
    return Split(names[0], tuple(by_split[names[0]]))


def images_by_split(view: DatasetView, folder: str, wanted: str) -> PathsBySplit:
    """Return the image folders or lists of each split.

    Those that only mention a split, as `Orchard-val` and `autosplit_val.txt` do, are searched for
    only if none is named exactly after the split that is wanted.
    """
    exact: PathsBySplit = {name: (path,) for name, path in exact_splits(view, folder).items()}
    found = set(map(split_of, exact))
    if split_of(wanted) in found:
        return exact

    def others_among(mentioned: PathsBySplit) -> PathsBySplit:
        others = {name: paths for name, paths in mentioned.items() if name not in found}
        paths = (path[len(folder) :] for paths in others.values() for path in paths)
        names = [name for path in paths for name in path.split(os.sep)]
        return others if found or are_split_names(names) else {}

    lists = others_among(_lists_mentioning_splits(view, folder))
    candidates = lists.get(split_of(wanted) or wanted, ())
    if len(candidates) > 1:  # They may be folds, or subsets of each other.
        raise DataError(
            f"Several lists could be the {wanted!r} split: {listed(candidates)}. Choose with "
            "dataset.train.file and dataset.test.file."
        )
    return {**exact, **(lists or others_among(_folders_mentioning_splits(view, folder)))}


def exact_splits(view: DatasetView, folder: str) -> dict[str, str]:
    """Find `images/<split>`, `<split>/images`, `<split>` or `<split>.txt` for each split."""
    paths: dict[str, str] = {}
    if images := images_subfolder(view, folder):
        paths.update(_split_folders(view, images))
    for name, path in _split_folders(view, folder).items():
        paths.setdefault(name, images_subfolder(view, path) or path)
    found, names = set(map(split_of, paths)), view.names_in(folder)
    for stem in sorted(name[:-4] for name in names if name.endswith(".txt")):
        if split_of(stem) in (None, *found):
            continue
        is_label = any(is_image_name(name) and name.rpartition(".")[0] == stem for name in names)
        if not is_label:
            paths[stem] = os.path.join(folder, f"{stem}.txt")
    return paths


def image_sets_by_split(view: DatasetView, folders: Sequence[str], wanted: str) -> PathsBySplit:
    """Find each split's lists of ids. Several years in one folder, as in VOCdevkit, go together."""
    sets: PathsBySplit = defaultdict(tuple)
    class_sets: PathsBySplit = defaultdict(tuple)  # Such as `dog_train.txt`.
    for folder in folders:
        if not folder.endswith(IMAGE_SET_FOLDERS):
            continue
        for name in sorted(name for name in view.names_in(folder) if name.endswith(".txt")):
            stem, path = name[:-4], os.path.join(folder, name)
            ending = stem.rpartition("_")[2]
            if split_of(stem) or stem in (wanted, "trainval"):
                sets[stem] += (path,)
            elif split_of(ending) or ending == "trainval":
                class_sets[ending] += (path,)
    sets = dict(sets or class_sets)
    if "trainval" in sets and {"train", "val"}.isdisjoint(map(split_of, sets)):
        sets["train"] = sets.pop("trainval")
    return sets


def annotations_by_split(folder: str, files: Sequence[str]) -> PathsBySplit:
    """Sort annotation files by the last name of a split in their paths. Others are left out."""
    paths = {file: os.path.splitext(file[len(folder) :])[0] for file in files}
    is_exact = not are_split_names(name for path in paths.values() for name in path.split(os.sep))
    by_split: PathsBySplit = defaultdict(tuple)
    for file, path in paths.items():
        if split := split_in_path(path, is_exact=is_exact):
            by_split[split] += (file,)
    return dict(by_split)


def containers_by_split(folder: str, files: Iterable[str]) -> PathsBySplit:
    """Sort shards or Parquet files into splits by their names and folders, as loose images are.

    Exact names come first. A name that only mentions a split counts where no other has that split,
    and only if the dataset has splits at all, so `train_station` and `crash_test` make none.
    """
    names = _without_common_stems({file: _names_in_path(file, folder) for file in files})
    stems = {path[-1] for path in names.values()}
    mentions_count = are_split_names(stem for stem in stems if not split_of(stem))
    exact: dict[str, list[str]] = defaultdict(list)
    mentioned: dict[str, list[str]] = defaultdict(list)
    for file, (*folders, stem) in names.items():
        by_stem = split_word_in(stem) if mentions_count else split_of(stem)
        if split := by_stem or next(filter(split_of, reversed(folders)), None):
            exact[split].append(file)
        elif split := split_in_path("/".join(names[file])):
            mentioned[split].append(file)
    if not exact and not are_split_names({name for path in names.values() for name in path}):
        return {}
    found = set(map(split_of, exact))
    by_split = {**exact, **{name: mentioned[name] for name in mentioned if name not in found}}
    train = by_split.get("train", [])
    if without_val := [file for file in train if "trainval" not in file[len(folder) :].lower()]:
        by_split["train"] = without_val
    return {name: tuple(split_files) for name, split_files in by_split.items()}


def _split_folders(view: DatasetView, parent: str) -> dict[str, str]:
    names = sorted(filter(split_of, view.listing(parent).folders))
    return {name: os.path.join(parent, name) for name in names}


@memoized
def _lists_mentioning_splits(view: DatasetView, top: str) -> PathsBySplit:
    lists: PathsBySplit = defaultdict(tuple)
    subfolders = (os.path.join(top, name) for name in sorted(view.listing(top).folders))
    for folder in filter(view.can_list, (top, *subfolders)):
        files = view.listing(folder).files
        names = [name for name in files if name.endswith((".txt", ".list"))]
        if len(names) > _MOST_LISTS:  # Most are labels, which have their images' names.
            if folder != top:
                continue
            image_stems = {name.rpartition(".")[0] for name in files if is_image_name(name)}
            names = [name for name in names if name[:-4] not in image_stems]
        for name in sorted(names):
            path = os.path.join(folder, name)
            if (split := split_word_in(name)) and is_image_list(view, path):
                lists[split] += (path,)
    return dict(lists)


@memoized
def _folders_mentioning_splits(view: DatasetView, top: str) -> PathsBySplit:
    """Take the uppermost folders that mention a split, if most of the images lie in them."""
    start = folder_of_images(view, top)
    image_counts: Counter[tuple[str, str]] = Counter()  # By split and folder.
    count_outside = 0
    for folder, files in view.walk(start, []):
        image_count = sum(map(is_image_name, files))
        path = start
        for name in folder[len(start) :].split(os.sep)[1:]:
            path += os.sep + name
            if split := split_word_in(name):
                image_counts[split, path] += image_count
                break
        else:
            if _has_labelled_images(files):  # The images in the folders may be a trainer's plots.
                return {}
            count_outside += image_count
    if count_outside >= sum(image_counts.values()):
        return {}
    by_split: PathsBySplit = defaultdict(tuple)
    for (split, path), image_count in image_counts.items():
        if image_count:
            by_split[split] += (folder_of_images(view, path),)
    return dict(by_split)


def _has_labelled_images(names: list[str]) -> bool:
    stems = {name.rpartition(".")[0] for name in names if name.endswith((".txt", ".xml", ".json"))}
    return any(name.rpartition(".")[0] in stems for name in filter(is_image_name, names))


def _names_in_path(file: str, folder: str) -> list[str]:
    """Return the folders that lead to a file, and then its name without its number and suffix."""
    *folders, name = file[len(folder) :].split(os.sep)
    return [*folders, _NUMBER_IN_SERIES.sub("", name.rpartition(".")[0])]


def _without_common_stems(names: dict[str, list[str]]) -> dict[str, list[str]]:
    """Where folders make splits, a name that all the files of one folder share says nothing.

    Hugging Face's `datasets` calls a lone split `train`, which gives `val/train-00000.parquet`.
    """
    if not are_split_names({name for path in names.values() for name in path[:-1]}):
        return names
    splits_by_folder = defaultdict(set)
    for *folders, stem in names.values():
        splits_by_folder[tuple(folders)].add(split_word_in(stem))
    telling_names = {}
    for file, (*folders, stem) in names.items():
        is_common = any(map(split_word_in, folders)) and len(splits_by_folder[tuple(folders)]) == 1
        telling_names[file] = [*folders, "" if is_common else stem]
    return telling_names
