"""Listing folders."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Iterator

from yolo_data.errors import DataError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_litter(name: str) -> bool:
    """Tell the files and folders that operating systems, editors and archivers leave behind."""
    return name[:1] == "." or name == "__MACOSX"


def names_in(folder: str) -> list[str]:
    """List a folder without its litter. One that does not exist is empty."""
    names = []
    with _listing(folder):
        names = os.listdir(folder)
    return [name for name in names if not is_litter(name)]


def split_listing(folder: str) -> tuple[list[str], list[str]]:
    """Do the same, but return the names of files and of folders apart."""
    files: list[str] = []
    folders: list[str] = []
    with _listing(folder):
        for entry in os.scandir(folder):
            if not is_litter(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    return files, folders


def files_under(folder: str, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Walk a folder, through symbolic links but not round a loop of them."""
    real_path, prefix = os.path.realpath(folder), os.path.join(folder, "")
    if real_path not in _ancestors:
        files, folders = split_listing(folder)
        yield from (prefix + name for name in files)
        for name in folders:
            yield from files_under(prefix + name, (*_ancestors, real_path))


@contextmanager
def _listing(folder: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None
