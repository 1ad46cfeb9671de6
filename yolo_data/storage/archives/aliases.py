"""The other names of a downloaded archive: its fingerprint, and the digests of its other URLs.

They are listed in a file beside the archive's folder, and count only while that folder exists.
"""

from __future__ import annotations

from pathlib import Path

_SUFFIX = ".aliases"


def folder_known_as(alias: str, like: Path) -> Path | None:
    """Search the folders that lie beside `like`, and have its format version."""
    for folder in sorted(like.parent.glob(f"*{like.suffix}")):
        listing = folder.with_suffix(_SUFFIX)
        if listing.is_file() and alias.encode() in listing.read_bytes().split():
            return folder
    return None


def add_alias(folder: Path, alias: str) -> None:
    with open(folder.with_suffix(_SUFFIX), "a") as listing:
        listing.write(f"\n{alias}")  # The break comes first, in case a full disk cut the last line.


def forget_aliases(folder: Path) -> None:
    folder.with_suffix(_SUFFIX).unlink(missing_ok=True)
