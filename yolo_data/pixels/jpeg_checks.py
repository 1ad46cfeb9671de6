"""Picking out the files that the GPU's decoders may be given.

They make a picture of a JPEG that is cut short or partly zeroed, and report nothing. And they write
whatever size a file claims, which need not be the size that the scan found.
"""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.imaging.jpegs import (
    BASELINE_FRAME,
    END_OF_IMAGE,
    FIRST_RESTART,
    HOLE_ZEROS,
    PROGRESSIVE_FRAME,
    RESTART_INTERVAL,
    START_OF_IMAGE,
    START_OF_SCAN,
    SUSPECT_ZEROS,
)


@jit.compiled
def whole_jpegs(content: np.ndarray, offsets: np.ndarray, file_wh: np.ndarray) -> np.ndarray:
    """Return an (n,) mask of the files that are whole JPEGs, of the (n, 2) sizes `file_wh`."""
    is_whole = np.empty(len(file_wh), np.bool_)
    for number in range(len(file_wh)):
        file = content[offsets[number] : offsets[number + 1]]
        width, height, first_scan = _header(file)
        is_right_size = width == file_wh[number, 0] and height == file_wh[number, 1]
        end = _end_marker(file, first_scan) if is_right_size else 0
        is_whole[number] = end > 0 and not _may_be_zeroed(file, first_scan, end)
    return is_whole


@jit.compiled
def may_hide_losses(content: np.ndarray, offsets: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Say of some whole JPEGs whether their last pixels could be right though data is missing.

    A progressive file covers all of its picture several times, and a decoder gets back in step
    at a restart marker.
    """
    may_hide = np.zeros(len(numbers), np.bool_)
    for row in range(len(numbers)):
        file = content[offsets[numbers[row]] : offsets[numbers[row] + 1]]
        at, has_restarts = 2, False
        while file[at + 1] != START_OF_SCAN:
            code = file[at + 1]
            if code == PROGRESSIVE_FRAME:
                may_hide[row] = True
            if code == RESTART_INTERVAL:
                has_restarts = True
            at += 1 if code == 0xFF else 2 + _read_uint16(file, at + 2)
        if has_restarts and _skips_a_restart(file, at):
            may_hide[row] = True
    return may_hide


@jit.inlined
def _skips_a_restart(file: np.ndarray, first_scan: int) -> bool:
    """Say whether the eight restart markers ever fail to take turns."""
    count = 0
    for at in range(first_scan, len(file) - 1):
        if file[at] == 0xFF and FIRST_RESTART <= file[at + 1] <= END_OF_IMAGE:
            if file[at + 1] != FIRST_RESTART + count % 8:
                return file[at + 1] != END_OF_IMAGE
            count += 1
    return False


@jit.inlined
def _header(file: np.ndarray) -> tuple[int, int, int]:
    """Return the width, the height and the offset of the first scan, or zeros."""
    if len(file) < 2 or file[0] != 0xFF or file[1] != START_OF_IMAGE:
        return 0, 0, 0
    width, height, at = 0, 0, 2
    while at + 9 <= len(file) and file[at] == 0xFF:
        code = file[at + 1]
        if code == START_OF_SCAN:
            return width, height, at
        if BASELINE_FRAME <= code <= PROGRESSIVE_FRAME and not width:
            height, width = _read_uint16(file, at + 5), _read_uint16(file, at + 7)
        at += 1 if code == 0xFF else 2 + _read_uint16(file, at + 2)
    return 0, 0, 0


@jit.inlined
def _end_marker(file: np.ndarray, first_scan: int) -> int:
    """Return the offset of the marker that ends the last scan, or 0."""
    for at in range(len(file) - 2, first_scan, -1):
        if file[at] == 0xFF and END_OF_IMAGE <= file[at + 1] <= START_OF_SCAN:
            return at if file[at + 1] == END_OF_IMAGE else 0
    return 0


@jit.inlined
def _may_be_zeroed(file: np.ndarray, first_scan: int, end: int) -> bool:
    """Look for stretches of zeros. Only the host can tell those of a flat area from damage."""
    step = HOLE_ZEROS // 2  # So that every hole covers a whole step.
    for at in range(first_scan, end - step, step):
        if _is_zero(file, at, at + step):
            return True
    return _is_zero(file, max(end - SUSPECT_ZEROS, first_scan), end)


@jit.inlined
def _is_zero(file: np.ndarray, start: int, stop: int) -> bool:
    while start < stop and file[start] == 0:
        start += 1
    return start == stop


@jit.inlined
def _read_uint16(file: np.ndarray, at: int) -> int:
    return 256 * np.int64(file[at]) + np.int64(file[at + 1])  # type: ignore[return-value]
