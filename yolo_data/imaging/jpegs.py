"""x"""

from __future__ import annotations

import io
import itertools
import re
from typing import Any, NamedTuple, Sequence

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from yolo_data.imaging.pillow_formats import PARSE_ERRORS

_COLOURS = {1: "GRAY", 3: "BGR"}
_MOST_PIXELS_PER_BYTE = 8 * 64  # Even in a flat picture, each block of 8x8 pixels takes a bit.


def is_jpeg(data: Any) -> bool:
    return bool(memoryview(data)[:2] == JPEG_START)


def is_too_short(byte_count: int, width: int, height: int) -> bool:
    """Ask before decoding, since libjpeg draws all that a header claims before it complains."""
    return byte_count * _MOST_PIXELS_PER_BYTE < width * height


def decoded_jpeg(
    data: Any,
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
        options["min_width"], options["min_height"] = (-(-side // reduction) for side in file_wh)
    try:
        image = np.asarray(simplejpeg.decode_jpeg(data, **options))
    except ValueError:  # It refuses every flaw, also those that cost no pixel.
        return _flawed_jpeg(bytes(data), options, channels, reduction)
    return None if lacks_a_scan(data) else image


def _flawed_jpeg(
    data: bytes, options: dict[str, Any], channels: int, reduction: int
) -> np.ndarray | None:
    jpeg = tidied(data)
    if jpeg is None:
        return None
    try:
        return np.asarray(simplejpeg.decode_jpeg(jpeg.content, **options))
    except ValueError as error:
        is_whole = has_every_pixel(jpeg, str(error))
    return leniently_decoded(jpeg.content, channels, reduction) if is_whole else None


JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
SUSPECT_ZEROS = 16  # Fewer in a row cost a few blocks at most.
HOLE_ZEROS = 512  # A sector, which is the least that a drive loses.
_FINAL_ZEROS = 2  # The last block of a whole picture may end in this many.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Any but the restart markers within a scan.
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_RESTARTS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]  # They take turns, in this order.
_FRAMES, _PROGRESSIVE_FRAMES = b"\xc0\xc1\xc2\xc9\xca", b"\xc2\xca"
_END_OF_IMAGE, _START_OF_SCAN, _FIRST_METADATA, _ADOBE = 0xD9, 0xDA, 0xE0, 0xEE
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_ALL_COEFFICIENTS = bytes([0, 63, 0])  # How the header of a scan ends, unless it is progressive.
_FILLER = b"Z" * 16  # Data for a decoder that wants more.
_FILLER_AFTER_SCAN = _FILLER.join([b"", *_RESTARTS, b""])  # It may wait for any restart marker.
# These two match libjpeg's messages.
_LOSS = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST")
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_PADDING = 64  # Bytes. More, in the middle of a picture, were left by a decoder out of step.
_RESTART_INTERVAL = b"\xff\xdd\x00\x04"


class _Scan(NamedTuple):
    header: bytes  # With all the segments since the scan before.
    data: bytes


class TidyJpeg(NamedTuple):
    """A JPEG without metadata, and without stray bytes between its segments."""

    scans: list[_Scan]
    has_end: bool  # Whether the file had its end marker.

    @property
    def content(self) -> bytes:
        return b"".join([*itertools.chain.from_iterable(self.scans), JPEG_END])

    def ending_in(self, data: bytes) -> TidyJpeg:
        """Replace the data of the last scan."""
        return self._replace(scans=[*self.scans[:-1], self.scans[-1]._replace(data=data)])


def lacks_a_scan(data: Any) -> bool:
    """Tell a progressive file that was cut and closed between two scans.

    The strict decoder accepts that. It must have accepted `data`.
    """
    content, at = memoryview(data), 2
    while (code := content[at + 1]) not in _FRAMES:
        at += 1 if code == 0xFF else 2 + 256 * content[at + 2] + content[at + 3]
        if code == _START_OF_SCAN or at + 4 > len(content):  # Its frame is of a rare kind.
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
    return finished != wanted and tidied(file) is None


def tidied(data: bytes) -> TidyJpeg | None:
    """Return None if a scan, or a part of one between restart markers, is missing."""
    scans, header, at = [], JPEG_START, 2
    frame, components = 0, b""
    bits_left: dict[tuple[int, int], int] = {}  # For later scans, by component and coefficient.
    while (marker := _MARKER.search(data, at)) and (code := marker[0][1]) != _END_OF_IMAGE:
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        segment, fields = data[marker.start() : at], data[marker.end() + 2 : at]
        if code in _FRAMES:
            frame, components = code, fields[6::3]
        if code == _START_OF_SCAN and len(fields) > 3:
            # Some phones write zeros there, which decoders ignore.
            coefficients = fields[-3:] if frame in _PROGRESSIVE_FRAMES else _ALL_COEFFICIENTS
            first, last, bits = coefficients
            for key in itertools.product(fields[1:-3:2], range(first, last + 1)):
                if bits_left.get(key, 0) != bits >> 4:
                    return None
                bits_left[key] = bits & 0xF
            following = _MARKER.search(data, at)
            start, at = at, following.start() if following else len(data)
            scans.append(_Scan(header + segment[:-3] + coefficients, data[start:at]))
            header = b""
        elif code < _FIRST_METADATA or code == _ADOBE:  # Adobe's and JFIF's say what colours mean.
            header += segment
        elif code == _FIRST_METADATA and fields.startswith(b"JFIF\0"):
            header += _PLAIN_JFIF
    has_every_scan = all(
        bits_left.get(key) == 0 for key in itertools.product(components, range(64))
    )
    if scans and has_every_scan and all(map(_has_restarts_in_order, scans)):
        return TidyJpeg(scans, has_end=marker is not None)
    return None


def has_every_pixel(jpeg: TidyJpeg, complaint: str) -> bool:
    """Judge a file that the strict decoder refuses, with this `complaint`, even when it is tidy."""
    if _LOSS.search(complaint):
        return False
    *earlier_scans, last_scan = (scan.data for scan in jpeg.scans)
    unpadded = last_scan.rstrip(b"\0")
    endings = [
        jpeg.ending_in(last_scan[: len(unpadded) + zeros]) for zeros in range(_FINAL_ZEROS + 1)
    ]
    if any(bytes(HOLE_ZEROS) in data for data in (*earlier_scans, unpadded)):
        # A hole puts the decoder out of step with the data after it, and a flat area does not.
        fitting = (each for each in endings if "Corrupt JPEG data" not in _complaint(each))
        return any(map(_needs_no_more, fitting))
    if not jpeg.has_end or len(last_scan) - len(unpadded) >= SUSPECT_ZEROS:
        jpeg = endings[-1]
        complaint = _complaint(jpeg)
    if stray := _STRAY_BYTES.search(complaint):
        is_after_picture = stray[2] == "d9" and not earlier_scans
        if not is_after_picture and int(stray[1]) > _MOST_PADDING:
            return False
        if is_after_picture and _RESTART_INTERVAL not in jpeg.scans[0].header:
            return True  # The decoder had drawn all of it by then.
    return not _LOSS.search(complaint) and _needs_no_more(jpeg)


def leniently_decoded(content: bytes, channels: int = 3, reduction: int = 1) -> np.ndarray | None:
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


def _complaint(jpeg: TidyJpeg) -> str:
    """Return the first flaw that the strict decoder meets. At any size, it reads all the data."""
    try:
        simplejpeg.decode_jpeg(jpeg.content, "BGR", min_width=1, min_height=1)
    except ValueError as error:
        return str(error)
    return ""


def _needs_no_more(jpeg: TidyJpeg) -> bool:
    """No pixel is missing if more data, before each marker that ends some, changes none."""
    filled = [
        scan._replace(data=_RESTART.sub(_FILLER + rb"\g<0>", scan.data) + _FILLER_AFTER_SCAN)
        for scan in jpeg.scans
    ]
    before = leniently_decoded(jpeg.content)
    after = leniently_decoded(jpeg._replace(scans=filled).content)
    return before is not None and after is not None and np.array_equal(before, after)
