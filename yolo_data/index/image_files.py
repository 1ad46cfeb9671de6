"""Finding image files: under a folder, or in a list."""

from __future__ import annotations

import functools
import os
from typing import Iterator

from yolo_data.errors import DataError
from yolo_data.index.splits import SPLIT_NAMES
from yolo_data.textfiles import read_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not is_litter(name)


def is_litter(name: str) -> bool:
    """Tell the files and folders that operating systems, editors and archivers leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: str, _ancestors: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Walk a folder, through symbolic links but not round a loop of them."""
    real_path = os.path.realpath(folder)
    if real_path in _ancestors:
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not is_litter(entry.name)]
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.is_dir():
            yield from files_under(entry.path, (*_ancestors, real_path))
        else:
            yield entry


def images_at(path: str) -> list[str]:
    """Return the absolute paths of the images under a folder, or named by a list file."""
    if os.path.isdir(path):
        return [entry.path for entry in files_under(path) if is_image_name(entry.name)]
    return _listed_images(path)


def _listed_images(list_file: str) -> list[str]:
    home = os.path.dirname(list_file)

    @functools.lru_cache(maxsize=None)
    def existing_folders(written: str) -> list[str]:
        guesses = [os.path.join(home, tail) for tail in (written, *tails_of(written))]
        if not is_split_path(written):
            guesses.append(home)
        guesses.append(written)  # Darknet's lists are relative to the working folder.
        folders = list(dict.fromkeys(map(os.path.abspath, guesses)))
        return list(filter(os.path.isdir, folders)) or folders[:1]

    images = []
    for line in read_text(list_file).splitlines():
        written = line.strip().strip('"').replace("\\", "/")
        folder, name = os.path.split(os.path.expanduser(written))
        if not name or is_litter(name) or (written.startswith("#") and not is_image_name(name)):
            continue
        paths = [os.path.join(found, name) for found in existing_folders(folder)]
        images.append(next(filter(os.path.exists, paths), paths[0]) if paths[1:] else paths[0])
    return images


def tails_of(written: str) -> Iterator[str]:
    """Drop ever more leading folders from a path that may come from another machine.

    A split's name is never dropped, since the rest could then lead to another split's images.
    """
    parts = written.strip("/").split("/")
    for dropped in range(1, len(parts)):
        if parts[dropped - 1].lower() in SPLIT_NAMES:
            return
        yield "/".join(parts[dropped:])


def is_split_path(written: str) -> bool:
    return any(part in SPLIT_NAMES for part in written.lower().split("/"))
