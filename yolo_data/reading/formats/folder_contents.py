"""A look through a dataset's upper folders, to see which formats of labels it has."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from typing import NamedTuple

from yolo_data.reading.discovery.folders import is_image_name, plain_name, split_listing
from yolo_data.reading.formats import coco
from yolo_data.reading.formats.signatures import (
    CONTAINER_FORMATS,
    CVAT,
    HUGGING_FACE,
    LABEL_SUFFIXES,
    LABELME,
    VOC,
    YOLO,
    Format,
    format_of,
    format_of_most,
)
from yolo_data.storage.files import (
    can_list,
)
from yolo_data.support.remembering import remembered

_MAX_DEPTH, _MAX_FOLDERS = 4, 300  # Every known layout shows its format well within these.
_MOST_DOCUMENTS = 100  # A folder with more files of one suffix has one for each image.


class FolderContents(NamedTuple):
    label_files: dict[Format, list[str]]  # Of a format with one for each image, those of a folder.
    folders: list[str]
    image_folders: list[str]
    containers: dict[Format, list[str]]  # Files that may hold both images and labels.


@remembered
def folder_contents(top: str) -> FolderContents:
    folders, image_folders, image_stems = _upper_folders(top), [], set()
    others: dict[tuple[str, str], list[str]] = defaultdict(list)  # Stems, by folder and suffix.
    for folder in folders:
        by_suffix = defaultdict(list)
        for name in split_listing(folder)[0] if can_list(folder) else ():
            stem, dot, suffix = name.rpartition(".")
            by_suffix[dot + suffix].append(stem)
        image_folders += [folder] * any(map(is_image_name, by_suffix))
        for suffix, stems in by_suffix.items():
            if is_image_name(suffix):
                image_stems.update(stems)
            elif suffix.lower() in LABEL_SUFFIXES:
                others[folder, suffix] = sorted(stems)

    label_files: dict[Format, list[str]] = defaultdict(list)
    containers: dict[Format, list[str]] = defaultdict(list)
    json_files = []
    for (folder, suffix), stems in others.items():
        prefix, suffix_kind = folder + os.sep, suffix.lower()
        if suffix_kind in CONTAINER_FORMATS:
            containers[CONTAINER_FORMATS[suffix_kind]] += [prefix + stem + suffix for stem in stems]
            continue
        paired = [
            prefix + stem + suffix
            for stem in stems
            if stem in image_stems or ("%" in stem and plain_name(stem) in image_stems)
        ]
        if paired and (found := _format_of_paired(paired, suffix_kind)):
            label_files.setdefault(found, paired)
        if len(paired) == len(stems):
            continue
        documents = sorted({prefix + stem + suffix for stem in stems}.difference(paired))
        if suffix_kind == ".json":
            json_files += documents
            if not image_folders and format_of_most(documents) == LABELME:
                label_files[Format("", "LabelMe JSON without the image files")] += documents
        elif suffix_kind != ".txt" and len(documents) <= _MOST_DOCUMENTS:
            for path in documents:
                if (found := format_of(path)) and (found in (CVAT, HUGGING_FACE) or not found.key):
                    label_files[found].append(path)
    for path in coco.annotation_files(json_files):
        label_files[coco.format_of_file(path)].append(path)
    return FolderContents(dict(label_files), folders, image_folders, dict(containers))


def _upper_folders(top: str) -> list[str]:
    folders: list[str] = []
    waiting = deque([(top, 0)])
    while waiting and len(folders) < _MAX_FOLDERS:
        folder, depth = waiting.popleft()
        folders.append(folder)
        if depth < _MAX_DEPTH and (folder == top or can_list(folder)):
            inner = sorted(split_listing(folder)[1])
            waiting += [(os.path.join(folder, name), depth + 1) for name in inner]
    return folders


def _format_of_paired(files: list[str], suffix: str) -> Format | None:
    """Files with their images' names are labels even if they are damaged, and then say so."""
    if suffix == ".xml":
        return VOC
    found = format_of_most(files)
    if suffix == ".txt":
        return found or YOLO
    return found if found and (found == LABELME or not found.key) else None
