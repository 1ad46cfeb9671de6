"""Reading an LMDB database from any process, without writing to its folder."""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path
from typing import Any

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import MissingKeyError
from yolo_data.storage.paths import StrPath
from yolo_data.support.imports import import_extra

_META_PAGES = 2


class Database:
    """Opens on first use, and pickles as its path."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser().absolute()
        self._file = self.path / "data.mdb" if self.path.is_dir() else self.path
        if not self._file.is_file():
            raise DataError(f"There is no LMDB database at {self.path}.")
        import_extra("lmdb", "multimodal")
        self._handle: _Handle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path,)

    def __getitem__(self, key: str) -> bytes:
        lmdb = import_extra("lmdb", "multimodal")
        try:
            with self._environment(lmdb).begin() as transaction:
                value: bytes | None = transaction.get(key.encode())
        except lmdb.Error as error:
            raise DataError(f"Cannot read {key!r} in {self.path}: {error}.") from None
        if value is None:
            raise MissingKeyError(f"{key!r} is not in {self.path}.")
        return value

    def _environment(self, lmdb: Any) -> Any:
        with _LOCK:
            if self._handle is None:
                status = self._file.stat()
                self._handle = _HANDLES.setdefault((status.st_dev, status.st_ino), _Handle())
            if self._handle.environment is None:
                self._handle.environment = self._opened(lmdb)
            return self._handle.environment

    def _opened(self, lmdb: Any) -> Any:
        environment = lmdb.open(
            str(self.path), subdir=self.path.is_dir(), readonly=True, lock=False
        )
        # Only pages in use count, since a sound file may end before its last free ones.
        size, tree = self._file.stat().st_size, environment.stat()
        pages = _META_PAGES + sum(tree[f"{kind}_pages"] for kind in ("branch", "leaf", "overflow"))
        needed = pages * tree["psize"]
        if size < needed:  # Reading a mapped page past the end would kill the process.
            environment.close()
            raise DataError(
                f"{self._file} is cut short: it has {size} bytes, and its records take {needed}. "
                "Download or copy it again."
            )
        return environment


class _Handle:
    """LMDB lets a process open a file only once, so all who read the file share this."""

    environment: Any = None


_HANDLES: weakref.WeakValueDictionary[tuple[int, int], _Handle] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def _close_inherited() -> None:
    for handle in list(_HANDLES.values()):
        if handle.environment is not None:
            handle.environment.close()
            handle.environment = None
    _LOCK.release()


os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_close_inherited
)
