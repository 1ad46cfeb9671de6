"""Picking out the files that the GPU's decoders may be given.

They make a picture of a JPEG that is cut short, and report nothing. And they write whatever size a
file claims, which need not be the size that the scan found.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit

_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD8, 0xD9, 0xDA


@jit.compiled
def whole_jpegs(content: np.ndarray, offsets: np.ndarray, file_wh: np.ndarray) -> np.ndarray:
    """Return an (n,) mask of the files that are whole JPEGs, of the (n, 2) sizes `file_wh`."""
    is_whole = np.empty(len(file_wh), np.bool_)
    for number in range(len(file_wh)):
        file = content[offsets[number] : offsets[number + 1]]
        width, height, first_scan = _header(file)
        is_right_size = width == file_wh[number, 0] and height == file_wh[number, 1]
        is_whole[number] = is_right_size and _last_scan_ends(file, first_scan)
    return is_whole


@jit.inlined
def _header(file: np.ndarray) -> tuple[int, int, int]:
    """Return the width, the height and the place of the first scan, or zeros."""
    if len(file) < 2 or file[0] != 0xFF or file[1] != _START_OF_IMAGE:
        return 0, 0, 0
    width, height, at = 0, 0, 2
    while at + 9 <= len(file) and file[at] == 0xFF:
        code = file[at + 1]
        if code == _START_OF_SCAN:
            return width, height, at
        if 0xC0 <= code <= 0xC2 and not width:  # A baseline, extended or progressive frame.
            height, width = _number(file, at + 5), _number(file, at + 7)
        at += 1 if code == 0xFF else 2 + _number(file, at + 2)
    return 0, 0, 0


@jit.inlined
def _last_scan_ends(file: np.ndarray, first_scan: int) -> bool:
    for at in range(len(file) - 2, first_scan, -1):
        if file[at] == 0xFF and _END_OF_IMAGE <= file[at + 1] <= _START_OF_SCAN:
            return bool(file[at + 1] == _END_OF_IMAGE)
    return False


@jit.inlined
def _number(file: np.ndarray, at: int) -> int:
    return 256 * np.int64(file[at]) + np.int64(file[at + 1])  # type: ignore[return-value]
