"""Keeping other users out of the caches, which hold a private dataset's labels and pixels."""

from __future__ import annotations

import stat
from contextlib import suppress
from pathlib import Path

_OTHER_USERS = stat.S_IRWXG | stat.S_IRWXO


def make_private_folder(folder: Path) -> None:
    """A folder that exists keeps its permissions, so that its owner can choose to share it."""
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)


def close_to_others(folder: Path) -> None:
    with suppress(OSError):  # It is not there yet, or is read-only, or is another user's.
        mode = stat.S_IMODE(folder.stat().st_mode)
        if mode & _OTHER_USERS:
            folder.chmod(mode & ~_OTHER_USERS)
