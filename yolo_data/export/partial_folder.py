"""The hidden folder in which an export is made, and removing those that killed exports left."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import socket
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence

from yolo_data.errors import DataError
from yolo_data.storage.paths import is_url, real_path
from yolo_data.support.log import inform

_VERSION = 1
_SUFFIX, _CONTENT = ".partial", "data"
_MARK = "yolo_data_export.lock"  # It says whose the folder is, and is locked while that one lives.
_NAME_LENGTH = 40


@contextmanager
def becoming(folder: Path, sources: Sequence[str]) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `folder` if the block ends without an error.

    `sources` are the folders that the export reads.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_remains(folder, [real_path(path) for path in sources if path and not is_url(path)])
    with tempfile.TemporaryDirectory(_SUFFIX, _prefix(folder), folder.parent) as scratch, open(
        Path(scratch, _MARK), "w"
    ) as mark:
        with suppress(OSError):  # Without a lock it stays blank, and is never taken for remains.
            fcntl.flock(mark, fcntl.LOCK_EX)
            json.dump({"version": _VERSION, "host": socket.gethostname(), "out": folder.name}, mark)
            mark.flush()
        content = Path(scratch, _CONTENT)
        content.mkdir()
        yield content
        if not Path(scratch, _MARK).exists():
            raise DataError(f"{scratch} was removed while the export was written. Export again.")
        content.rename(folder)  # It fails if another program has filled `folder` meanwhile.


def _prefix(folder: Path) -> str:
    return f".{folder.name[:_NAME_LENGTH]}."


def _remove_remains(folder: Path, sources: Sequence[Path]) -> None:
    for partial in sorted(folder.parent.glob(f".*{_SUFFIX}")):
        is_read = any(partial in (source, *source.parents) for source in sources)
        with suppress(OSError, ValueError, LookupError, TypeError):  # It is not ours, or it lives.
            if not is_read and not partial.is_symlink():
                _remove_if_dead(partial, folder)


def _remove_if_dead(partial: Path, folder: Path) -> None:
    names = set(os.listdir(partial))
    if names == {_CONTENT} and partial.name.startswith(_prefix(folder)):
        inform(f"An export by release 0.3.0 may have left {partial}. Remove it if that has ended.")
    if _MARK not in names or not names <= {_MARK, _CONTENT}:
        return
    with open(partial / _MARK, "r+") as mark:
        owner = json.load(mark)
        # Some network drives do not show one host's locks to another.
        is_known = owner["host"] == socket.gethostname() or owner["out"] == folder.name
        if owner["version"] != _VERSION or not is_known:
            return
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _CONTENT in names:
            shutil.rmtree(partial / _CONTENT)  # The mark goes last, in case of another kill.
    shutil.rmtree(partial)
    inform(f"Removed {partial}, which a killed export had left.")
