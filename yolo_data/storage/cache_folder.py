"""Where caches live."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Callable

from yolo_data.errors import DataError
from yolo_data.storage.private_folders import close_to_others, make_private_folder


def cache_folder(cache_path: str = "") -> Path:
    """Return a split's `cache_path`, else `$YOLO_DATA_CACHE`, else the user's cache folder."""
    chosen = cache_path or os.environ.get("YOLO_DATA_CACHE")
    if not chosen:
        folder = user_cache_folder() / "yolo_data"
        close_to_others(folder)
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
        with tempfile.TemporaryDirectory(".partial", dir=folder.parent) as scratch:
            partial = Path(scratch, "data")
            partial.mkdir()
            write(partial)
            partial.rename(folder)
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
