"""Pairing images with their YOLO label files."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from typing import Iterator

from yolo_data.errors import DataError
from yolo_data.index.image_files import is_image_name, is_litter
from yolo_data.index.notes import Kind, Note
from yolo_data.index.splits import SPLIT_NAMES

_IMAGE_FOLDER_NAMES = ("images", "jpegimages")
_NOT_LABELS = ("classes", "readme", "license", *SPLIT_NAMES)


@dataclass(frozen=True)
class Pairing:
    label_files: list[str | None]  # One for each image.
    folders: tuple[str, ...]  # Every folder that was looked in.
    notes: list[Note]


def pair_labels(images: list[str]) -> Pairing:
    """Find each image's label file. Folders are listed once, rather than files tried one by one."""
    places = [image.rpartition(os.sep) for image in images]
    image_folders = dict.fromkeys(folder for folder, _, _ in places)
    searched = {folder: list(_label_folders(folder or os.sep)) for folder in image_folders}
    labels_by_stem = {folder: _labels_in(searched[folder]) for folder in image_folders}
    label_files = [labels_by_stem[folder].get(_stem(name)) for folder, _, name in places]

    notes = []
    used = set()
    for label_file in filter(None, label_files):
        if label_file in used:
            notes.append(Note(Kind.SHARED_LABEL_FILE, label_file))
        used.add(label_file)
    for folder, labels in labels_by_stem.items():
        unused = {stem: file for stem, file in labels.items() if file not in used}
        if unused:  # A list may name only some of a folder's images. Their labels are no orphans.
            stems = {_stem(name) for name in _names_in(folder) if is_image_name(name)}
            notes += [
                Note(Kind.NO_IMAGE, file)
                for stem, file in sorted(unused.items())
                if stem not in stems and not _is_other_text(stem)
            ]
    return Pairing(label_files, tuple(dict.fromkeys(itertools.chain(*searched.values()))), notes)


def _label_folders(image_folder: str) -> Iterator[str]:
    """Swap each `images` in the path for `labels`, the last one first. Then look beside."""
    parts = image_folder.split(os.sep)
    for place in reversed(range(len(parts))):
        if parts[place].lower() in _IMAGE_FOLDER_NAMES:
            for labels in ("labels",) if parts[place].islower() else ("labels", "Labels"):
                yield os.sep.join([*parts[:place], labels, *parts[place + 1 :]])
    yield image_folder


def _labels_in(folders: list[str]) -> dict[str, str]:
    return {
        _stem(name): f"{folder}{os.sep}{name}"
        for folder in reversed(folders)  # So that the first folder has the last word.
        for name in _names_in(folder)
        if name.lower().endswith(".txt") and not is_litter(name)
    }


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _is_other_text(stem: str) -> bool:
    return stem.lower().split(".")[0] in _NOT_LABELS
