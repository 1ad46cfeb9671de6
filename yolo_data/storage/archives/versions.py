"""Which versions of an archive the cache holds, and which of them is the current one.

All names in `archives` start with a digest of an archive's path or URL, without its query:

    ARCHIVE-CONTENT.v2     The files of one version
    ARCHIVE-ADDRESS.json   The LastCheck of one address. Queries may lead to different files.
    ARCHIVE.lock           Held by the one process that checks, unpacks or removes any of them
"""

from __future__ import annotations

import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from yolo_data.redaction import without_password
from yolo_data.storage import drive
from yolo_data.storage.locks import Hold, exclusive, remove_unless_held
from yolo_data.storage.paths import dataset_path, is_http, public_part
from yolo_data.support.atomic import PARTIAL_SUFFIX, written_atomically
from yolo_data.support.fingerprint import digest

FORMAT_VERSION = 2
_FOLDER_NAME = re.compile(r"[0-9a-f]{24}(?:-[0-9a-f]{16})?\.v\d+")  # In any version of the format.
_IN_A_FOLDER = re.compile(rf".*/archives/{_FOLDER_NAME.pattern}(?=/|\Z)", re.S)
_ARCHIVE_ID_LENGTH = 24
_HEADER_BYTES = 4096
# The parameters of links that S3, CloudFront, Google and Azure sign. None selects another file.
_SIGNATURE = re.compile(r"(?:x-amz-|x-goog-)?signature|sig", re.IGNORECASE)
_PART_OF_A_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|sv|st|se|sp|sr|spr|sk(?:oid|tid|t|e|s|v)",
    re.IGNORECASE,
)


class LastCheck(NamedTuple):
    """What an address led to when it was last checked. It holds no password and no query."""

    origin: str
    folder: str  # Only its name.
    fingerprint: str  # Empty if the server tells too little.
    checked_ns: int
    version: int = FORMAT_VERSION


class Versions:
    """The versions of one archive in one cache folder. Nothing here asks a server."""

    def __init__(self, archive: str, cache: Path) -> None:
        self.address = archive if is_http(archive) else dataset_path(archive)
        self.origin = public_part(self.address)
        self.base_folder = cache / "archives"
        self._id = digest(self.origin)[:_ARCHIVE_ID_LENGTH]
        address_id = digest(_unsigned(self.address))[:16]
        self._check_file = self.base_folder / f"{self._id}-{address_id}.json"
        self.lock = self.base_folder / f"{self._id}.lock"
        self.scratch_folder = self.base_folder / f"{self._id}.v{FORMAT_VERSION}{PARTIAL_SUFFIX}"

    def last_check(self) -> LastCheck | None:
        return _read_check(self._check_file)

    def kept(self) -> Path | None:
        """Return the folder that was current when the archive was last checked."""
        check = self.last_check()
        if check and (self.base_folder / check.folder).is_dir():
            return self.base_folder / check.folder
        return None

    def with_fingerprint(self, fingerprint: str) -> Path | None:
        for check in self._checks():
            if check.fingerprint == fingerprint and (self.base_folder / check.folder).is_dir():
                return self.base_folder / check.folder
        return None

    def folder_for(self, content_digest: str) -> Path:
        return self.base_folder / f"{self._id}-{content_digest[:16]}.v{FORMAT_VERSION}"

    def make_current(self, folder: Path, fingerprint: str) -> None:
        """Record a check, and remove the versions that no address leads to and nobody reads."""
        check = LastCheck(self.origin, folder.name, fingerprint, time.time_ns())
        with written_atomically(self._check_file) as draft:
            draft.write_text(json.dumps(check._asdict()))
        for outdated in self._outdated():
            with suppress(OSError):
                remove_unless_held(outdated)
                _remove_caches_of(outdated)

    def remove_partial_folders(self) -> None:
        """Remove the scratch folder, and what a kill has left. The caller must have the lock."""
        for folder in self._partial_folders():
            shutil.rmtree(folder, ignore_errors=True)

    def folders(self) -> list[Path]:
        """List every version, but not those that only another query leads to."""
        found = [self.kept(), *self._outdated(), *self._partial_folders()]
        return sorted({folder for folder in found if folder and folder.is_dir()})

    def _checks(self) -> list[LastCheck]:
        return list(_checks_in(self.base_folder, f"{self._id}-").values())

    def _outdated(self) -> list[Path]:
        current = {check.folder for check in self._checks()}
        folders = self.base_folder.glob(f"{self._id}-*.v{FORMAT_VERSION}")
        return [folder for folder in folders if folder.name not in current]

    def _partial_folders(self) -> list[Path]:
        return list(self.base_folder.glob(f"{self._id}*{PARTIAL_SUFFIX}"))


