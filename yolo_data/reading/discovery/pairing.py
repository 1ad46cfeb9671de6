"""Pairing images with their label files, for formats that have one for each image."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from dataclasses import dataclass
from typing import Callable, Iterator, NamedTuple, Sequence

from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import (
    files_under,
    is_image_name,
    is_under,
    names_in,
    plain_name,
    split_listing,
)
from yolo_data.reading.discovery.splits import IMAGE_FOLDER_NAMES, split_word_in, words_of
from yolo_data.storage.paths import normal, split_path
from yolo_data.support.remembering import remembered

_NOT_LABELS = ("classes", "readme", "license")
_LABEL_WORD = re.compile(
    r"(label|labeltxt|annotation|annot|ann|bbox|boxe|gt|txt|xml|json)s?|yolo|voc|v"
)


class LabelFiles(NamedTuple):
    """How a format keeps its label files."""

    suffix: str
    folder_names: Sequence[str]  # Each may stand for `images` in an image's path.
    fit: Callable[[Sequence[str]], bool]  # Whether some files of another folder have the format.


@dataclass(frozen=True)
class Pairing:
    label_files: list[str | None]  # One for each image.
    folders: tuple[str, ...]  # Every folder that was looked in.
    notes: list[Note]


def pair_labels(
    images: list[str], kept: LabelFiles, root: str, tops: Sequence[str] = ()
) -> Pairing:
    """Find each image's label file. Folders are listed once, rather than files tried one by one.

    `tops` are the places that the images were found under.
    """
    places = [image.rpartition(os.sep) for image in images]
    searched, labels_by_stem = {}, {}
    for folder in dict.fromkeys(folder for folder, _, _ in places):
        searched[folder], labels_by_stem[folder] = _labels_for(folder, kept, root)
    label_files = [labels_by_stem[folder].get(stem_of(name)) for folder, _, name in places]
    if None in label_files:
        label_files = _with_encoded_names(places, label_files, labels_by_stem)

    notes = []
    used = set()
    for label_file in filter(None, label_files):
        if label_file in used:
            notes.append(Note(Kind.SHARED_LABEL_FILE, label_file))
        used.add(label_file)
    for folder, labels in labels_by_stem.items():
        unused = {stem: file for stem, file in labels.items() if file not in used}
        if unused:  # A list may name only some of a folder's images. Their labels are no orphans.
            stems = {stem_of(name) for name in names_in(folder) if is_image_name(name)}
            notes += [
                Note(Kind.NO_IMAGE, file)
                for stem, file in sorted(unused.items())
                if stem not in stems and not _is_other_text(stem)
            ]
    folders = dict.fromkeys(itertools.chain(*searched.values()))
    for top in (top for top in tops if top not in searched):  # A subfolder may have only labels.
        for label_top in list(_label_folders(top, kept.folder_names))[:-1]:
            strays = (file for file in sorted(files_under(label_top)) if file.endswith(kept.suffix))
            notes += [
                Note(Kind.NO_IMAGE, file)
                for file in strays
                if os.path.dirname(file) not in folders
                and not _is_other_text(stem_of(os.path.basename(file)))
            ]
    return Pairing(label_files, tuple(folders), notes)


def label_paths(images: list[str], kept: LabelFiles, root: str) -> list[str]:
    """Name each image's label file, or else the first place where it was looked for."""
    found = pair_labels(images, kept, root).label_files
    places = (image.rpartition(os.sep) for image in images)
    return [
        file
        or os.path.join(
            next(_label_folders(folder, kept.folder_names)), stem_of(name) + kept.suffix
        )
        for file, (folder, _, name) in zip(found, places)
    ]


def is_label_folder_name(name: str) -> bool:
    words = [word.lower() for word in words_of(name) if not split_word_in(word)]
    return words not in ([], ["v"]) and all(map(_LABEL_WORD.fullmatch, words))


def stem_of(name: str) -> str:
    """Drop the last suffix, and compose accents, which macOS may have taken apart."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)


def _labels_for(image_folder: str, kept: LabelFiles, root: str) -> tuple[list[str], dict[str, str]]:
    """Return the folders that were looked in, and their label files by stem."""

    def has_pairs(labels: dict[str, str]) -> bool:
        images = filter(is_image_name, names_in(image_folder or os.sep))
        return bool(labels) and any(stem_of(name) in labels for name in images)

    usual = list(_label_folders(image_folder, kept.folder_names))
    labels = _labels_in(usual, kept.suffix)
    if has_pairs(labels):
        return usual, labels
    others = {
        folder: files
        for folder in _other_label_folders(image_folder, root)
        if has_pairs(files := _labels_in([folder], kept.suffix))
        and kept.fit(sorted(files.values()))
    }
    if len(others) != 1:  # Of two, such as labels_v1 and labels_v2, neither is the evident one.
        return usual, labels
    return [*usual, *others], {**others.popitem()[1], **labels}


def _other_label_folders(image_folder: str, root: str) -> Iterator[str]:
    """Swap one folder of the path for a sibling such as `Annotations` or `train_labels`."""
    way, rest = image_folder, ""
    yield from (os.path.join(way, name) for name in _label_folder_names(way, None))
    while root and way != root and is_under(way, root):
        way, name = split_path(way)
        for sibling in _label_folder_names(way, split_word_in(name)):
            yield normal(os.path.join(way, sibling, rest))
            for inner in _label_folder_names(os.path.join(way, sibling), None):  # From an archive.
                yield normal(os.path.join(way, sibling, inner, rest))
        rest = os.path.join(name, rest)
        if split_word_in(name):  # As with `train` and `labels/train`.
            for sibling in _label_folder_names(way, None):
                yield normal(os.path.join(way, sibling, rest))


@remembered
def _label_folder_names(parent: str, split: str | None) -> list[str]:
    names = filter(is_label_folder_name, split_listing(parent)[1])
    return sorted(name for name in names if split_word_in(name) == split)


def _with_encoded_names(
    places: list[tuple[str, str, str]],
    label_files: list[str | None],
    labels_by_stem: dict[str, dict[str, str]],
) -> list[str | None]:
    """Give the images without labels those whose names differ only by percent-encoding."""
    used = set(label_files)
    spare = {
        (folder, plain_name(stem)): file
        for folder, labels in labels_by_stem.items()
        for stem, file in labels.items()
        if file not in used
    }
    return [
        file or spare.get((folder, plain_name(stem_of(name))))
        for file, (folder, _, name) in zip(label_files, places)
    ]


def _label_folders(image_folder: str, folder_names: Sequence[str]) -> Iterator[str]:
    """Swap each `images` in the path, the last one first. Then look beside the images."""
    parts = image_folder.split(os.sep)
    for place in reversed(range(len(parts))):
        is_fiftyones = parts[place:] == ["data"]
        if is_fiftyones or parts[place].lower() in IMAGE_FOLDER_NAMES:
            for name in folder_names:
                yield os.sep.join([*parts[:place], name, *parts[place + 1 :]])
    yield image_folder or os.sep


def _labels_in(folders: list[str], suffix: str) -> dict[str, str]:
    return {
        stem_of(name): f"{folder}{os.sep}{name}"
        for folder in reversed(folders)  # So that the first folder has the last word.
        for name in names_in(folder)
        if name.lower().endswith(suffix)
    }


def _is_other_text(stem: str) -> bool:
    return stem.lower().split(".")[0] in _NOT_LABELS or bool(
        split_of(stem.rpartition("autosplit_")[2])
    )
