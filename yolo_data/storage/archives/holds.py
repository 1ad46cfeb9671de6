"""Locks that keep an unpacked archive in place for as long as anything reads it."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

FOLDER_NAME = re.compile(r"[0-9a-f]{24}(?:-[0-9a-f]{16})?\.v\d+")
_IN_A_FOLDER = re.compile(rf".*/archives/{FOLDER_NAME.pattern}(?=/|\Z)", re.S)


class Hold:
    """A shared lock on a folder. It ends with the last reference to it, or with the process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):  # Where no lock can be made, nothing can be removed either.
            if folder.is_dir():
                descriptor = os.open(_readers_lock(folder), os.O_RDONLY | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, (self.folder,)  # Another process takes a lock of its own.


def unpacked_folder_around(path: str) -> Path | None:
    """Return the unpacked archive that an absolute path lies in, in any cache folder."""
    match = _IN_A_FOLDER.match(path)
    return Path(match[0]) if match else None


def hold_on(path: str) -> Hold | None:
    folder = unpacked_folder_around(path)
    return Hold(folder) if folder else None


@contextmanager
def exclusive(lock: Path, *, wait: bool) -> Iterator[None]:
    """Without `wait`, raise BlockingIOError if the lock is taken."""
    with open(lock, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork would keep it past `close`.


def remove_unless_held(folder: Path) -> None:
    """Raise BlockingIOError if anything still reads the folder."""
    # It loses its name first, so that a kill cannot leave half a dataset under that name.
    remains = folder.with_name(f"{folder.name}.partial")
    with exclusive(_readers_lock(folder), wait=False):
        shutil.rmtree(remains, ignore_errors=True)
        folder.rename(remains)
        _readers_lock(folder).unlink()
    shutil.rmtree(remains)


def _readers_lock(folder: Path) -> Path:
    return folder.with_suffix(".readers.lock")
