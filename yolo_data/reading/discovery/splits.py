"""The names that splits go by, and finding a split among the folders of a dataset."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import Iterable, Mapping, TypeVar

from yolo_data.errors import DataError
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import is_image_name, names_in
from yolo_data.storage.files import (
    is_file,
    is_folder,
)
from yolo_data.storage.paths import split_path

Place = TypeVar("Place")
IMAGE_FOLDER_NAMES = ("images", "jpegimages")
_MARKS_OF_A_DATASET = ("data.yaml", "obj.data", "obj.names", "classes.txt")
_LOOSE_WORDS = {
    "eval": "val",
    "trainval": "train",
    "trainset": "train",
    "valset": "val",
    "testset": "test",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Digits, punctuation and camelCase part them.


def words_of(name: str) -> list[str]:
    return _WORD.findall(name)


def split_word_in(name: str) -> str | None:
    """Return the split that a name such as `Orchard-DET-val` mentions, if it mentions only one."""
    splits = {_LOOSE_WORDS.get(word.lower()) or split_of(word) for word in words_of(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_on_way(relative_path: str) -> str | None:
    """Return the split that is mentioned by the last folder of a path that mentions any."""
    return next(filter(None, map(split_word_in, reversed(relative_path.split("/")))), None)


def are_split_names(names: Iterable[str]) -> bool:
    """Tell `DET-train` and `DET-test` from `train_station` and `crash_test`.

    They must include a train and a val, or differ in nothing but their splits.
    """
    splits_by_rest = defaultdict(set)
    for name in filter(split_word_in, names):
        rest = tuple(word.lower() for word in words_of(name) if not split_word_in(word))
        splits_by_rest[rest].add(split_word_in(name))
    groups = splits_by_rest.values()
    return any(len(splits) > 1 for splits in groups) or {"train", "val"} <= set().union(*groups)


def splits_of_ways(ways: Mapping[str, str]) -> dict[str, str]:
    """Give some files their splits, by their paths within the dataset. Others are left out."""
    parts = {file: os.path.splitext(way)[0].split(os.sep)[::-1] for file, way in ways.items()}
    is_loose = are_split_names(part for own in parts.values() for part in own)
    splits = {
        file: next(filter(None, map(split_word_in if is_loose else split_of, own)), "")
        for file, own in parts.items()
    }
    return {file: split for file, split in splits.items() if split}


class MissingSplitError(DataError):
    """The dataset is sound, but lacks the split that was asked for."""


def choose_split(split: str, places: Mapping[str, Place], owner: str) -> Place:
    """Pick from places by name: the exact name, else the split's only other name."""
    if split in places:
        return places[split]
    names = [name for name in places if split_of(name) == (split_of(split) or split)]
    if len(names) > 1:
        raise DataError(f"{owner} has several {split!r} splits: {_listed(names)}. Name one's path.")
    if not names:
        raise MissingSplitError(
            f"{owner} has no {split!r} split. Splits found: {_listed(places) or 'none'}."
        )
    return places[names[0]]


def split_places(folder: str) -> dict[str, str]:
    """Return the image folder or the list file of each split that is laid out in `folder`."""
    places: dict[str, str] = {}
    for parent in (*_image_folders(folder), folder):
        for name in sorted(filter(split_of, names_in(parent))):
            path = os.path.join(parent, name)
            if is_folder(path):
                places.setdefault(
                    name, (*_image_folders(path), path)[0] if parent == folder else path
                )
    found, names = set(map(split_of, places)), names_in(folder)
    for name in sorted(name for name in names if name.endswith(".txt")):
        stem = name[:-4]
        if split_of(stem) not in (None, *found):
            is_label = any(
                is_image_name(other) and other.rpartition(".")[0] == stem for other in names
            )
            if not is_label:
                places[stem] = os.path.join(folder, name)
    return places


def whole_place(folder: str) -> str:
    """Leave out masks and predictions that lie beside a dataset's `images` and its labels."""
    has_labels = any(name.lower() in ("labels", "annotations") for name in names_in(folder))
    return (*_image_folders(folder), folder)[0] if has_labels else folder


def dataset_root(folder: str) -> str:
    """Climb out of folders such as `images/train`, but not out of a dataset called `training`."""
    parent, name = split_path(folder)
    if is_file(os.path.join(folder, "data.yaml")):
        return folder
    if name.lower() in (*IMAGE_FOLDER_NAMES, "annotations"):
        return dataset_root(parent)
    if split_of(name):
        has_siblings = sum(bool(split_of(other)) for other in names_in(parent)) > 1
        if has_siblings or os.path.basename(parent).lower() == "images":
            return dataset_root(parent)
    return folder


def dataset_around(image_folder: str) -> str:
    """Guess the folder of the dataset that holds some images, which may lie a few levels down."""
    folder = image_folder
    for _ in range(3):
        parent, name = split_path(folder)
        if name.lower() in IMAGE_FOLDER_NAMES or dataset_root(folder) != folder:
            return dataset_root(folder)
        if split_of(name) and is_folder(os.path.join(parent, "annotations")):
            return parent
        if any(is_file(os.path.join(folder, mark)) for mark in _MARKS_OF_A_DATASET):
            return folder
        folder = parent
    return image_folder


def _image_folders(folder: str) -> list[str]:
    paths = (os.path.join(folder, name) for name in ("images", "Images", "JPEGImages"))
    return list(filter(is_folder, paths))[:1]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
