"""Keeping the current version of each archive unpacked in the cache folder."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from yolo_data.errors import DataError, StorageError
from yolo_data.storage import files
from yolo_data.storage.archives import legacy
from yolo_data.storage.archives.holds import Hold, exclusive
from yolo_data.storage.archives.unpack import unpack
from yolo_data.storage.archives.versions import Versions, is_legacy
from yolo_data.storage.cache_folder import make_private_folder
from yolo_data.storage.files import watching, with_retries
from yolo_data.storage.paths import Link, is_http, is_url, public_part
from yolo_data.storage.range_file import RangeFile
from yolo_data.storage.stores import store_of
from yolo_data.support.context import holding
from yolo_data.support.fingerprint import digest
from yolo_data.support.log import inform, logger

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SIGNATURES = (b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")  # A tar has none, but has zeros.
_HEAD_BYTES = 512
_SAMPLE_BYTES = 2**16
_CHECK_SECONDS = 10.0  # How long a server may stay silent while a kept copy could serve.

_OPENED: ContextVar[dict[tuple[str, Path], Hold] | None] = ContextVar("archives", default=None)


class _Version(NamedTuple):
    folder: Path
    fingerprint: str


def is_archive(data: str, cache: Path) -> bool:
    """A web address need not have a suffix. Unless it is cached, its first bytes then tell."""
    has_suffix = data.lower().endswith(_SUFFIXES)
    if not is_http(data):
        if not has_suffix:
            return False
        versions = Versions(data, cache)
        if is_url(versions.place) and versions.kept():  # Its store may be out of reach.
            return True
        return files.is_file(files.ambient().reach(data))
    if has_suffix or "?" in data or Versions(data, cache).kept():
        return True
    with suppress(OSError):
        head = with_retries(Link(data), store_of(data).read, Link(data), 0, _HEAD_BYTES)
        return head.startswith(_SIGNATURES) or (b"\0" in head and not head.startswith(b"PAR1"))
    return False


@contextmanager
def checking_once() -> Iterator[None]:
    """Until the outermost such block ends, each archive stays the version that it first was."""
    outer = _OPENED.get()
    with holding(_OPENED, {} if outer is None else outer):
        yield


def unpacked(archive: str, cache: Path, trust_cache: bool = False) -> str:
    """Return the folder of an archive's files, first downloading and unpacking it if need be.

    With `trust_cache`, no server is asked whether a kept copy is still current.
    """
    opened = _OPENED.get()
    holds = {} if opened is None else opened
    if (archive, cache) not in holds:
        try:
            holds[archive, cache] = _held(Versions(archive, cache), trust_cache)
        except OSError as error:
            raise DataError(
                f"Cannot unpack {public_part(archive)} into {cache}: {error.strerror or error}."
            ) from None
    return str(holds[archive, cache].folder)


def _held(versions: Versions, trust_cache: bool) -> Hold:
    record_before_waiting = versions.record()
    with ExitStack() as stack:
        try:
            make_private_folder(versions.home)
            # One rank does the work, while the others wait.
            stack.enter_context(exclusive(versions.lock, wait=True))
        except OSError:
            if folder := _found_without_writing(versions, trust_cache):
                return Hold(folder)
            raise
        record, kept = versions.record(), versions.kept()
        is_just_checked = record != record_before_waiting
        if kept and is_url(versions.place) and (trust_cache or is_just_checked):
            return Hold(kept)
        versions.remove_remains()
        stack.callback(versions.remove_remains)
        try:
            current = _downloaded(versions) if is_http(versions.place) else _from_file(versions)
        except StorageError as error:
            if not kept or not is_url(versions.place):
                raise
            _say_that_a_copy_is_used(error)
            current = _Version(kept, record.fingerprint if record else "")
        if kept and kept != current.folder:
            _say_that_it_has_changed(versions, kept)
        hold = Hold(current.folder)
        with suppress(OSError):  # On a full disk, what is there can still be read.
            versions.make_current(*current)
        return hold


def _found_without_writing(versions: Versions, trust_cache: bool) -> Path | None:
    """In a cache folder that is read-only, find the copy of an archive that has not changed."""
    kept = versions.kept()
    if is_url(versions.place) and (trust_cache or not kept):
        return kept
    try:
        if not is_http(versions.place):
            return _unpacked_file(versions, _fingerprint_of_file(versions))
        with tempfile.TemporaryDirectory() as scratch:
            fingerprint = _download(versions, Path(scratch, "archive"), is_only_a_check=True)
    except StorageError as error:
        if not is_url(versions.place):
            raise
        _say_that_a_copy_is_used(error)
        return kept
    return versions.with_fingerprint(fingerprint) if fingerprint else kept


def _downloaded(versions: Versions) -> _Version:
    versions.partial.mkdir()
    file = versions.partial / "archive"
    fingerprint = _download(versions, file, is_only_a_check=False)
    if fingerprint and (folder := versions.with_fingerprint(fingerprint)):
        return _Version(folder, fingerprint)
    if versions.kept() and _is_a_page(file):
        raise StorageError(f"The server of {versions.origin} sent a page in place of the archive.")
    folder = versions.folder_for(_digest_of(file))
    if not folder.is_dir():
        _unpack(versions, file, folder)
    elif not fingerprint:
        inform(
            f"The server of {versions.origin} states no version, so the archive was downloaded "
            "again to compare it. Set dataset.trust_cache to use the kept copy without that."
        )
    return _Version(folder, fingerprint)


def _is_a_page(file: Path) -> bool:
    """Some servers say with the status 200 that a link has expired, or that one must sign in."""
    head = files.read(str(file), 0, _HEAD_BYTES)
    return head.lstrip().startswith((b"<", b"{")) and b"\0" not in head


def _download(versions: Versions, file: Path, is_only_a_check: bool) -> str:
    from yolo_data.storage.archives.download import download  # Only a URL needs requests.

    def is_enough(fingerprint: str) -> bool:
        return is_only_a_check or versions.with_fingerprint(fingerprint) is not None

    check_seconds = _CHECK_SECONDS if versions.kept() else None
    return download(versions.place, file, is_enough, check_seconds) or ""


def _from_file(versions: Versions) -> _Version:
    """The file may be on a drive or in a store."""
    fingerprint = _fingerprint_of_file(versions)
    folder = _unpacked_file(versions, fingerprint)
    if folder is None:
        folder = versions.folder_for(fingerprint)
        versions.partial.mkdir()
        try:
            file = _local_copy(versions.place, versions.partial / "archive")
        except StorageError as error:  # The kept copy is known to be outdated, and must not serve.
            raise DataError(str(error)) from None
        _unpack(versions, file, folder)
    return _Version(folder, fingerprint)


def _fingerprint_of_file(versions: Versions) -> str:
    place = versions.place
    if is_url(place):
        with ExitStack() as stack:
            if versions.kept():
                stack.enter_context(watching(_CHECK_SECONDS))
            stamp = files.stamp_of(files.ambient().reach(place))
        if stamp == files.NO_STAMP:
            raise StorageError(f"The archive {versions.origin} was not found.")
        return digest(*stamp[:2])
    size, modified, _ = files.stamp_of(place)
    # Some tools give every file one time. A zip or a gzip ends in checksums of all that it holds.
    ends = [files.read(place, start, _SAMPLE_BYTES) for start in (0, max(size - _SAMPLE_BYTES, 0))]
    return digest(size, modified, hashlib.sha256(b"".join(ends)).hexdigest())


def _unpacked_file(versions: Versions, fingerprint: str) -> Path | None:
    if versions.folder_for(fingerprint).is_dir():
        return versions.folder_for(fingerprint)
    if versions.record():
        return versions.with_fingerprint(fingerprint)
    return legacy.folder_of(versions.home, versions.place, *files.stamp_of(versions.place)[:2])


def _local_copy(place: str, spare: Path) -> Path:
    if not is_url(place):
        return Path(place)
    source: Any
    with RangeFile(place, files.stamp_of(place)[0], files.PIECE_BYTES) as source, open(
        spare, "wb"
    ) as copy:
        shutil.copyfileobj(source, copy, files.PIECE_BYTES)
    return spare


def _unpack(versions: Versions, file: Path, folder: Path) -> None:
    """The folder appears whole or not at all."""
    draft = versions.partial / "files"
    draft.mkdir()
    unpack(file, draft, versions.origin)
    os.rename(draft, folder)


def _digest_of(file: Path) -> str:
    hashed = hashlib.sha256()
    with open(file, "rb") as stream:
        while piece := stream.read(files.PIECE_BYTES):
            hashed.update(piece)
    return hashed.hexdigest()


def _say_that_a_copy_is_used(error: StorageError) -> None:
    logger.warning("%s The copy of the archive that is in the cache is used instead.", error)


def _say_that_it_has_changed(versions: Versions, earlier: Path) -> None:
    message = f"{versions.origin} was unpacked again, since it has changed."
    if is_legacy(earlier):
        message = (
            f"{versions.origin} was unpacked again. Its earlier copy stays in {earlier}, since "
            "exports that release 0.3.0 made of it link to the images there."
        )
    inform(message)
