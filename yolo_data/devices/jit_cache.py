"""Numba's cache on disk, changed so that a fault in it costs only the time to compile again."""

from __future__ import annotations

import pickle
import zlib
from contextlib import suppress
from typing import Any, Callable

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class TolerantCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises RuntimeError if there is no folder to write to."""
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import all that it can compile, and SciPy. That takes a third of
            # a second, and finished code needs only the functions that manage its memory.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # A damaged pickle can raise anything.
            with suppress(OSError):
                self.flush()  # Numba cannot save to a damaged index, so write an empty one.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # The disk is full, or the index is damaged beyond our reach.
            super().save_overload(signature, result)


class _CheckedFiles:
    """Stores each entry with its key and a checksum, since wrong machine code kills the process."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, entry: Any) -> None:
        content = dumps((key, entry))
        self._files.save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        checksum, content = self._files.load(key) or (None, b"")
        if checksum != zlib.crc32(content):
            return None
        # Numba writes the index first. If the disk then fills, it may lead to another key's file.
        saved_key, entry = pickle.loads(content)
        return entry if saved_key == key else None
