"""Keeping each archive unpacked in the cache folder."""

from __future__ import annotations

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from yolo_data.errors import DataError
from yolo_data.storage import files, remote
from yolo_data.storage.archives.aliases import add_alias, folder_known_as, forget_aliases
from yolo_data.storage.archives.unpack import unpack
from yolo_data.storage.paths import Link, dataset_path, is_http, is_url, public_part
from yolo_data.storage.range_file import RangeFile
from yolo_data.storage.retries import with_retries
from yolo_data.storage.stores import store_of
from yolo_data.support.fingerprint import digest

FORMAT_VERSION = 1
PATTERN = "archives/*.v[0-9]*"
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SIGNATURES = (b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")  # A tar has none, but has zeros.
_HEAD_BYTES = 512


def is_archive(data: str, *caches: Path) -> bool:
    """A web address need not have a suffix. Unless it is in a cache, its first bytes then tell."""
    has_suffix = data.lower().endswith(_SUFFIXES)
    if not is_http(data):
        return has_suffix and files.is_file(remote.reached(data))
    if has_suffix or "?" in data or any(folder_for(data, cache).is_dir() for cache in caches):
        return True
    with suppress(OSError):
        head = with_retries(Link(data), store_of(data).read, Link(data), 0, _HEAD_BYTES)
        return head.startswith(_SIGNATURES) or (b"\0" in head and not head.startswith(b"PAR1"))
    return False


def unpacked(archive: str, cache: Path) -> str:
    """Return the folder of an archive's files, first downloading and unpacking it if need be."""
    folder = folder_for(archive, cache)
    try:
        return str(folder if folder.is_dir() else _filled(archive, cache))
    except OSError as error:
        problem = error.strerror or error
        raise DataError(f"Cannot unpack {public_part(archive)} into {cache}: {problem}.") from None


def folder_for(archive: str, cache: Path) -> Path:
    """Return where an archive's files are kept, whether or not they are there yet."""
    folder = _own_folder(archive, cache)
    if is_http(archive) and not folder.is_dir():
        return folder_known_as(folder.stem, like=folder) or folder
    return folder


def _local_copy(archive: str, spare: Path) -> Path:
    place = dataset_path(archive)
    if not is_url(place):
        return Path(place)
    source: Any
    with RangeFile(place, files.stamp_of(place)[0], files.PIECE_BYTES) as source, open(
        spare, "wb"
    ) as copy:
        shutil.copyfileobj(source, copy, files.PIECE_BYTES)
    return spare


def _own_folder(archive: str, cache: Path) -> Path:
    identity: tuple[object, ...] = (archive,)
    if not is_http(archive):
        place = dataset_path(archive)
        identity = (place, *files.stamp_of(place)[:2])
    name = digest(*identity)[:24]
    return cache / "archives" / f"{name}.v{FORMAT_VERSION}"


def _filled(archive: str, cache: Path) -> Path:
    common = _own_folder(public_part(archive), cache)  # Each rank may sign the URL for itself.
    common.parent.mkdir(parents=True, exist_ok=True)
    partial = common.with_name(f"{common.name}.partial")
    with open(common.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # So that one rank does it, while the others wait.
        folder = folder_for(archive, cache)
        if folder.is_dir():
            return folder
        shutil.rmtree(partial, ignore_errors=True)  # What a kill left.
        try:
            (partial / "files").mkdir(parents=True)
            file = (
                partial / "archive"
                if is_http(archive)
                else _local_copy(archive, partial / "archive")
            )
            if is_http(archive) and (same := _download_unless_kept(archive, file, folder)):
                return same
            unpack(file, partial / "files", public_part(archive))
            (partial / "files").rename(folder)
            return folder
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _download_unless_kept(url: str, file: Path, folder: Path) -> Path | None:
    """Return the folder that holds the same archive from another URL, if there is one."""
    from yolo_data.storage.archives.download import download  # Only a URL needs requests.

    forget_aliases(folder)  # They name what it held before the cache was cleared.
    fingerprint = download(url, file, lambda found: folder_known_as(found, like=folder))
    if fingerprint is None:
        return None
    same = folder_known_as(fingerprint, like=folder)
    if same:
        add_alias(same, folder.stem)
    else:
        add_alias(folder, fingerprint)
    return same
