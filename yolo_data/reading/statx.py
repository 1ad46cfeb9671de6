"""Taking the stamps of many local files without the GIL, through Linux's `statx`."""

from __future__ import annotations

import numpy as np
from numba import types

from yolo_data.devices import jit

_statx = types.ExternalFunction(
    "statx", types.intc(types.intc, types.voidptr, types.intc, types.uintc, types.voidptr)
)
_AT_FDCWD, _SIZE_AND_TIMES = -100, 0x200 | 0x40 | 0x80
_WORDS, _SIZE, _CHANGED, _MODIFIED = 32, 5, 12, 14  # The structure, in 64-bit words.


@jit.compiled
def stamp_files(paths: np.ndarray, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 3) stamps and (n,) offsets of the paths that begin within a range of bytes.

    A file that gives any error has the size -1.
    """
    offsets = np.empty(length, np.int64)
    count = 0
    for offset in range(start, min(start + length, len(paths))):
        if offset == 0 or paths[offset - 1] == 0:
            offsets[count] = offset
            count += 1
    stamps, status = np.empty((count, 3), np.int64), np.empty(_WORDS, np.int64)
    halves = status.view(np.uint32)  # A time is a word of seconds, and half a word of nanoseconds.
    for row in range(count):
        failed = _statx(_AT_FDCWD, paths[offsets[row] :].ctypes, 0, _SIZE_AND_TIMES, status.ctypes)
        stamps[row, 0] = -1 if failed else status[_SIZE]
        stamps[row, 1] = status[_MODIFIED] * 1_000_000_000 + halves[2 * _MODIFIED + 2]
        stamps[row, 2] = status[_CHANGED] * 1_000_000_000 + halves[2 * _CHANGED + 2]
    return stamps, offsets[:count]
