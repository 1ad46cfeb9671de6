"""Decoding a JPEG on the host, unless it has lost pixels. No message of libjpeg is printed.

The strict decoder, simplejpeg, refuses every flaw, so a refused file is judged here. Cameras write
stray bytes, and leave out the end marker. A half-written file has zeros in place of its data, which
decode as if they were pixels. But a flat area can be written as zeros too. The strict decoder names
only the first flaw that it meets, so a harmless one can hide a loss.
"""

from __future__ import annotations

import io
import itertools
import re
from typing import Any, NamedTuple, Sequence, Union

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from yolo_data.imaging.pillow_formats import PARSE_ERRORS

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# The codes of markers, which follow a byte 0xFF.
BASELINE_FRAME, PROGRESSIVE_FRAME = 0xC0, 0xC2  # Between them lies the extended frame.
FIRST_RESTART = 0xD0  # The eight restart markers take turns.
START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN, RESTART_INTERVAL = 0xD8, 0xD9, 0xDA, 0xDD
JFIF, EXIF, ADOBE = 0xE0, 0xE1, 0xEE  # All codes from JFIF's on are metadata.
ALL_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
WITHOUT_SEGMENT = frozenset([0x00, 0x01, *range(FIRST_RESTART, START_OF_SCAN), 0xFF])
_LOSSY_FRAMES, _PROGRESSIVE_FRAMES = b"\xc0\xc1\xc2\xc9\xca", b"\xc2\xca"

_COLOURS = {1: "GRAY", 3: "BGR"}
_MOST_PIXELS_PER_BYTE = 8 * 64  # Even in a flat picture, each block of 8x8 pixels takes a bit.
SUSPECT_ZEROS = 16  # Fewer in a row cost a few blocks at most.
HOLE_ZEROS = 512  # A sector, which is the least that a drive loses.
_FINAL_ZEROS = 2  # The last block of a whole picture may end in this many.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Any but the restart markers within a scan.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_RESTARTS = [bytes([0xFF, code]) for code in range(FIRST_RESTART, FIRST_RESTART + 8)]
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_ALL_COEFFICIENTS = bytes([0, 63, 0])  # How the header of a scan ends, unless it is progressive.
_FILLER = b"Z" * 16  # Data for a decoder that wants more.
_FILLER_AFTER_SCAN = _FILLER.join([b"", *_RESTARTS, b""])  # It may wait for any restart marker.
# These two match libjpeg's messages.
_LOSS = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST")
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_PADDING = 64  # Bytes. More, in the middle of a picture, were left by a decoder out of step.
_RESTART_SEGMENT = bytes([0xFF, RESTART_INTERVAL, 0, 4])

Encoded = Union[bytes, np.ndarray]  # A whole file. An array is flat uint8.


def is_jpeg(data: Any) -> bool:
    return bool(memoryview(data)[:2] == JPEG_START)


def is_too_short(byte_count: int, width: int, height: int) -> bool:
    """Ask before decoding, since libjpeg fills all that a header claims before it complains."""
    return byte_count * _MOST_PIXELS_PER_BYTE < width * height


def reduction_for(data: Encoded, most: float) -> int:
    """Return the largest factor, up to `most`, by which a file can be shrunk as it is decoded."""
    if is_jpeg(data):
        for reduction in (8, 4, 2):
            if reduction <= most:
                return reduction
    return 1


