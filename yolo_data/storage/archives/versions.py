"""Which versions of an archive the cache holds, and which of them is the current one.

All names in `archives` start with a digest of an archive's path or URL, without its query:

    ARCHIVE-CONTENT.v2     The files of one version
    ARCHIVE-ADDRESS.json   The Record of one address. Queries may lead to different files.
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
from yolo_data.storage import files
from yolo_data.storage.archives import legacy
from yolo_data.storage.archives.holds import FOLDER_NAME, exclusive, remove_unless_held
from yolo_data.storage.paths import dataset_path, is_http, is_url, public_part
from yolo_data.support.fingerprint import digest

FORMAT_VERSION = 2
_PARTIAL = ".partial"
_HEADER_BYTES = 4096
# The parameters of links that S3, CloudFront, Google and Azure sign. None selects another file.
_SIGNATURE = re.compile(r"(?:x-amz-|x-goog-)?signature|sig", re.IGNORECASE)
_PART_OF_A_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|sv|st|se|sp|sr|spr|sk(?:oid|tid|t|e|s|v)",
    re.IGNORECASE,
)


class Record(NamedTuple):
    """What an address led to when it was last checked. It holds no password and no query."""

    origin: str
    folder: str  # Its name, as is the next.
    legacy_folder: str  # One that it led to in an earlier release, or nothing.
    fingerprint: str  # Empty if the server tells too little.
    checked_ns: int
    version: int = FORMAT_VERSION


class Versions:
    """The versions of one archive in one cache folder."""

    def __init__(self, archive: str, cache: Path) -> None:
        self.place = archive if is_http(archive) else dataset_path(archive)
        self.origin = public_part(self.place)
        self.home = cache / "archives"
        self._stem = digest(self.origin)[:24]
        self._record_file = self.home / f"{self._stem}-{digest(_unsigned(self.place))[:16]}.json"
        self.lock = self.home / f"{self._stem}.lock"
        self.partial = self.home / f"{self._stem}.v{FORMAT_VERSION}{_PARTIAL}"

    def record(self) -> Record | None:
        return _record_in(self._record_file)

    def kept(self) -> Path | None:
        """Return the folder that was current when the archive was last checked."""
        record = self.record()
        if record and (self.home / record.folder).is_dir():
            return self.home / record.folder
        if is_http(self.place) and not record:
            return legacy.folder_of(self.home, self.place)
        return None

    def with_fingerprint(self, fingerprint: str) -> Path | None:
        for record in self._records().values():
            if record.fingerprint == fingerprint and (self.home / record.folder).is_dir():
                return self.home / record.folder
        return legacy.folder_known_as(self.home, fingerprint)

    def folder_for(self, content_digest: str) -> Path:
        return self.home / f"{self._stem}-{content_digest[:16]}.v{FORMAT_VERSION}"

    def make_current(self, folder: Path, fingerprint: str) -> None:
        """Also remove the versions that no address leads to. One in use waits for a later call."""
        earlier = self.record()
        legacy_folder = earlier.legacy_folder if earlier else ""
        if is_legacy(folder):
            legacy_folder = folder.name
        record = Record(self.origin, folder.name, legacy_folder, fingerprint, time.time_ns())
        draft = self._record_file.with_suffix(".draft")
        draft.write_text(json.dumps(record._asdict()))
        draft.replace(self._record_file)
        for outdated in self._outdated():
            with suppress(OSError):
                remove_unless_held(outdated)
                _remove_caches_of(outdated)

    def remove_remains(self) -> None:
        """Remove what a kill has left. The caller must have the lock."""
        for remains in self._remains():
            shutil.rmtree(remains, ignore_errors=True)

    def folders(self) -> list[Path]:
        """List every version, but not those that only another query leads to. It asks no server."""
        found = [self.kept(), *self._outdated(), *self._remains()]
        if (record := self.record()) and record.legacy_folder:
            found.append(self.home / record.legacy_folder)
        if is_http(self.place):
            found.append(legacy.folder_of(self.home, self.place))
        elif not is_url(self.place):
            found.append(legacy.folder_of(self.home, self.place, *files.stamp_of(self.place)[:2]))
        return sorted({folder for folder in found if folder and folder.is_dir()})

    def _records(self) -> dict[Path, Record]:
        return _records_in(self.home, f"{self._stem}-")

    def _outdated(self) -> list[Path]:
        current = {record.folder for record in self._records().values()}
        folders = self.home.glob(f"{self._stem}-*.v{FORMAT_VERSION}")
        return [folder for folder in folders if folder.name not in current]

    def _remains(self) -> list[Path]:
        return list(self.home.glob(f"{self._stem}*{_PARTIAL}"))


def is_legacy(folder: Path) -> bool:
    return folder.suffix == legacy.SUFFIX


def all_folders(cache: Path) -> dict[Path, str]:
    """Return every unpacked or partial archive in a cache folder, with its origin if known."""
    home = cache / "archives"
    origins = {}
    for file, record in _records_in(home).items():
        origins[_stem_of(file)] = origins[record.legacy_folder] = record.origin
    return {
        folder: origins.get(_stem_of(folder)) or origins.get(folder.name, "")
        for folder in sorted(home.glob("*"))
        if FOLDER_NAME.fullmatch(folder.stem if folder.suffix == _PARTIAL else folder.name)
    }


def remove(folder: Path) -> None:
    """Remove one of `all_folders`. Raise BlockingIOError if it is being read or unpacked."""
    with exclusive(folder.with_name(f"{_stem_of(folder)}.lock"), wait=False):
        if folder.suffix == _PARTIAL:
            with suppress(FileNotFoundError):  # It may have gone with its folder.
                shutil.rmtree(folder)
            return
        remove_unless_held(folder)
        folder.with_suffix(legacy.ALIASES_SUFFIX).unlink(missing_ok=True)
        for file, record in _records_in(folder.parent).items():
            if record.folder == folder.name:
                file.unlink(missing_ok=True)


def _remove_caches_of(folder: Path) -> None:
    """The caches of labels and of pixels name their dataset's folder in their first bytes."""
    for pattern in ("index/*.v*.npy", "journals/*.v*.npy", "pixels/*.v*.pixels"):
        for file in folder.parent.parent.glob(pattern):
            with suppress(OSError):
                if f"/{folder.name}".encode() in files.read(str(file), 0, _HEADER_BYTES):
                    file.unlink()


def _stem_of(path: Path) -> str:
    return path.name[:24]


def _records_in(home: Path, start: str = "") -> dict[Path, Record]:
    records = {file: _record_in(file) for file in home.glob(f"{start}*.json")}
    return {file: record for file, record in records.items() if record}


def _record_in(file: Path) -> Record | None:
    try:
        record = Record(**json.loads(file.read_bytes()))
        is_sound = record.version == FORMAT_VERSION and FOLDER_NAME.fullmatch(record.folder)
        if record.legacy_folder and not FOLDER_NAME.fullmatch(record.legacy_folder):
            return None
    except (OSError, ValueError, TypeError):
        return None
    return record if is_sound else None


def _unsigned(place: str) -> object:
    """Return what stays the same when a link is signed afresh."""
    if not is_http(place):
        return place
    address = place.partition("#")[0]
    path, _, query = without_password(address).partition("?")
    parameters = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    if any(_SIGNATURE.fullmatch(name) for name, _ in parameters):
        parameters = [pair for pair in parameters if not _PART_OF_A_SIGNATURE.fullmatch(pair[0])]
    user = re.match(r"\w+://([^/:]*):[^/]*@", address)  # Users may be given different files.
    return path, parameters, user and user[1]
