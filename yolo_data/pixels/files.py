"""Reading several image files in one call, without the GIL.

Python lets go of the GIL seven times to read one file. Beside a training step that runs Python,
getting it back takes up to 5 ms each time.
"""

from __future__ import annotations

import os
from collections import deque
from typing import NamedTuple

import numpy as np
from numba import types

from yolo_data.devices import jit
from yolo_data.index import Index

_open = types.ExternalFunction("open", types.intc(types.voidptr, types.intc))
_read = types.ExternalFunction("read", types.intp(types.intc, types.voidptr, types.uintp))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_FLAGS, _SEEK_SET, _SEEK_END = os.O_RDONLY | os.O_CLOEXEC, os.SEEK_SET, os.SEEK_END
_FIRST_BYTES = 2**20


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
        self._largest_kept = largest_kept
        self._paths = (index.path_bytes, index.path_offsets)
        self._buffers: deque[np.ndarray] = deque()
        self.read(np.empty(0, np.int64))  # Compile now, and not later on a thread.

    def read(self, image_ids: np.ndarray) -> FileContents:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = np.empty(_FIRST_BYTES, np.uint8)
        offsets = np.zeros(len(image_ids) + 1, np.int64)
        return FileContents(_read_files(*self._paths, image_ids, buffer, offsets), offsets)

    def recycle(self, files: FileContents) -> None:
        """Take back the memory of files that are no longer needed."""
        if len(files.content) <= self._largest_kept:
            self._buffers.append(files.content)

    def free_memory(self) -> None:
        self._buffers.clear()


@jit.compiled
def _read_files(
    path_bytes: np.ndarray,
    path_offsets: np.ndarray,
    image_ids: np.ndarray,
    buffer: np.ndarray,
    offsets: np.ndarray,
) -> np.ndarray:
    """Fill `offsets`, and return `buffer` or a larger one that has taken its place."""
    for number, image_id in enumerate(image_ids):
        name = path_bytes[path_offsets[image_id] : path_offsets[image_id + 1]]
        path = np.zeros(len(name) + 1, np.uint8)
        for i in range(len(name)):
            path[i] = name[i]
        file, end, got = _open(path.ctypes, _FLAGS), offsets[number], 1
        while file >= 0 and got > 0:
            if end == len(buffer):
                needed = offsets[number] + _lseek(file, 0, _SEEK_END) + 1  # The 1 finds the end.
                _lseek(file, end - offsets[number], _SEEK_SET)
                full, buffer = buffer, np.empty(max(2 * end, needed), np.uint8)
                for i in range(end):
                    buffer[i] = full[i]
            got = _read(file, buffer[end:].ctypes, len(buffer) - end)
            end += got
        if file >= 0:
            _close(file)
        offsets[number + 1] = end if got == 0 else offsets[number]
    return buffer
