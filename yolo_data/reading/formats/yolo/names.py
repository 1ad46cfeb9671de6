"""Class names from files that hold one to a line."""

from __future__ import annotations

import os
from typing import Mapping, Sequence, Tuple

from yolo_data.errors import DataError
from yolo_data.reading.discovery.folders import is_under, split_listing
from yolo_data.reading.discovery.splits import split_word_in
from yolo_data.reading.formats.signatures import NAME_FILES
from yolo_data.storage.files import (
    is_file,
    read_text,
)
from yolo_data.storage.paths import normal, parents
from yolo_data.support import limits

Names = Tuple[str, ...]


def read_names(path: str) -> Names:
    text = read_text(path, limits.LABEL_FILE_BYTES).rstrip()
    names = tuple(line.strip() for line in text.split("\n")) if text else ()
    if "" in names:
        raise DataError(
            f"{path}:{names.index('') + 1}: a blank line leaves the ids of the classes below it "
            "in doubt. Remove the line, or give it a name."
        )
    return names


def name_files_near(label_folders: Sequence[str], root: str) -> list[str]:
    """Find the lists of names in the label folders and above them, as far as `root`."""
    folders = dict.fromkeys(map(normal, (*label_folders, root)))
    for folder in list(folders):
        folders.update(dict.fromkeys(up for up in parents(folder) if is_under(up, root)))
    # Each split may have a list of its own, and the same id must mean the same class in all.
    for parent in (root, os.path.join(root, "labels")):
        for split in filter(split_word_in, split_listing(parent)[1]):
            inner = os.path.join(parent, split)
            folders.update(dict.fromkeys([inner, os.path.join(inner, "labels")]))
    paths = (os.path.join(folder, name) for folder in folders for name in NAME_FILES)
    return list(filter(is_file, paths))


def agreed_names(name_files: Sequence[str]) -> Names | None:
    return longest_of(
        {path: read_names(path) for path in name_files}, "state the names in a data.yaml"
    )


def longest_of(lists: Mapping[str, Names], remedy: str) -> Names | None:
    """Return the longest of some files' lists, which must agree."""
    if not any(lists.values()):
        return None
    longest = max(lists, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if not agree(names, lists[longest]):
            raise DataError(
                f"{longest} and {path} give different names to the same class ids. Make the "
                f"labels agree, or {remedy}."
            )
    return lists[longest]


def agree(names: Names, others: Names) -> bool:
    return names[: len(others)] == others[: len(names)]  # labelImg adds names to a list as it goes.
