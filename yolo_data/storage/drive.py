"""Single attempts to read from a local or mounted drive. `Storage` adds the retries."""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple

from yolo_data.errors import DataError

# What may be found at a path. OTHER is a named pipe, a device or a socket.
MISSING, FILE, FOLDER, LOCKED_FOLDER, OTHER = "missing", "file", "folder", "locked", "other"
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_SPECIAL_FILES = {
    stat.S_IFIFO: "a named pipe",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
    stat.S_IFSOCK: "a socket",
}


class Names(NamedTuple):
    files: list[str]
    folders: list[str]
    others: list[str]  # Links, mostly. Only following one tells whether it leads to a folder.


def names_in(folder: str) -> Names:
    """List a folder, without its litter."""
    files: list[str] = []
    folders: list[str] = []
    others: list[str] = []
    for entry in os.scandir(folder):
        name = entry.name
        if name[0] == "." or name == "__MACOSX":  # Calling `is_litter` would take a third longer.
            continue
        if entry.is_file(follow_symlinks=False):
            files.append(name)
        elif entry.is_dir(follow_symlinks=False):
            folders.append(name)
        else:
            others.append(name)
    return Names(files, folders, others)


def is_litter(name: str) -> bool:
    """Tell the files and folders that operating systems, editors and archivers leave behind."""
    return name[:1] == "." or name == "__MACOSX"


def kind_of(path: str) -> str:
    mode = os.stat(path).st_mode
    if not stat.S_ISDIR(mode):
        return FILE if stat.S_ISREG(mode) else OTHER
    if os.access(path, os.R_OK):
        return FOLDER
    try:  # `access` also says no when the drive fails.
        os.close(os.open(path, _FLAGS))
    except PermissionError:
        return LOCKED_FOLDER
    return FOLDER


def read_whole(path: str, limit: int | None = None) -> bytes:
    descriptor, size = _open_file(path)
    try:
        if limit is not None and size > limit:
            raise too_large_error(path, size, limit)
        # One more byte is asked for, so the usual file needs no second call to find its end.
        content = os.read(descriptor, size + 1)
        if len(content) == size:
            return content
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return content + file.read()
    finally:
        os.close(descriptor)


def read_range(path: str, start: int, length: int) -> bytes:
    descriptor, _ = _open_file(path)
    try:
        content = os.pread(descriptor, length, start)
        while len(content) < length:
            more = os.pread(descriptor, length - len(content), start + len(content))
            if not more:
                break
            content += more
        return content
    finally:
        os.close(descriptor)


def too_large_error(path: str, size: int, limit: int) -> DataError:
    return DataError(f"{path} has {size} bytes, and such a file may have {limit}.")


def refuse_special_file(path: str) -> None:
    """Call this before a library opens a local path, since a named pipe would block it for ever."""
    try:
        kind = _SPECIAL_FILES.get(stat.S_IFMT(os.stat(path).st_mode))
    except (OSError, ValueError):  # The library then says what is wrong.
        return
    if kind:
        raise DataError(f"{path} is {kind}, and not a file. Name a file in its place.")


def _open_file(path: str) -> tuple[int, int]:
    """Return a descriptor and a size. Anything but a regular file raises a lasting error."""
    try:
        # A named pipe would block.
        descriptor = os.open(path, _FLAGS | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENODEV, errno.EOPNOTSUPP):  # As a socket gives.
            _require_regular(os.stat(path).st_mode)
        raise
    try:
        status = os.fstat(descriptor)
        _require_regular(status.st_mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, status.st_size


def _require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        kind = _SPECIAL_FILES.get(stat.S_IFMT(mode), "something else")
        raise OSError(errno.EINVAL, f"it is {kind}, and not a file")