def reduced_wh(file_wh: Sequence[int], reduction: int) -> tuple[int, int]:
    width, height = file_wh
    return -(-width // reduction), -(-height // reduction)


def decode_jpeg(
    data: Encoded,
    channels: int,
    file_wh: Sequence[int],
    reduction: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """Return (H, W, C) grey or BGR, which lies in `out` where it can, or None for damage."""
    if is_too_short(len(data), *file_wh):
        return None
    options: dict[str, Any] = {"colorspace": _COLOURS[channels], "buffer": out}
    if reduction > 1:
        options["min_width"], options["min_height"] = reduced_wh(file_wh, reduction)
    try:
        image = np.asarray(simplejpeg.decode_jpeg(data, **options))
    except ValueError:
        return _decode_flawed(bytes(data), options, channels, reduction)
    return None if _lacks_a_scan(data) else image


def _decode_flawed(
    data: bytes, options: dict[str, Any], channels: int, reduction: int
) -> np.ndarray | None:
    jpeg = _tidy(data)
    if jpeg is None:
        return None
    try:
        return np.asarray(simplejpeg.decode_jpeg(jpeg.content, **options))
    except ValueError as error:
        is_whole = _has_every_pixel(jpeg, str(error))
    return _decode_leniently(jpeg.content, channels, reduction) if is_whole else None


class _Scan(NamedTuple):
    header: bytes  # With all the segments since the scan before.
    data: bytes


class _TidyJpeg(NamedTuple):
    """A JPEG without metadata, and without stray bytes between its segments."""

    scans: list[_Scan]
    has_end: bool  # Whether the file had its end marker.

    @property
    def content(self) -> bytes:
        return b"".join([*itertools.chain.from_iterable(self.scans), JPEG_END])

    def ending_in(self, data: bytes) -> _TidyJpeg:
        """Replace the data of the last scan."""
        return self._replace(scans=[*self.scans[:-1], self.scans[-1]._replace(data=data)])


def _lacks_a_scan(data: Any) -> bool:
    """Say whether a progressive file was cut and closed between two scans.

    The strict decoder does not notice that. `data` must be a file that it has accepted.
    """
    content, at = memoryview(data), 2
    while (code := content[at + 1]) not in _LOSSY_FRAMES:
        at += 1 if code == 0xFF else 2 + 256 * content[at + 2] + content[at + 3]
        if code == START_OF_SCAN or at + 4 > len(content):  # Its frame is of a rare kind.
            return False
    if code not in _PROGRESSIVE_FRAMES:
        return False
    # Adding up the coefficients that scans finish is quick. Other bytes can look like a scan.
    file, finished = bytes(content), 0
    wanted = 64 * content[at + 9]
    while finished < wanted and (at := file.find(b"\xff\xda", at + 2)) > 0:
        end = at + 2 + int.from_bytes(file[at + 2 : at + 4], "big")
        first, last, bits = file[end - 3 : end].ljust(3, b"\xff")
        if not bits & 0xF:
            finished += file[at + 4] * (last + 1 - first)
    return finished != wanted and _tidy(file) is None


def _tidy(data: bytes) -> _TidyJpeg | None:
    """Split a file into scans. Return None if a scan, or a part between restarts, is missing."""
    scans, header, at = [], JPEG_START, 2
    frame, components = 0, b""
    bits_left: dict[tuple[int, int], int] = {}  # For later scans, by component and coefficient.
    while (marker := _MARKER.search(data, at)) and (code := marker[0][1]) != END_OF_IMAGE:
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        segment, fields = data[marker.start() : at], data[marker.end() + 2 : at]
        if code in _LOSSY_FRAMES:
            frame, components = code, fields[6::3]
        if code == START_OF_SCAN and len(fields) > 3:
            # Some phones write zeros there, which decoders ignore.
            coefficients = fields[-3:] if frame in _PROGRESSIVE_FRAMES else _ALL_COEFFICIENTS
            first, last, bits = coefficients
            for key in itertools.product(fields[1:-3:2], range(first, last + 1)):
                if bits_left.get(key, 0) != bits >> 4:
                    return None
                bits_left[key] = bits & 0xF
            following = _MARKER.search(data, at)
            start = at
            at = following.start() if following else len(data)
            scans.append(_Scan(header + segment[:-3] + coefficients, data[start:at]))
            header = b""
        elif code < JFIF or code == ADOBE:  # Adobe's and JFIF's say what colours mean.
            header += segment
        elif code == JFIF and fields.startswith(b"JFIF\0"):
            header += _PLAIN_JFIF
    has_every_scan = all(
        bits_left.get(key) == 0 for key in itertools.product(components, range(64))
    )
    if scans and has_every_scan and all(map(_has_restarts_in_order, scans)):
        return _TidyJpeg(scans, has_end=marker is not None)
    return None


def _has_every_pixel(jpeg: _TidyJpeg, flaw: str) -> bool:
    """Judge a file that the strict decoder refuses, with this `flaw`, even when it is tidy."""
    if _LOSS.search(flaw):
        return False
    *earlier_scans, last_scan = (scan.data for scan in jpeg.scans)
    unpadded = last_scan.rstrip(b"\0")
    endings = [
        jpeg.ending_in(last_scan[: len(unpadded) + zeros]) for zeros in range(_FINAL_ZEROS + 1)
    ]
    if any(bytes(HOLE_ZEROS) in data for data in (*earlier_scans, unpadded)):
        # A hole puts the decoder out of step with the data after it, and a flat area does not.
        fitting = (each for each in endings if "Corrupt JPEG data" not in _first_flaw(each))
        return any(map(_needs_no_more_data, fitting))
    if not jpeg.has_end or len(last_scan) - len(unpadded) >= SUSPECT_ZEROS:
        jpeg = endings[-1]
        flaw = _first_flaw(jpeg)
    if stray := _STRAY_BYTES.search(flaw):
        is_after_picture = stray[2] == "d9" and not earlier_scans
        if not is_after_picture and int(stray[1]) > _MOST_PADDING:
            return False
        if is_after_picture and _RESTART_SEGMENT not in jpeg.scans[0].header:
            return True  # The decoder had filled the picture by then.
    return not _LOSS.search(flaw) and _needs_no_more_data(jpeg)


def _decode_leniently(content: bytes, channels: int = 3, reduction: int = 1) -> np.ndarray | None:
    """Return (H, W, C) grey or BGR. Pillow, unlike OpenCV, keeps libjpeg from printing."""
    mode = "L" if channels == 1 else "RGB"
    try:
        image = JpegImageFile(io.BytesIO(content))
        image.draft(mode, (image.width // reduction, image.height // reduction))
        return np.atleast_3d(np.asarray(image.convert(mode)))[..., ::-1].copy()
    except PARSE_ERRORS:
        return None


def _has_restarts_in_order(scan: _Scan) -> bool:
    found = _RESTART.findall(scan.data)
    return found == list(itertools.islice(itertools.cycle(_RESTARTS), len(found)))


def _first_flaw(jpeg: _TidyJpeg) -> str:
    """Return the first flaw that the strict decoder meets. At any size, it reads all the data."""
    try:
        simplejpeg.decode_jpeg(jpeg.content, "BGR", min_width=1, min_height=1)
    except ValueError as error:
        return str(error)
    return ""


def _needs_no_more_data(jpeg: _TidyJpeg) -> bool:
    """Say whether the picture stays the same when each stretch of its data is made longer."""
    filled = [
        scan._replace(data=_RESTART.sub(_FILLER + rb"\g<0>", scan.data) + _FILLER_AFTER_SCAN)
        for scan in jpeg.scans
    ]
    before = _decode_leniently(jpeg.content)
    after = _decode_leniently(jpeg._replace(scans=filled).content)
    return before is not None and after is not None and np.array_equal(before, after)
