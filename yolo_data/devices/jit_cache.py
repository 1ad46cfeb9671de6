"""Numba's cache on disk, changed so that a fault in it costs only the time to compile again."""

from __future__ import annotations

import pickle
import zlib
from contextlib import suppress
from typing import Any, Callable

from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from yolo_data.support.log import logger

_has_told = False


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _TolerantCache(function)
    except RuntimeError:  # Numba found no folder to write to, as in a read-only container.
        return _MissingCache()


def _tell_once(cause: str) -> None:
    global _has_told
    if not _has_told:
        _has_told = True
        logger.warning(
            "%s",
            f"The compiled loops cannot be kept, since {cause}. So every start compiles them "
            "again, which takes some seconds. Set NUMBA_CACHE_DIR to a folder that can be "
            "written and that outlasts the run, such as a mounted volume.",
        )


class _MissingCache(NullCache):
    """Numba asks it just before compiling, so a command that compiles nothing says nothing."""

    def load_overload(self, signature: Any, context: Any) -> None:
        _tell_once("neither the package's folder nor your cache folder can be written")


class _TolerantCache(FunctionCache):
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
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _tell_once(f"{self.cache_path} cannot be written ({error.strerror})")
        except Exception:  # The index is damaged beyond our reach.
            pass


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
