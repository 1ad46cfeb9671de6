"""The path that each image gets within its split of an export."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter, defaultdict
from typing import Sequence

from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import is_image_name, is_under
from yolo_data.reading.discovery.splits import IMAGE_FOLDER_NAMES, are_split_names, split_word_in
from yolo_data.storage.files import is_litter
from yolo_data.storage.paths import is_url, top_of

_LONGEST_NAME = 230  # In bytes. It leaves room for a number and a suffix.
_RESERVED_STEM = "classes"  # A label file of that name would be taken for a list of names.


def file_names(index: Index, is_packed: bool, is_whole: bool) -> list[str]:
    """Keep each image's subfolders and name, but number those whose label files would be one."""
    ways = _ways(index)
    folders = {way: [*filter(_is_subfolder, map(_plain, way))] for way in {w[:-1] for w in ways}}
    all_folders = {name for names in folders.values() for name in names}
    # In a dataset without splits, folders such as `DET-train` and `DET-val` would make some.
    hides_split_words = is_whole and are_split_names(all_folders)
    prefixes = {way: _prefix(names, hides_split_words) for way, names in folders.items()}

    names: list[str] = []
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for way in ways:
        name = way[-1] if is_image_name(way[-1]) else f"{way[-1]}.jpg"
        stem, _, suffix = name.rpartition(".")
        folder, slash, stem = (prefixes[way[:-1]] + (_plain(stem) or "image")).rpartition("/")
        if is_packed:
            stem = stem.replace(".", "_")  # WebDataset's key ends at the first dot.
        unique = first_choice = folder + slash + _shortened(stem)
        while _as_compared(unique) in taken or _is_reserved(unique):
            repeats[first_choice] += 1
            unique = f"{first_choice}_{repeats[first_choice] + 1}"
        taken.add(_as_compared(unique))
        names.append(f"{unique}.{suffix}")
    return names


def _ways(index: Index) -> list[tuple[str, ...]]:
    """Return each image's folders and name, from the folder that holds its split's images."""
    images, paths = ImageBytes(index), index.paths()
    ways: list[tuple[str, ...]] = [()] * len(index)
    groups: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for image_id, (path, part_id) in enumerate(zip(paths, index.part_ids.tolist())):
        container = getattr(images.container_of(image_id), "path", "")
        root = index.parts[part_id].root
        if container.lower().endswith(".parquet"):  # The folder in its path is a row's number.
            path, top = os.path.basename(path), "container"
        elif container:
            path, top = path[len(container) :], "container"
        elif root and is_under(path, root):
            path, top = path[len(root) :], "root"
        elif is_url(path):
            top = top_of(path)
        else:
            top = "drive" if os.path.isabs(path) else "records"
        ways[image_id] = tuple(filter(None, path.split("/")))
        groups[part_id, top].append(image_id)
    for (_, top), image_ids in groups.items():
        folders = [ways[image_id][:-1] for image_id in image_ids]
        shared = os.path.commonprefix(folders)  # noqa: RUF071  It compares whole names here.
        start = _layout_depth(shared) if top in ("root", "container") else len(shared)
        for image_id in image_ids:
            ways[image_id] = ways[image_id][start:]
    return ways


def _layout_depth(shared: Sequence[str]) -> int:
    """Count the folders up to the last one such as `images` or `train`."""
    for depth in range(len(shared), 0, -1):
        name = shared[depth - 1]
        if name.lower() in (*IMAGE_FOLDER_NAMES, "data") or split_word_in(name):
            return depth
    return 0


def _is_subfolder(name: str) -> bool:
    """Readers give a meaning to a folder called `images` or `val`, wherever it lies."""
    return bool(name) and name.lower() not in IMAGE_FOLDER_NAMES and not split_of(name)


def _prefix(folders: Sequence[str], hides_split_words: bool) -> str:
    """A folder that cannot stay one becomes the start of its files' names."""
    path, start = "", ""
    for name in folders:
        if is_litter(name) or is_image_name(name) or name.lower().endswith(".txt"):
            name = f"{name}_"  # It could not lie beside a file of that name, or would be hidden.
        if hides_split_words and split_word_in(name):
            start += f"{name}_"
        else:
            path += f"{_shortened(name)}/"
    return path + start


def _plain(name: str) -> str:
    return name.replace("\\", "_").lstrip(".~")


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > _LONGEST_NAME:
        name = name[:-1]
    return name


def _is_reserved(stem: str) -> bool:
    return stem.rpartition("/")[2].lower() == _RESERVED_STEM


def _as_compared(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()  # As macOS and Windows compare names.
