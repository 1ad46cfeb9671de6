"""Listing folders."""

from __future__ import annotations

import os
import unicodedata
from typing import Iterator
from urllib.parse import unquote

from yolo_data.errors import DataError, StorageError
from yolo_data.storage.files import (
    listing,
    real_path,
)
from yolo_data.support.remembering import remembered

_USUAL_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff")
_RARE_SUFFIXES = (".avif", ".jp2", ".j2k", ".gif", ".heic", ".heif")
IMAGE_SUFFIXES = _USUAL_SUFFIXES + _RARE_SUFFIXES


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def names_in(folder: str) -> list[str]:
    """List a folder without its litter. One that does not exist is empty."""
    files, folders = split_listing(folder)
    return files + folders


@remembered
def split_listing(folder: str) -> tuple[list[str], list[str]]:
    """Do the same, but return the names of files and of folders apart."""
    try:
        return listing(folder)
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def walk(
    folder: str, unreadable: list[str] | None = None, _ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder and its files' names, through symbolic links but not round a loop.

    A folder that cannot be listed is an error, unless there is a list to add it to.
    """
    real = real_path(folder)
    if real in _ancestors:
        return
    try:
        files, folders = split_listing(folder)
    except DataError as error:
        if unreadable is None or isinstance(error, StorageError):
            raise
        unreadable.append(folder)
        return
    yield folder, files
    for name in sorted(folders):
        yield from walk(os.path.join(folder, name), unreadable, (*_ancestors, real))


def files_under(top: str) -> Iterator[str]:
    for folder, names in walk(top):
        prefix = os.path.join(folder, "")
        yield from (prefix + name for name in names)


def images_under(top: str) -> Iterator[str]:
    """Pass over an original, such as a HEIC, beside the JPEG that it was converted to."""
    for folder, names in walk(top):
        prefix = os.path.join(folder, "")
        usual = [name for name in names if name.lower().endswith(_USUAL_SUFFIXES)]
        yield from (prefix + name for name in usual)
        if rare := [name for name in names if name.lower().endswith(_RARE_SUFFIXES)]:
            stems = {name.rpartition(".")[0] for name in usual}
            yield from (prefix + name for name in rare if name.rpartition(".")[0] not in stems)


def is_under(path: str, folder: str) -> bool:
    """Tell whether an absolute path is `folder`, or lies in it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def plain_name(name: str) -> str:
    """Undo percent-encoding and stray spaces, and compose the accents that macOS takes apart."""
    return unicodedata.normalize("NFC", unquote(name)).replace("\xa0", " ").strip()
