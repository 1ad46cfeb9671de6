"""The path that each image gets within its split of an export."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter, defaultdict
from typing import Sequence

from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.names import IMAGE_FOLDER_NAMES, is_image_name, is_under
from yolo_data.reading.discovery.splits import are_split_names, split_word_in
from yolo_data.storage.files import is_litter
from yolo_data.storage.paths import is_url, top_of

_LONGEST_NAME = 230  # In bytes. A number and a suffix may still be added.
_RESERVED_STEM = "classes"  # A label file of that name would be taken for a list of names.


def file_names(index: Index, is_packed: bool, is_whole: bool) -> list[str]:
    """Return each image's path in the export, which keeps its subfolders and its name.

    Images whose label files would have one name get a number.
    """
    relative_paths = _relative_paths(index)
    subfolders = {
        folders: [name for name in map(_sanitised, folders) if _is_subfolder(name)]
        for folders in {path[:-1] for path in relative_paths}
    }
    all_folders = {name for names in subfolders.values() for name in names}
    # In a dataset without splits, folders such as `DET-train` and `DET-val` would make some.
    hides_split_words = is_whole and are_split_names(all_folders)
    prefixes = {folders: _prefix(names, hides_split_words) for folders, names in subfolders.items()}

    names: list[str] = []
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for path in relative_paths:
        name = path[-1] if is_image_name(path[-1]) else f"{path[-1]}.jpg"
        stem, _, suffix = name.rpartition(".")
        folder, slash, stem = (prefixes[path[:-1]] + (_sanitised(stem) or "image")).rpartition("/")
        if is_packed:
            stem = stem.replace(".", "_")  # WebDataset's key ends at the first dot.
        unique = first_choice = folder + slash + _shortened(stem)
        while _as_compared(unique) in taken or _is_reserved(unique):
            repeats[first_choice] += 1
            unique = f"{first_choice}_{repeats[first_choice] + 1}"
        taken.add(_as_compared(unique))
        names.append(f"{unique}.{suffix}")
    return names


def _relative_paths(index: Index) -> list[tuple[str, ...]]:
    """Return each image's folders and name, from the folder that holds its split's images."""
    images, paths = ImageBytes(index), index.paths()
    relative_paths: list[tuple[str, ...]] = [()] * len(index)
    groups: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for image_id, (path, part_id) in enumerate(zip(paths, index.part_ids.tolist())):
        container = getattr(images.container_of(image_id), "path", "")
        root = index.parts[part_id].root
        if container.lower().endswith(".parquet"):  # The folder in its path is a row's number.
            path, base = os.path.basename(path), "container"
        elif container:
            path, base = path[len(container) :], "container"
        elif root and is_under(path, root):
            path, base = path[len(root) :], "root"
        elif is_url(path):
            base = top_of(path)
        else:
            base = "drive" if os.path.isabs(path) else "records"
        relative_paths[image_id] = tuple(filter(None, path.split("/")))
        groups[part_id, base].append(image_id)
    for (_, base), image_ids in groups.items():
        folders = [relative_paths[image_id][:-1] for image_id in image_ids]
        shared = os.path.commonprefix(folders)  # noqa: RUF071  It compares whole names here.
        start = _layout_depth(shared) if base in ("root", "container") else len(shared)
        for image_id in image_ids:
            relative_paths[image_id] = relative_paths[image_id][start:]
    return relative_paths


def _layout_depth(shared: Sequence[str]) -> int:
    """Count the folders up to the last one such as `images` or `train`."""
    for depth in range(len(shared), 0, -1):
        name = shared[depth - 1]
        if name.lower() in (*IMAGE_FOLDER_NAMES, "data") or split_word_in(name):
            return depth
    return 0


def _is_subfolder(name: str) -> bool:
    """Say whether to keep a folder. A reader would give a meaning to `images` or `val`."""
    return bool(name) and name.lower() not in IMAGE_FOLDER_NAMES and not split_of(name)


def _prefix(folders: Sequence[str], hides_split_words: bool) -> str:
    """Join folders into the start of a path.

    With `hides_split_words`, a folder that would name a split becomes part of the file's name.
    """
    path, start = "", ""
    for name in folders:
        if is_litter(name) or is_image_name(name) or name.lower().endswith(".txt"):
            name = f"{name}_"  # It could not lie beside a file of that name, or would be hidden.
        if hides_split_words and split_word_in(name):
            start += f"{name}_"
        else:
            path += f"{_shortened(name)}/"
    return path + start


def _sanitised(name: str) -> str:
    """Drop what would hide a name, or make it a path on Windows."""
    return name.replace("\\", "_").lstrip(".~")


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > _LONGEST_NAME:
        name = name[:-1]
    return name


def _is_reserved(stem: str) -> bool:
    return stem.rpartition("/")[2].lower() == _RESERVED_STEM


def _as_compared(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()  # As macOS and Windows compare names.
