"""The cache folder: where it is, keeping it private, and filling a folder in it once."""

from __future__ import annotations

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Callable

from yolo_data.errors import DataError
from yolo_data.support.atomic import written_atomically

_OTHER_USERS = stat.S_IRWXG | stat.S_IRWXO


def cache_folder(cache_path: str = "") -> Path:
    """Return a split's `cache_path`, else `$YOLO_DATA_CACHE`, else the user's cache folder."""
    chosen = cache_path or os.environ.get("YOLO_DATA_CACHE")
    if not chosen:
        folder = user_cache_folder() / "yolo_data"
        _close_to_others(folder)
        return folder
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def user_cache_folder() -> Path:
    platform_default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("XDG_CACHE_HOME") or platform_default
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def written_once(name: str, write: Callable[[Path], object], needed_file: str = "") -> Path:
    """Return a folder in the cache, which appears once `write` has filled it.

    A folder that has lost its `needed_file` is written again.
    """
    folder = cache_folder() / name
    try:
        if folder.is_dir():
            if (folder / needed_file).exists():
                return folder
            shutil.rmtree(folder, ignore_errors=True)
        make_private_folder(folder.parent)
        with written_atomically(folder) as draft:
            draft.mkdir()
            write(draft)
    except OSError as error:
        if not os.path.exists(folder / needed_file):  # Else another process was faster.
            raise DataError(
                f"Cannot write in {folder.parent}: {error.strerror}. "
                "Set YOLO_DATA_CACHE to a folder that can be written."
            ) from None
    return folder


def disk_bytes(file: Path) -> int:
    """Return what a file really takes, which for a sparse one is less than its size."""
    return file.lstat().st_blocks * 512


def make_private_folder(folder: Path) -> None:
    """Make a folder that other users cannot open, since caches hold labels and pixels.

    A folder that exists keeps its permissions, so that its owner can choose to share it.
    """
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)


def _close_to_others(folder: Path) -> None:
    with suppress(OSError):  # It is not there yet, or is read-only, or is another user's.
        mode = stat.S_IMODE(folder.stat().st_mode)
        if mode & _OTHER_USERS:
            folder.chmod(mode & ~_OTHER_USERS)
