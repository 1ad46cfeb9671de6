"""Class names from files that hold one to a line."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.index.layout.folders import names_in
from yolo_data.index.layout.splits import split_of
from yolo_data.support import limits
from yolo_data.support.textfiles import read_text

_FILE_NAMES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")


def read_names(path: str) -> tuple[str, ...]:
    text = read_text(path, limits.LABEL_FILE_BYTES).rstrip()
    names = tuple(line.strip() for line in text.split("\n")) if text else ()
    if "" in names:
        raise DataError(
            f"{path}:{names.index('') + 1}: a blank line leaves the ids of the classes below it "
            "in doubt. Remove the line, or give it a name."
        )
    return names


def names_near(label_folders: Sequence[str], root: str) -> tuple[str, ...] | None:
    """Read the names in the label folders and above them, as far as `root`. They must agree."""
    folders = dict.fromkeys(map(Path, (*label_folders, root)))
    for folder in list(folders):
        folders.update(dict.fromkeys(up for up in folder.parents if Path(root) in up.parents))
    # Each split may have a list of its own, and the same id must mean the same class in all.
    for parent in (Path(root), Path(root, "labels")):
        for split in filter(split_of, names_in(str(parent))):
            folders.update(dict.fromkeys([parent / split, parent / split / "labels"]))
    paths = (os.path.join(folder, name) for folder in folders for name in _FILE_NAMES)
    lists = {path: read_names(path) for path in paths if os.path.isfile(path)}
    if not any(lists.values()):
        return None
    longest = max(lists, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if names != lists[longest][: len(names)]:  # labelImg adds names to a list as it goes.
            raise DataError(
                f"{longest} and {path} give different names to the same class ids. Make the "
                "labels agree, or state the names in a data.yaml."
            )
    return lists[longest]
