"""Reading several images from a drive in one call, without the GIL.

Python lets go of the GIL seven times to read one file. Beside a training step that runs Python,
getting it back takes up to 5 ms each time.
"""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Any, NamedTuple, Sequence

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.parts import OWN_FILE, Part
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.paths import is_url
from yolo_data.storage.retries import with_retries

_open = types.ExternalFunction("open", types.intc(types.voidptr, types.intc))
_read = types.ExternalFunction("read", types.intp(types.intc, types.voidptr, types.uintp))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_clock = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.voidptr))
_FLAGS, _SEEK_SET, _SEEK_END = os.O_RDONLY | os.O_CLOEXEC, os.SEEK_SET, os.SEEK_END
_ELAPSED, _COMPUTED = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID
_FIRST_BYTES = 2**20
_WHOLE, _UNREAD = -1, -1
_LONGEST_WAIT = 0.05  # Seconds. After that, a call leaves its other files to be read side by side.
_SLOW_WAIT, _FAST_WAIT = 1e-3, 2e-4  # Seconds for each file, on average.
_AVERAGED_FILES = 50


class FileContents(NamedTuple):
    """The bytes of n files, end to end. A file that could not be read has none."""

    content: np.ndarray  # (bytes,) uint8
    offsets: np.ndarray  # (n + 1,) int64 into content

    def each(self) -> list[np.ndarray]:
        content, offsets = self.content, self.offsets.tolist()
        return [content[start:stop] for start, stop in zip(offsets, offsets[1:])]


