"""Keeping each archive unpacked in the cache folder."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from yolo_data.errors import DataError
from yolo_data.storage.archives.download import download, is_url, public_part
from yolo_data.storage.archives.unpack import unpack

FORMAT_VERSION = 1
PATTERN = "archives/*.v[0-9]*"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(data: str) -> bool:
    return is_url(data) or (data.lower().endswith(_SUFFIXES) and os.path.isfile(data))


def unpacked(archive: str, cache: Path) -> str:
    """Return the folder of an archive's files, first downloading and unpacking it if need be."""
    folder = folder_for(archive, cache)
    try:
        if not folder.is_dir():
            _fill(folder, archive)
    except OSError as error:
        problem = error.strerror or error
        raise DataError(f"Cannot unpack {public_part(archive)} into {cache}: {problem}.") from None
    return str(folder)


def folder_for(archive: str, cache: Path) -> Path:
    """Return where an archive's files are kept, whether or not they are there yet."""
    identity: tuple[object, ...] = (archive,)
    if not is_url(archive):
        stat = os.stat(archive)
        identity = (os.path.abspath(archive), stat.st_size, stat.st_mtime_ns)
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]
    return cache / "archives" / f"{name}.v{FORMAT_VERSION}"


def _fill(folder: Path, archive: str) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = folder.with_name(f"{folder.name}.partial")
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # So that one rank does it, while the others wait.
        if folder.is_dir():
            return
        shutil.rmtree(partial, ignore_errors=True)  # What a kill left.
        try:
            (partial / "files").mkdir(parents=True)
            if is_url(archive):
                download(archive, partial / "archive")
            file = partial / "archive" if is_url(archive) else Path(archive)
            unpack(file, partial / "files", public_part(archive))
            (partial / "files").rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
