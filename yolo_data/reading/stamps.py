"""Telling whether files have changed, from their sizes and times."""

from __future__ import annotations

import ctypes
import hashlib
import os
import secrets
import time
from functools import partial
from typing import Iterator, Sequence

import numpy as np

from yolo_data.storage import files
from yolo_data.storage.files import with_retries
from yolo_data.storage.paths import is_url
from yolo_data.storage.stores.protocol import stamp_from_version
from yolo_data.support.parallel import map_with_progress

_CLOCK_TICK_SECONDS = 0.02  # File times come from a coarse clock.
_LEAST_COMPILED_BYTES = 4_000_000  # Of paths. Fewer take less time than loading the loop does.
_GROUP_BYTES = 2**14
_TITLE = "Checking files"
_NO_VERSIONS = [stamp_from_version(0, version)[1] for version in (None, "")]


def packed(paths: Sequence[str]) -> np.ndarray:
    """Join paths into one array of bytes, with a zero after each."""
    return np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)


def unpacked_paths(paths: np.ndarray) -> list[str]:
    return os.fsdecode(paths.tobytes()).split("\0")[:-1]


class Stamps:
    """Take them before reading the files, so that no edit can slip between."""

    def __init__(self, paths: np.ndarray) -> None:
        """`paths` are `packed`."""
        self.values = np.concatenate([np.empty((0, 3), np.int64), *_stamps(paths)])
        self.digest = hashlib.sha256(self.values.ravel().data).hexdigest()
        self.last_change = self.values[:, 2].max(initial=0) / 1e9
        # An edit within the tick of the last one would keep its time, so let that tick pass.
        if abs(time.time() - self.last_change) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)
        if record := files.ambient().journal:
            record.stamped[paths.tobytes()] = self.digest

    @property
    def sizes(self) -> list[int]:
        return list(self.values[:, 0].tolist())


def digest_of(paths: np.ndarray) -> str:
    """Return the digest that Stamps would have, without holding them all."""
    digest = hashlib.sha256()
    for group in _stamps(paths):
        digest.update(group.ravel().data)
    return digest.hexdigest()


def _stamps(paths: np.ndarray) -> Iterator[np.ndarray]:
    is_local = not is_url(os.fsdecode(paths[:100].tobytes()))
    if len(paths) >= _LEAST_COMPILED_BYTES and is_local and hasattr(ctypes.CDLL(None), "statx"):
        starts = range(0, len(paths), _GROUP_BYTES)
        yield from map_with_progress(partial(_group_at, paths), starts, _TITLE, unit=" groups")
    else:
        found = map_with_progress(
            files.stamp_of, unpacked_paths(paths), _TITLE, True, unit=" files"
        )
        stamps = np.array(list(found), np.int64).reshape(-1, 3)
        # If a store tells no version, a file may have changed at any time. No cache may match it.
        stamps[np.isin(stamps[:, 1], _NO_VERSIONS), 1] = secrets.randbits(56)
        yield stamps


def _group_at(paths: np.ndarray, start: int) -> np.ndarray:
    from yolo_data.reading.statx import stamps_from

    def path_at(place: int) -> str:
        return os.fsdecode(paths[place : place + _GROUP_BYTES].tobytes().partition(b"\0")[0])

    folder = os.path.dirname(path_at(0))
    stamps, places = with_retries(
        f"a file in or near {folder}", stamps_from, paths, start, _GROUP_BYTES
    )
    for row in np.flatnonzero(stamps[:, 0] < 0):  # Only Python can tell why, and try again.
        stamps[row] = files.stamp_of(path_at(places[row]))
    return np.asarray(stamps)