class FileReader:
    """Any thread may use it. It reuses its buffers, since new pages cost a fault each."""

    def __init__(self, index: Index, largest_kept: float = 16 * _FIRST_BYTES) -> None:
        """A buffer of more than `largest_kept` bytes is not reused."""
        self.index, self.images = index, ImageBytes(index)
        self.is_on_drive = all(map(_is_on_drive, index.parts))  # `read` serves only such an index.
        self.is_slow = False  # Whether the drive has kept the last reads waiting.
        self._largest_kept, self._usual_wait = largest_kept, 0.0
        self._buffers: deque[np.ndarray] = deque()
        shards: Any = self.images.containers if self.is_on_drive else ()
        # The path of an image in a shard starts with the shard's own.
        self._path_lengths = np.array([*(len(os.fsencode(each.path)) for each in shards), _WHOLE])
        if self.is_on_drive:
            self.read(np.empty(0, np.int64))  # Compile now, and not later on a thread.

    def read(self, image_ids: np.ndarray) -> FileContents:
        """Make one attempt at each image. It may also leave some out, if the drive is slow."""
        index, offsets = self.index, np.full(len(image_ids) + 1, _UNREAD)
        if has_shards := len(self._path_lengths) > 1:
            path_lengths = self._path_lengths[self.images.container_ids(image_ids)]
        else:
            path_lengths = np.full(len(image_ids), _WHOLE)
        arguments = (index.path_bytes, index.path_offsets, index.spans, image_ids, path_lengths)
        in_progress = _InProgress(index, image_ids, offsets)
        content, tried, wait = with_retries(
            in_progress, _read_files, *arguments, self._buffer(), offsets
        )
        if tried:
            self._usual_wait += (wait / tried - self._usual_wait) * min(tried / _AVERAGED_FILES, 1)
            self.is_slow = self._usual_wait > (_FAST_WAIT if self.is_slow else _SLOW_WAIT)
        files = FileContents(content, offsets)
        return self._without_changed(image_ids.tolist(), files) if has_shards else files

    def joined(self, images: Sequence[Any]) -> FileContents:
        """Put images that were read some other way into the same form."""
        offsets, buffer = np.cumsum([0, *map(len, images)]), self._buffer()
        if len(buffer) < offsets[-1]:
            buffer = np.empty(offsets[-1] * 5 // 4, np.uint8)
        files = FileContents(buffer, offsets)
        for place, image in zip(files.each(), images):
            place.data[:] = image  # Numpy's own copy would let go of the GIL.
        return files

    def recycle(self, files: FileContents) -> None:
        """Take back the memory of files that are no longer needed."""
        if len(files.content) <= self._largest_kept:
            self._buffers.append(files.content)

    def free_memory(self) -> None:
        self._buffers.clear()
        self.images.free_memory()

    def _buffer(self) -> np.ndarray:
        try:
            return self._buffers.pop()
        except IndexError:
            return np.empty(_FIRST_BYTES, np.uint8)

    def _without_changed(self, image_ids: list[int], files: FileContents) -> FileContents:
        spans, images = self.index.spans, files.each()
        kept = [
            image if spans.item(i, 0) == OWN_FILE or self.images.is_as_scanned(i, image) else b""
            for i, image in zip(image_ids, images)
        ]
        return files if sum(map(len, kept)) == files.offsets[-1] else self.joined(kept)


class _InProgress(NamedTuple):
    """It prints as the image that a call has got to."""

    index: Any
    image_ids: np.ndarray
    offsets: np.ndarray

    def __str__(self) -> str:
        return str(self.index.path(self.image_ids[np.argmax(self.offsets[1:] == _UNREAD)]))


def _is_on_drive(part: Part) -> bool:
    return not is_url(part.root) and all(isinstance(each, ByteRanges) for each in part.containers)


@jit.compiled
def _read_files(
    path_bytes: np.ndarray,
    path_offsets: np.ndarray,
    spans: np.ndarray,
    image_ids: np.ndarray,
    path_lengths: np.ndarray,
    buffer: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, int, float]:
    """Fill `offsets`. Return `buffer` or a larger one, the files tried and the seconds waited."""
    now = np.empty(2, np.int64)
    began, computed = _seconds(_ELAPSED, now), _seconds(_COMPUTED, now)
    offsets[0], tried = 0, 0
    for number, image_id in enumerate(image_ids):
        name = path_bytes[path_offsets[image_id] : path_offsets[image_id + 1]]
        start, length = 0, _WHOLE
        if path_lengths[number] != _WHOLE:
            name, start, length = (
                name[: path_lengths[number]],
                spans[image_id, 1],
                spans[image_id, 2],
            )
        path = np.zeros(len(name) + 1, np.uint8)
        for i in range(len(name)):
            path[i] = name[i]
        buffer, end = _read_file(path, start, length, buffer, offsets[number])
        offsets[number + 1], tried = end, tried + 1
        elapsed = _seconds(_ELAPSED, now) - began
        if elapsed > _LONGEST_WAIT and elapsed > 5 * (_seconds(_COMPUTED, now) - computed):
            break
    for number in range(tried, len(image_ids)):
        offsets[number + 1] = offsets[number]
    return buffer, tried, _seconds(_ELAPSED, now) - began - (_seconds(_COMPUTED, now) - computed)


@jit.compiled
def _read_file(
    path: np.ndarray, start: int, length: int, buffer: np.ndarray, first: int
) -> tuple[np.ndarray, int]:
    """Append to `buffer` from `first` on. Return it, and where it ends: at `first` on any error."""
    file = _open(path.ctypes, _FLAGS)
    if file < 0:
        return buffer, first
    end, got = first, 1 if start == 0 or _lseek(file, start, _SEEK_SET) == start else -1
    while got > 0 and end - first != length:
        if end == len(buffer):
            needed = first + length
            if length == _WHOLE:
                needed = first + _lseek(file, 0, _SEEK_END) + 1  # The 1 finds the end.
                _lseek(file, end - first, _SEEK_SET)
            full, buffer = buffer, np.empty(max(2 * end, needed), np.uint8)
            for i in range(end):
                buffer[i] = full[i]
        stop = len(buffer) if length == _WHOLE else min(first + length, len(buffer))
        got = _read(file, buffer[end:].ctypes, stop - end)
        end += got
    _close(file)
    return buffer, end if got >= 0 else first


@jit.inlined
def _seconds(clock: int, now: np.ndarray) -> float:
    _clock(clock, now.ctypes)
    return float(now[0] + 1e-9 * now[1])
