"""Telling whether a JPEG that the strict decoder refuses still holds all its pixels.

Cameras write stray bytes, and leave out the end marker. A half-written file has zeros in place of
its data, which decode as if they were pixels. But a flat area can be written as zeros too.
"""

from __future__ import annotations

import itertools
import re
from typing import Callable, NamedTuple, Optional

import numpy as np
import simplejpeg

LenientDecoder = Callable[[bytes], Optional[np.ndarray]]
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
SUSPECT_ZEROS = 16  # Fewer in a row cost a few blocks at most.
HOLE_ZEROS = 512  # A sector, which is the least that a drive loses.
_OWN_ZEROS = 2  # The last block of a whole picture may end in this many.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Any but the restart markers within a scan.
_FRAMES, _PROGRESSIVE_FRAMES = b"\xc0\xc1\xc2\xc9\xca", b"\xc2\xca"
_END_OF_IMAGE, _START_OF_SCAN, _FIRST_METADATA = 0xD9, 0xDA, 0xE0
# Data for a decoder that wants more, whichever restart marker it waits for.
_FILLER = b"".join(b"Z" * 16 + bytes([0xFF, code]) for code in range(0xD0, 0xD8)) + b"Z" * 16


class _Layout(NamedTuple):
    body: bytes  # The file without metadata, stray bytes between segments, and its end marker.
    scans: bytes  # All that lies from the first scan to the end marker, or to the end of the file.
    has_end: bool
    has_every_scan: bool


def has_every_pixel(data: bytes, decode: LenientDecoder) -> bool:
    """`decode` must keep the full size and the colours, or it would hide some of the damage."""
    body, scans, has_end, has_every_scan = _layout(data)
    if has_end and bytes(SUSPECT_ZEROS) not in scans:
        return True
    if not has_every_scan:
        return False
    if not _complaint(body):  # So any zeros are just as many as its pixels need.
        return True
    length = len(body.rstrip(b"\0"))
    if bytes(HOLE_ZEROS) in scans.rstrip(b"\0"):
        # A hole puts the decoder out of step with the data after it, and a flat area does not.
        endings = (body[: length + zeros] for zeros in range(_OWN_ZEROS + 1))
        return any("Corrupt JPEG data" not in _complaint(ending) for ending in endings)
    return _needs_no_more(body[: length + _OWN_ZEROS], decode)


def _layout(data: bytes) -> _Layout:
    parts, at, first_scan = [JPEG_START], 2, len(data)
    frame, components = 0, b""
    finished: set[tuple[int, int]] = set()  # The component and number of each full coefficient.
    while (marker := _MARKER.search(data, at)) and (code := marker[0][1]) != _END_OF_IMAGE:
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        fields = data[marker.end() + 2 : at]
        if code in _FRAMES:
            frame, components = code, fields[6::3]
        elif code == _START_OF_SCAN and len(fields) > 3:
            first, last, bits = fields[-3:] if frame in _PROGRESSIVE_FRAMES else (0, 63, 0)
            if not bits & 0xF:  # No lower bit is left for a later scan.
                finished.update(itertools.product(fields[1:-3:2], range(first, last + 1)))
            first_scan, following = min(first_scan, at), _MARKER.search(data, at)
            at = following.start() if following else len(data)
        if code < _FIRST_METADATA:
            parts.append(data[marker.start() : at])
    has_every_scan = finished.issuperset(itertools.product(components, range(64)))
    scans = data[first_scan : marker.start() if marker else None]
    return _Layout(b"".join(parts), scans, marker is not None, has_every_scan)


def _complaint(body: bytes) -> str:
    """Return the first flaw that the strict decoder meets. At any size, it reads all the data."""
    try:
        simplejpeg.decode_jpeg(body + JPEG_END, "BGR", min_width=1, min_height=1)
    except ValueError as error:
        return str(error)
    return ""


def _needs_no_more(body: bytes, decode: LenientDecoder) -> bool:
    """No pixel is missing if more data changes none."""
    if "premature end" in _complaint(body):  # Another flaw may come first, so this is not enough.
        return False
    closed, filled = decode(body + JPEG_END), decode(body + _FILLER + JPEG_END)
    return closed is not None and filled is not None and np.array_equal(closed, filled)
