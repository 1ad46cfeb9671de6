"""Telling whether files have changed. A file's stamp is its size and its two times."""

from __future__ import annotations

import ctypes
import hashlib
import os
import secrets
import time
from functools import partial
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.storage.files import Storage
from yolo_data.storage.paths import is_url
from yolo_data.storage.stores.protocol import stamp_from_version
from yolo_data.support.parallel import map_with_progress

_CLOCK_TICK_SECONDS = 0.02  # File times come from a coarse clock.
_LEAST_COMPILED_BYTES = 4_000_000  # Of paths. Fewer take less time than loading the loop does.
_CHUNK_BYTES = 2**14
_TITLE = "Checking files"
_NO_VERSIONS = [stamp_from_version(0, version)[1] for version in (None, "")]


def pack_paths(paths: Sequence[str]) -> np.ndarray:
    """Join paths into one array of bytes, with a zero after each."""
    return np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)


def unpack_paths(paths: np.ndarray) -> list[str]:
    return os.fsdecode(paths.tobytes()).split("\0")[:-1]


class Stamps:
    """The stamps of some files. Take them before reading the files, so that no edit is missed."""

    def __init__(self, paths: np.ndarray, storage: Storage) -> None:
        """`paths` come from `pack_paths`."""
        self.paths, self.storage = paths, storage
        chunks = _take_stamps(paths, storage)
        self.values = np.concatenate([np.empty((0, 3), np.int64), *chunks])  # (n, 3), as Stamp
        self.digest = hashlib.sha256(self.values.ravel().data).hexdigest()
        self.last_change = self.values[:, 2].max(initial=0) / 1e9
        # An edit within the tick of the last one would keep its time, so let that tick pass.
        if abs(time.time() - self.last_change) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)

    @property
    def sizes(self) -> list[int]:
        return list(self.values[:, 0].tolist())

    @property
    def files(self) -> StampedFiles:
        return StampedFiles(self.paths, self.digest)


class StampedFiles(NamedTuple):
    """Some files, and the digest that their stamps once had."""

    paths: np.ndarray  # From `pack_paths`.
    digest: str

    def are_unchanged(self, storage: Storage) -> bool:
        digest = hashlib.sha256()  # Chunk by chunk, so that the stamps are never all in memory.
        for chunk in _take_stamps(self.paths, storage):
            digest.update(chunk.ravel().data)
        return digest.hexdigest() == self.digest


def _take_stamps(paths: np.ndarray, storage: Storage) -> Iterator[np.ndarray]:
    """Yield (n, 3) stamps in chunks. Very many local files go through a compiled loop."""
    is_local = not is_url(os.fsdecode(paths[:100].tobytes()))
    if len(paths) >= _LEAST_COMPILED_BYTES and is_local and hasattr(ctypes.CDLL(None), "statx"):
        stamp_chunk = partial(_stamp_chunk, paths, storage)
        starts = range(0, len(paths), _CHUNK_BYTES)
        yield from map_with_progress(stamp_chunk, starts, _TITLE, unit=" groups")
    else:
        files = unpack_paths(paths)
        found = map_with_progress(storage.stamp_of, files, _TITLE, holds_gil=True, unit=" files")
        stamps = np.array(list(found), np.int64).reshape(-1, 3)
        # If a store tells no version, a file may have changed at any time. No cache may match it.
        stamps[np.isin(stamps[:, 1], _NO_VERSIONS), 1] = secrets.randbits(56)
        yield stamps


def _stamp_chunk(paths: np.ndarray, storage: Storage, start: int) -> np.ndarray:
    """Return the stamps of the paths that begin in the _CHUNK_BYTES from `start` on."""
    from yolo_data.reading.statx import stamp_files  # It imports Numba, which takes a while.

    def path_at(offset: int) -> str:
        return os.fsdecode(paths[offset : offset + _CHUNK_BYTES].tobytes().partition(b"\0")[0])

    subject = f"a file in or near {os.path.dirname(path_at(0))}"
    stamps, offsets = storage.retrier.run(subject, stamp_files, paths, start, _CHUNK_BYTES)
    for row in np.flatnonzero(stamps[:, 0] < 0):  # Only Python can tell why, and try again.
        stamps[row] = storage.stamp_of(path_at(offsets[row]))
    return stamps
