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
from yolo_data.devices.simd.memory import copy_bytes, pointer_to
from yolo_data.index import Index
from yolo_data.index.image_bytes import ImageBytes
from yolo_data.index.parts import Part
from yolo_data.storage.containers import ByteRanges
from yolo_data.storage.paths import is_url
from yolo_data.storage.retries import Retrier

_open = types.ExternalFunction("open", types.intc(types.voidptr, types.intc))
_read = types.ExternalFunction("read", types.intp(types.intc, types.intp, types.uintp))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_clock = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.voidptr))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY  # A named pipe would block.
_SEEK_SET, _SEEK_END = os.SEEK_SET, os.SEEK_END
_ELAPSED, _COMPUTED = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID
_TIME = types.UniTuple(types.int64, 2)
_LONGEST_PATH = 4096  # Bytes. Neither Linux nor macOS opens a longer one.
_FIRST_BYTES = 2**20
_WHOLE = -1  # As a length: all of a path, or all of a file.
_UNREAD = -1  # As an offset: the file has not been tried yet.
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
    """Reads images on any thread. It reuses its buffers, since new pages cost a fault each."""

    def __init__(self, index: Index, largest_kept: float = 16 * _FIRST_BYTES) -> None:
        """A buffer of more than `largest_kept` bytes is not reused."""
        self.index, self.images = index, ImageBytes(index)
        self.is_on_drive = all(map(_is_on_drive, index.parts))  # `read` serves only such an index.
        self.is_slow = False  # Whether the drive has kept the last reads waiting.
        self._largest_kept, self._usual_wait = largest_kept, 0.0
        self._buffers: deque[np.ndarray] = deque()
        shards: Any = self.images.containers if self.is_on_drive else ()
        # The path of an image in a shard starts with the path of the shard.
        self._path_lengths = np.array([*(len(os.fsencode(each.path)) for each in shards), _WHOLE])
        if self.is_on_drive:
            self.read(np.empty(0, np.int64), Retrier())  # Compile now, and not later on a thread.

    def read(self, image_ids: np.ndarray, retrier: Retrier) -> FileContents:
        """Make one attempt at each image. It may also leave some out, if the drive is slow."""
        index, offsets = self.index, np.full(len(image_ids) + 1, _UNREAD)
        if len(self._path_lengths) > 1:
            path_lengths = self._path_lengths[self.images.container_ids(image_ids)]
        else:
            path_lengths = np.full(len(image_ids), _WHOLE)
        paths = np.ascontiguousarray(index.path_bytes)
        request = _Request(paths, index.path_offsets, index.spans, image_ids, path_lengths)
        in_progress = _InProgress(index, image_ids, offsets)
        content, tried, wait = retrier.run(
            in_progress, _read_files, request, self._buffer(), offsets
        )
        if tried:
            self._usual_wait += (wait / tried - self._usual_wait) * min(tried / _AVERAGED_FILES, 1)
            self.is_slow = self._usual_wait > (_FAST_WAIT if self.is_slow else _SLOW_WAIT)
        return self._without_changed(image_ids.tolist(), FileContents(content, offsets))

    def joined(self, images: Sequence[Any]) -> FileContents:
        """Copy the bytes of images end to end, as `read` returns them."""
        offsets, buffer = np.cumsum([0, *map(len, images)]), self._buffer()
        if len(buffer) < offsets[-1]:
            buffer = np.empty(offsets[-1] * 5 // 4, np.uint8)
        files = FileContents(buffer, offsets)
        for target, image in zip(files.each(), images):
            target.data[:] = image  # Numpy's copy would let go of the GIL.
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
        """Empty each image that is no longer what the scan found."""
        pairs = zip(image_ids, files.each())
        kept = [image if self.images.is_as_scanned(i, image) else b"" for i, image in pairs]
        return files if sum(map(len, kept)) == files.offsets[-1] else self.joined(kept)


class _Request(NamedTuple):
    """Where n images lie, in arrays that compiled code can take."""

    path_bytes: np.ndarray  # These three are the Index's.
    path_offsets: np.ndarray
    spans: np.ndarray
    image_ids: np.ndarray  # (n,) int64
    path_lengths: np.ndarray  # (n,) int64: the bytes of its path that name a shard, or _WHOLE


class _InProgress(NamedTuple):
    """Names the image that a read has got to, for the message about a drive that hangs."""

    index: Any
    image_ids: np.ndarray
    offsets: np.ndarray

    def __str__(self) -> str:
        return str(self.index.path(self.image_ids[np.argmax(self.offsets[1:] == _UNREAD)]))


def _is_on_drive(part: Part) -> bool:
    return not is_url(part.root) and all(isinstance(each, ByteRanges) for each in part.containers)


def _read_files(
    request: _Request, buffer: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, int, float]:
    """Fill `offsets`. Return `buffer` or a larger one, the files tried and the seconds waited."""
    path, now = np.empty(_LONGEST_PATH + 1, np.uint8), np.empty(2, np.int64)
    offsets[0], tried, waited = 0, 0, 0.0
    while True:
        tried, needed, wait = _read_while_they_fit(request, tried, buffer, offsets, path, now)
        waited += wait
        if not needed:
            offsets[tried + 1 :] = offsets[tried]
            return buffer, tried, waited
        filled = buffer[: offsets[tried]]
        buffer = np.empty(max(2 * len(buffer), needed), np.uint8)
        buffer.data[: len(filled)] = filled.data  # Numpy's copy would let go of the GIL.


@jit.compiled
def _read_while_they_fit(
    request: _Request,
    first: int,
    buffer: np.ndarray,
    offsets: np.ndarray,
    path: np.ndarray,
    now: np.ndarray,
) -> tuple[int, int, float]:
    """Read from file number `first` on. `path` and `now` are scratch.

    Returns:
        The number of the first file that is left, the length of a buffer that would also hold
        that file if this one does not (or else 0), and the seconds waited.
    """
    began, computed = _seconds(_ELAPSED, now), _seconds(_COMPUTED, now)
    number, needed = first, 0
    while number < len(request.image_ids):
        image_id, name_length = request.image_ids[number], request.path_lengths[number]
        name, start, length = request.path_offsets[image_id], 0, _WHOLE
        if name_length == _WHOLE:
            name_length = request.path_offsets[image_id + 1] - name
        else:
            start, length = request.spans[image_id, 1], request.spans[image_id, 2]
        end = offsets[number]
        if name_length < len(path):
            copy_bytes(path.ctypes.data, request.path_bytes.ctypes.data + name, name_length)
            path[name_length] = 0
            end += _read_file(path, start, length, buffer.ctypes.data + end, len(buffer) - end)
        if end > len(buffer):
            needed = end
            break
        number += 1
        offsets[number] = end
        elapsed = _seconds(_ELAPSED, now) - began
        if elapsed > _LONGEST_WAIT and elapsed > 5 * (_seconds(_COMPUTED, now) - computed):
            break
    return number, needed, _seconds(_ELAPSED, now) - began - (_seconds(_COMPUTED, now) - computed)


@jit.inlined
def _read_file(path: np.ndarray, start: int, length: int, target: int, capacity: int) -> int:
    """Return how many bytes were read, or 0 on any error, or the size needed if that is more."""
    if length > capacity:
        return length
    file = _open(path.ctypes, _FLAGS)
    if file < 0:
        return 0
    wanted = capacity if length == _WHOLE else length
    count = 0
    got = 1 if start == 0 or _lseek(file, start, _SEEK_SET) == start else -1
    while got > 0 and count < wanted:
        got = _read(file, target + count, wanted - count)
        count += got
    if got > 0 and length == _WHOLE:  # One more byte is needed to find the end.
        size = _lseek(file, 0, _SEEK_END)
        # A device gives bytes without end, and has no size.
        count = size + 1 if size >= capacity else 0
    _close(file)
    return count if got >= 0 else 0


@jit.inlined
def _seconds(clock: int, now: np.ndarray) -> float:
    _clock(clock, now.ctypes)
    seconds, nanoseconds = pointer_to(now, _TIME)[0]
    return seconds + 1e-9 * nanoseconds
