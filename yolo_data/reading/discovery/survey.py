"""A look through the upper folders of a dataset, from which the formats recognise their files."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from typing import NamedTuple

from yolo_data.reading.discovery.names import is_image_name, plain_name
from yolo_data.reading.discovery.view import DatasetView, memoized

_MAX_DEPTH, _MAX_FOLDERS = 4, 300  # Every known layout shows its format well within these.


class FileGroup(NamedTuple):
    """The files of one folder that have one suffix. Both lists hold sorted paths."""

    suffix: str  # In lower case.
    paired: list[str]  # Those with the name of some image of the dataset.
    unpaired: list[str]


class Survey(NamedTuple):
    folder: str
    folders: list[str]  # It and those below it, the shallowest first.
    image_folders: list[str]
    groups: list[FileGroup]

    def groups_with(self, suffixes: tuple[str, ...]) -> list[FileGroup]:
        return [group for group in self.groups if group.suffix in suffixes]

    def files_with(self, suffixes: tuple[str, ...]) -> list[str]:
        groups = self.groups_with(suffixes)
        return [file for group in groups for file in sorted(group.paired + group.unpaired)]


@memoized
def survey_of(view: DatasetView, top: str, suffixes: tuple[str, ...]) -> Survey:
    """Group the files that have one of `suffixes`. No file is opened."""
    folders, image_folders, image_stems = _upper_folders(view, top), [], set()
    label_stems: dict[tuple[str, str], list[str]] = {}  # By folder and suffix.
    for folder in filter(view.can_list, folders):
        stems_by_suffix = defaultdict(list)
        for name in view.listing(folder).files:
            stem, dot, suffix = name.rpartition(".")
            stems_by_suffix[dot + suffix].append(stem)
        if any(map(is_image_name, stems_by_suffix)):
            image_folders.append(folder)
        for suffix, stems in stems_by_suffix.items():
            if is_image_name(suffix):
                image_stems.update(stems)
            elif suffix.lower() in suffixes:
                label_stems[folder, suffix] = sorted(stems)

    groups = []
    for (folder, suffix), stems in label_stems.items():
        prefix, paired, unpaired = folder + os.sep, [], []
        for stem in stems:
            if stem in image_stems or ("%" in stem and plain_name(stem) in image_stems):
                paired.append(prefix + stem + suffix)
            else:
                unpaired.append(prefix + stem + suffix)
        groups.append(FileGroup(suffix.lower(), paired, sorted(unpaired)))
    return Survey(top, folders, image_folders, groups)


def _upper_folders(view: DatasetView, top: str) -> list[str]:
    folders: list[str] = []
    waiting = deque([(top, 0)])
    while waiting and len(folders) < _MAX_FOLDERS:
        folder, depth = waiting.popleft()
        folders.append(folder)
        if depth < _MAX_DEPTH and (folder == top or view.can_list(folder)):
            names = sorted(view.listing(folder).folders)
            waiting += [(os.path.join(folder, name), depth + 1) for name in names]
    return folders