def unpacked_folder_around(path: str) -> Path | None:
    """Return the unpacked archive that an absolute path lies in, in any cache folder."""
    match = _IN_A_FOLDER.match(path)
    return Path(match[0]) if match else None


def hold_on(path: str) -> Hold | None:
    """Keep the unpacked archive around a path in place. Return None for any other path."""
    folder = unpacked_folder_around(path)
    return Hold(folder) if folder else None


def is_legacy(folder: Path) -> bool:
    """Tell a folder that release 0.3.0 unpacked. The exports of that release link to its images."""
    return folder.suffix == ".v1"


def all_folders(cache: Path) -> dict[Path, str]:
    """Return every unpacked or partial archive in a cache folder, with its origin if known."""
    base_folder = cache / "archives"
    origins = {_archive_id(file): check.origin for file, check in _checks_in(base_folder).items()}
    return {
        folder: origins.get(_archive_id(folder), "")
        for folder in sorted(base_folder.glob("*"))
        if _FOLDER_NAME.fullmatch(folder.stem if folder.suffix == PARTIAL_SUFFIX else folder.name)
    }


def remove(folder: Path) -> None:
    """Remove one of `all_folders`. Raise BlockingIOError if it is being read or unpacked."""
    with exclusive(folder.with_name(f"{_archive_id(folder)}.lock"), wait=False):
        if folder.suffix == PARTIAL_SUFFIX:
            with suppress(FileNotFoundError):  # It may have gone with its folder.
                shutil.rmtree(folder)
            return
        remove_unless_held(folder)
        for file, check in _checks_in(folder.parent).items():
            if check.folder == folder.name:
                file.unlink(missing_ok=True)


def _remove_caches_of(folder: Path) -> None:
    """The caches of labels and of pixels name their dataset's folder in their first bytes."""
    for pattern in ("index/*.v*.npy", "journals/*.v*.npy", "pixels/*.v*.pixels"):
        for file in folder.parent.parent.glob(pattern):
            with suppress(OSError):
                if f"/{folder.name}".encode() in drive.read_range(str(file), 0, _HEADER_BYTES):
                    file.unlink()


def _archive_id(path: Path) -> str:
    return path.name[:_ARCHIVE_ID_LENGTH]


def _checks_in(base_folder: Path, prefix: str = "") -> dict[Path, LastCheck]:
    checks = {file: _read_check(file) for file in base_folder.glob(f"{prefix}*.json")}
    return {file: check for file, check in checks.items() if check}


def _read_check(file: Path) -> LastCheck | None:
    try:
        check = LastCheck(**json.loads(file.read_bytes()))
        is_sound = check.version == FORMAT_VERSION and _FOLDER_NAME.fullmatch(check.folder)
    except (OSError, ValueError, TypeError):
        return None
    return check if is_sound else None


def _unsigned(address: str) -> object:
    """Return what stays the same when a link is signed afresh."""
    if not is_http(address):
        return address
    address = address.partition("#")[0]
    path, _, query = without_password(address).partition("?")
    parameters = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    if any(_SIGNATURE.fullmatch(name) for name, _ in parameters):
        parameters = [pair for pair in parameters if not _PART_OF_A_SIGNATURE.fullmatch(pair[0])]
    user = re.match(r"\w+://([^/:]*):[^/]*@", address)  # Users may be given different files.
    return path, parameters, user and user[1]
