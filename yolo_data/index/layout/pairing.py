"""Pairing images with their label files, for formats that have one for each image."""

from __future__ import annotations

import itertools
import os
import unicodedata
from dataclasses import dataclass
from typing import Iterator, Sequence

from yolo_data.index.layout.folders import files_under, is_image_name, names_in
from yolo_data.index.layout.splits import split_of
from yolo_data.index.notes import Kind, Note

YOLO_FOLDER_NAMES = ("labels", "Labels")
_IMAGE_FOLDER_NAMES = ("images", "jpegimages")
_NOT_LABELS = ("classes", "readme", "license")


@dataclass(frozen=True)
class Pairing:
    label_files: list[str | None]  # One for each image.
    folders: tuple[str, ...]  # Every folder that was looked in.
    notes: list[Note]


def pair_labels(
    images: list[str], suffix: str, folder_names: Sequence[str], tops: Sequence[str] = ()
) -> Pairing:
    """Find each image's label file. Folders are listed once, rather than files tried one by one.

    `tops` are the places that the images were found under.
    """
    places = [image.rpartition(os.sep) for image in images]
    image_folders = dict.fromkeys(folder for folder, _, _ in places)
    searched = {folder: list(_label_folders(folder, folder_names)) for folder in image_folders}
    labels_by_stem = {folder: _labels_in(searched[folder], suffix) for folder in image_folders}
    label_files = [labels_by_stem[folder].get(stem_of(name)) for folder, _, name in places]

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
        for label_top in list(_label_folders(top, folder_names))[:-1]:
            strays = (file for file in sorted(files_under(label_top)) if file.endswith(suffix))
            notes += [
                Note(Kind.NO_IMAGE, file)
                for file in strays
                if os.path.dirname(file) not in folders
                and not _is_other_text(stem_of(os.path.basename(file)))
            ]
    return Pairing(label_files, tuple(folders), notes)


def label_paths(images: list[str]) -> list[str]:
    """Name each image's YOLO label file, or else the first place where it was looked for."""
    found = pair_labels(images, ".txt", YOLO_FOLDER_NAMES).label_files
    places = (image.rpartition(os.sep) for image in images)
    return [
        file or f"{next(_label_folders(folder, YOLO_FOLDER_NAMES))}{os.sep}{stem_of(name)}.txt"
        for file, (folder, _, name) in zip(found, places)
    ]


def stem_of(name: str) -> str:
    """Drop the last suffix, and compose accents, which macOS may have taken apart."""
    return unicodedata.normalize("NFC", name.rpartition(".")[0] or name)


def _label_folders(image_folder: str, folder_names: Sequence[str]) -> Iterator[str]:
    """Swap each `images` in the path, the last one first. Then look beside the images."""
    parts = image_folder.split(os.sep)
    for place in reversed(range(len(parts))):
        is_fiftyones = parts[place:] == ["data"]
        if is_fiftyones or parts[place].lower() in _IMAGE_FOLDER_NAMES:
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
    return stem.lower().split(".")[0] in _NOT_LABELS or bool(split_of(stem))
