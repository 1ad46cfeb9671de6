"""The hidden folder in which an export is made, and the removal of those left by killed exports."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Sequence

from yolo_data.errors import DataError
from yolo_data.storage.paths import is_url, real_path
from yolo_data.support.atomic import PARTIAL_SUFFIX, written_atomically
from yolo_data.support.log import inform

_VERSION = 1
_CONTENT = "data"
_LOCK_FILE = "yolo_data_export.lock"  # It names the export, which locks it while it is running.
_NAME_LENGTH = 40


@contextmanager
def partial_folder_for(folder: Path, sources: Sequence[str]) -> Iterator[Path]:
    """Give an empty folder, which is renamed to `folder` if the block ends without an error.

    The renaming fails if another program has filled `folder` meanwhile. `sources` are the folders
    that the export reads, which are never removed.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder, [real_path(path) for path in sources if path and not is_url(path)])
    with ExitStack() as stack:
        prefix = f".{folder.name[:_NAME_LENGTH]}."
        partial = stack.enter_context(TemporaryDirectory(PARTIAL_SUFFIX, prefix, folder.parent))
        lock_path = Path(partial, _LOCK_FILE)
        lock_file = stack.enter_context(open(lock_path, "w"))
        with suppress(OSError):  # Without a lock the file stays blank, so no export removes it.
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            owner = {"version": _VERSION, "host": socket.gethostname(), "out": folder.name}
            json.dump(owner, lock_file)
            lock_file.flush()
        content = stack.enter_context(written_atomically(folder, draft=Path(partial, _CONTENT)))
        content.mkdir()
        yield content
        if not lock_path.exists():
            raise DataError(f"{partial} was removed while the export was written. Export again.")


def _remove_abandoned(folder: Path, sources: Sequence[Path]) -> None:
    for partial in sorted(folder.parent.glob(f".*{PARTIAL_SUFFIX}")):
        is_read = any(partial in (source, *source.parents) for source in sources)
        with suppress(OSError, ValueError, LookupError, TypeError):  # Not ours, or still locked.
            if not is_read and not partial.is_symlink():
                _remove_if_abandoned(partial, folder)


def _remove_if_abandoned(partial: Path, folder: Path) -> None:
    names = set(os.listdir(partial))

    if _LOCK_FILE not in names or not names <= {_LOCK_FILE, _CONTENT}:
        return
    with open(partial / _LOCK_FILE, "r+") as lock_file:
        owner = json.load(lock_file)
        # Some network drives do not show one host's locks to another.
        is_known = owner["host"] == socket.gethostname() or owner["out"] == folder.name
        if owner["version"] != _VERSION or not is_known:
            return
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _CONTENT in names:
            shutil.rmtree(partial / _CONTENT)  # The lock file goes last, in case of another kill.
    shutil.rmtree(partial)
    inform(f"Removed {partial}, which a killed export had left.")
