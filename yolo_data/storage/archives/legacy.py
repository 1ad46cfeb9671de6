"""The folders that release 0.3.0 and earlier unpacked.

They still serve, and are never removed unasked, since exports of those releases link into them.
Beside such a folder, a file may list its other names: its fingerprint, and digests of other URLs.
"""

from __future__ import annotations

from pathlib import Path

from yolo_data.support.fingerprint import digest

SUFFIX = ".v1"
ALIASES_SUFFIX = ".aliases"


def folder_of(home: Path, *identity: object) -> Path | None:
    """The identity is a web address, or else a path with its file's size and time."""
    folder = home / f"{digest(*identity)[:24]}{SUFFIX}"
    return folder if folder.is_dir() else folder_known_as(home, folder.stem)


def folder_known_as(home: Path, alias: str) -> Path | None:
    for folder in sorted(home.glob(f"*{SUFFIX}")):
        listing = folder.with_suffix(ALIASES_SUFFIX)
        if listing.is_file() and alias.encode() in listing.read_bytes().split():
            return folder
    return None
