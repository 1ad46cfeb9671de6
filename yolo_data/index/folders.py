"""Listing folders."""

from __future__ import annotations

import os
from typing import Iterator

from yolo_data.errors import DataError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_litter(name: str) -> bool:
    """Tell the files and folders that operating systems, editors and archivers leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def entries_in(folder: str) -> list[os.DirEntry[str]]:
    """List a folder without its litter. One that does not exist is empty."""
    try:
        return [entry for entry in os.scandir(folder) if not is_litter(entry.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def names_in(folder: str) -> list[str]:
    return [entry.name for entry in entries_in(folder)]


def files_under(folder: str, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Walk a folder, through symbolic links but not round a loop of them."""
    real_path = os.path.realpath(folder)
    if real_path not in _ancestors:
        for entry in entries_in(folder):
            if entry.is_dir():
                yield from files_under(entry.path, (*_ancestors, real_path))
            else:
                yield entry.path
