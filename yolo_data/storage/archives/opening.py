"""Opening an archive: checking whether it has changed, and unpacking it into the cache folder."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from yolo_data.errors import DataError, StorageError
from yolo_data.storage.archives.unpack import unpack
from yolo_data.storage.archives.versions import Versions
from yolo_data.storage.cache_folder import make_private_folder
from yolo_data.storage.files import (
    NO_STAMP,
    PIECE_BYTES,
    RangeFile,
    Storage,
    UnpackedArchives,
    watching,
)
from yolo_data.storage.locks import Hold, exclusive
from yolo_data.storage.paths import Link, is_http, is_url, public_part
from yolo_data.storage.stores import store_of
from yolo_data.support.atomic import written_atomically
from yolo_data.support.fingerprint import digest
from yolo_data.support.log import inform, logger

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SIGNATURES = (b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")  # A tar has none, but has zeros.
_HEAD_BYTES = 512
_SAMPLE_BYTES = 2**16
_CHECK_SECONDS = 10.0  # How long a server may stay silent while a kept copy could serve.


class PinnedUrl(str):
    """A dataset's URL for a command that opens it several times.

    If it leads to an archive, the first open checks that, and the others use the same version.
    """

    def __init__(self, url: str) -> None:
        self.archives: UnpackedArchives = {}


def is_archive(data: str, cache: Path, storage: Storage) -> bool:
    """Say whether a path or a URL that the user has named leads to a zip or a tar."""
    if not is_http(data) and not data.lower().endswith(_SUFFIXES):
        return False
    return _archive_at(data, cache, storage).is_archive()


def unpacked(archive: str, cache: Path, trust_cache: bool, storage: Storage) -> str:
    """Return the folder of an archive's files, first downloading and unpacking it if need be.

    With `trust_cache`, no server is asked whether a kept copy is still current.
    """
    holds = archive.archives if isinstance(archive, PinnedUrl) else storage.archives
    if (archive, cache) not in holds:
        try:
            holds[archive, cache] = _archive_at(archive, cache, storage).open(trust_cache)
        except OSError as error:
            raise DataError(
                f"Cannot unpack {public_part(archive)} into {cache}: {error.strerror or error}."
            ) from None
    return str(holds[archive, cache].folder)


def _archive_at(address: str, cache: Path, storage: Storage) -> _Archive:
    versions = Versions(address, cache)
    if is_http(versions.address):
        return _WebArchive(versions, storage)
    if is_url(versions.address):
        return _StoreArchive(versions, storage)
    return _LocalArchive(versions, storage)


class _Version(NamedTuple):
    folder: Path
    fingerprint: str


class _Archive(ABC):
    """One archive and its copies in the cache. A subclass knows how to check and fetch it."""

    is_remote = True  # A kept copy may then serve while the archive is out of reach.

    def __init__(self, versions: Versions, storage: Storage) -> None:
        self._versions, self._storage = versions, storage
        self._address, self._origin = versions.address, versions.origin

    @abstractmethod
    def is_archive(self) -> bool: ...

    @abstractmethod
    def _current_copy(self) -> Path | None:
        """Find the current version in the cache, without writing there."""

    @abstractmethod
    def _fetch_current(self) -> _Version:
        """Unpack the current version unless it is there. StorageError lets a kept copy serve."""

    def open(self, trust_cache: bool) -> Hold:
        versions = self._versions
        check_before_waiting = versions.last_check()
        with ExitStack() as stack:
            try:
                make_private_folder(versions.base_folder)
                # One rank does the work, while the others wait.
                stack.enter_context(exclusive(versions.lock, wait=True))
            except OSError:
                if folder := self._find_in_read_only_cache(trust_cache):
                    return Hold(folder)
                raise
            is_just_checked = versions.last_check() != check_before_waiting
            kept = versions.kept()
            if kept and self.is_remote and (trust_cache or is_just_checked):
                return Hold(kept)
            versions.remove_partial_folders()
            stack.callback(versions.remove_partial_folders)
            return self._update(kept)

    def _update(self, kept: Path | None) -> Hold:
        try:
            current = self._fetch_current()
        except StorageError as error:
            if not kept or not self.is_remote:
                raise
            _log_use_of_kept_copy(error)
            check = self._versions.last_check()
            current = _Version(kept, check.fingerprint if check else "")
        if kept and kept != current.folder:
            inform(f"{self._origin} was unpacked again, since it has changed.")
        hold = Hold(current.folder)
        with suppress(OSError):  # On a full disk, what is there can still be read.
            self._versions.make_current(*current)
        return hold

    def _find_in_read_only_cache(self, trust_cache: bool) -> Path | None:
        if not self.is_remote:
            return self._current_copy()
        kept = self._versions.kept()
        if trust_cache or not kept:
            return kept
        try:
            return self._current_copy()
        except StorageError as error:
            _log_use_of_kept_copy(error)
            return kept

    def _scratch_path(self, name: str) -> Path:
        self._versions.scratch_folder.mkdir(exist_ok=True)
        return self._versions.scratch_folder / name

    def _unpack(self, file: Path, folder: Path) -> None:
        with written_atomically(folder, self._scratch_path("files")) as draft:
            draft.mkdir()
            unpack(file, draft, self._origin)


class _LocalArchive(_Archive):
    is_remote = False

    def is_archive(self) -> bool:
        return self._storage.is_file(self._storage.reach(self._address))

    def _current_copy(self) -> Path | None:
        folder = self._versions.folder_for(self._fingerprint())
        return folder if folder.is_dir() else None

    def _fetch_current(self) -> _Version:
        fingerprint = self._fingerprint()
        folder = self._versions.folder_for(fingerprint)
        if not folder.is_dir():
            self._unpack(self._local_file(), folder)
        return _Version(folder, fingerprint)

    def _fingerprint(self) -> str:
        size, modified, _ = self._storage.stamp_of(self._address)
        # Some tools give every file one time. A zip or a gzip ends in checksums of its contents.
        head = self._storage.read(self._address, 0, _SAMPLE_BYTES)
        tail = self._storage.read(self._address, max(size - _SAMPLE_BYTES, 0), _SAMPLE_BYTES)
        return digest(size, modified, hashlib.sha256(head + tail).hexdigest())

    def _local_file(self) -> Path:
        return Path(self._address)


class _StoreArchive(_LocalArchive):
    """An archive in an object store, which is copied to the drive before it is unpacked."""

    is_remote = True

    def is_archive(self) -> bool:
        return bool(self._versions.kept()) or super().is_archive()  # The store may be out of reach.

    def _fingerprint(self) -> str:
        has_copy = bool(self._versions.kept())
        with watching(_CHECK_SECONDS) if has_copy else nullcontext(self._storage) as storage:
            stamp = storage.stamp_of(storage.reach(self._address))
        if stamp == NO_STAMP:
            raise StorageError(f"The archive {self._origin} was not found.")
        return digest(*stamp[:2])

    def _local_file(self) -> Path:
        file = self._scratch_path("archive")
        try:
            size = self._storage.stamp_of(self._address)[0]
            source = RangeFile(self._address, size, PIECE_BYTES, self._storage)
            with source, open(file, "wb") as copy:
                shutil.copyfileobj(source, copy, PIECE_BYTES)
        except StorageError as error:  # The kept copy is known to be outdated, and must not serve.
            raise DataError(str(error)) from None
        return file


class _WebArchive(_Archive):
    def is_archive(self) -> bool:
        """A web address need not have a suffix. Unless it is cached, its first bytes then tell."""
        link = Link(self._address)
        if link.lower().endswith(_SUFFIXES) or "?" in link or self._versions.kept():
            return True
        store, retrier = store_of(link), self._storage.retrier
        try:
            head = retrier.run(
                link, store.read, link, 0, _HEAD_BYTES, is_first=not store.has_worked
            )
        except OSError:
            return False
        return head.startswith(_SIGNATURES) or (b"\0" in head and not head.startswith(b"PAR1"))

    def _current_copy(self) -> Path | None:
        with tempfile.TemporaryDirectory() as scratch:
            fingerprint = self._download(Path(scratch, "archive"), is_only_a_check=True)
        if not fingerprint:
            return self._versions.kept()
        return self._versions.with_fingerprint(fingerprint)

    def _fetch_current(self) -> _Version:
        file = self._scratch_path("archive")
        fingerprint = self._download(file, is_only_a_check=False)
        if fingerprint and (folder := self._versions.with_fingerprint(fingerprint)):
            return _Version(folder, fingerprint)
        if self._versions.kept() and _is_a_page(file):
            raise StorageError(f"The server of {self._origin} sent a page in place of the archive.")
        folder = self._versions.folder_for(_digest_of(file))
        if not folder.is_dir():
            self._unpack(file, folder)
        elif not fingerprint:
            inform(
                f"The server of {self._origin} states no version, so the archive was downloaded "
                "again to compare it. Set dataset.trust_cache to use the kept copy without that."
            )
        return _Version(folder, fingerprint)

    def _download(self, file: Path, is_only_a_check: bool) -> str:
        from yolo_data.storage.archives.download import download  # Only a URL needs urllib3.

        def is_enough(fingerprint: str) -> bool:
            return is_only_a_check or self._versions.with_fingerprint(fingerprint) is not None

        check_seconds = _CHECK_SECONDS if self._versions.kept() else None
        return download(self._address, file, self._storage.retrier, is_enough, check_seconds)


def _is_a_page(file: Path) -> bool:
    """Some servers say with the status 200 that a link has expired, or that one must sign in."""
    with open(file, "rb") as stream:
        head = stream.read(_HEAD_BYTES)
    return head.lstrip().startswith((b"<", b"{")) and b"\0" not in head


def _digest_of(file: Path) -> str:
    hashed = hashlib.sha256()
    with open(file, "rb") as stream:
        while piece := stream.read(PIECE_BYTES):
            hashed.update(piece)
    return hashed.hexdigest()


def _log_use_of_kept_copy(error: StorageError) -> None:
    logger.warning("%s The copy of the archive that is in the cache is used instead.", error)
