"""A file object over `files.read`, for libraries that parse a file by seeking in it."""

from __future__ import annotations

import io
import os
from typing import Any

from yolo_data.errors import StorageError
from yolo_data.storage import files
from yolo_data.storage.retries import damage_error


class RangeFile(io.RawIOBase):
    """Use it in a `with` block, whose end raises any failure that a parser has swallowed."""

    def __init__(
        self, path: str, size: int, least_read: int, storage: files.Storage | None = None
    ) -> None:
        self._storage = storage or files.ambient()
        self.name, self._size, self._least_read = path, size, least_read
        self._position = self._held_from = 0
        self._held = b""
        self._failure: Exception | None = None

    def __exit__(self, *exception: Any) -> None:
        if self._failure:
            raise self._failure from None

    def readable(self) -> bool:
        return True

    seekable = readable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        if not self._held_from <= start <= stop <= self._held_from + len(self._held):
            self._hold(start, min(max(stop, start + self._least_read), self._size))
        self._position = stop
        return self._held[start - self._held_from : stop - self._held_from]

    def _hold(self, start: int, stop: int) -> None:
        try:
            content = b"".join(
                self._storage.read(
                    self.name, first, min(stop - first, files.PIECE_BYTES), is_known=True
                )
                for first in range(start, stop, files.PIECE_BYTES)
            )
            if len(content) < stop - start:
                raise damage_error("it has become shorter")
        except (OSError, StorageError) as error:
            self._failure = error
            raise
        self._held_from, self._held = start, content
