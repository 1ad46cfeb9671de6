"""Decoded images in one sparse file, which ranks and later runs share.

The file is a JSON header, a record for each image, and then the images. A record holds a stamp of
the image's file and a checksum of its pixels, and is trusted only if both match. So a kill, a power
cut or a race leaves at worst an image to decode again, and no process needs a lock.

It is read and written by offset, and not mapped: a full disk is then an error and not a SIGBUS.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_data.errors import warn
from yolo_data.pixels.decoder import PIXELS_VERSION, HostDecoder

FORMAT_VERSION = PIXELS_VERSION  # Add 1 to it for each change of the layout.
PATTERN = "pixels/*.v*.pixels"
_HEADER_BYTES = 4096
_MOST_SOURCES = 24  # So that the header fits.
_RECORD = struct.Struct(
    "<qqqq"
)  # The file's size and version, which is its two times, and a checksum.


class Contents(NamedTuple):
    origin: str
    image_size: int | str
    held: int  # Images that have been written.
    images: int
    sources: list[str]  # For a subset or a mix, the `source_digest` of what it was made from.


def source_digest(origin: str) -> str:
    return hashlib.sha256(ascii(origin).encode()).hexdigest()[:8]


def cache_file(folder: Path, decoder: HostDecoder) -> Path:
    """Name a file after its dataset and settings, and then after how it lays out the images."""
    index = decoder.index
    owner = ascii((index.origin, decoder.size.label, decoder.channels, *decoder.variant)).encode()
    layout = b"".join(
        a.tobytes() for a in (index.path_bytes, decoder.stored_wh, index.orientations)
    )
    names = (hashlib.sha256(part).hexdigest()[:16] for part in (owner, layout))
    return folder / "pixels" / f"{'-'.join(names)}.v{FORMAT_VERSION}.pixels"


def contents_of(file: Path) -> Contents:
    """Describe a cache file. Raises OSError, ValueError or KeyError if it is not one."""
    with open(file, "rb") as stream:
        header = json.loads(stream.read(_HEADER_BYTES))
        records = _RECORD.iter_unpack(stream.read(header["images"] * _RECORD.size))
        held = sum(size > 0 for size, *_ in records)
    sources = header.get("sources", [])
    return Contents(header["origin"], header["image_size"], held, header["images"], sources)


class DiskCache:
    """A CopyingCache. It writes only the first `count` images, and reads any that it holds."""

    def __init__(self, file: Path, decoder: HostDecoder, count: int) -> None:
        """Open or create `file`. Raises OSError if that cannot be done."""
        self.count, self.file, self._index = count, file, decoder.index
        image_count = len(decoder.index)
        self._offsets = np.cumsum(np.append(_record_offset(image_count), decoder.stored_bytes))
        self._checksums = np.full(image_count, -1)  # So that pixels are checked once in a run.

        file.parent.mkdir(parents=True, exist_ok=True)
        for outdated in file.parent.glob(f"{file.name.split('-')[0]}-*.v{FORMAT_VERSION}.pixels"):
            if outdated != file:
                outdated.unlink(missing_ok=True)
        file.touch()
        # Closed when the last thread that may use it lets go, so its number cannot be reused early.
        self._stream = open(file, "r+b", buffering=0)  # noqa: SIM115
        header = {
            "version": FORMAT_VERSION,
            "origin": decoder.index.origin[:300],
            "image_size": decoder.size.label,
            "channels": decoder.channels,
            "images": image_count,
        }
        origins = [part.origin for part in decoder.index.parts]
        if origins != [header["origin"]]:
            header["sources"] = list(map(source_digest, dict.fromkeys(origins)))[:_MOST_SOURCES]
        # Every process writes the same header, so they may all do it at once.
        self._write(json.dumps(header).encode().ljust(_HEADER_BYTES), 0)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self._stream.close()

    def holds(self, image_id: int) -> bool:
        return self._checksum_of(image_id) is not None

    def load(self, image_id: int, out: np.ndarray) -> bool:
        if (expected := self._checksum_of(image_id)) is None:
            return False
        try:
            if os.preadv(self._stream.fileno(), [out.data], self._offsets[image_id]) < len(out):
                return False
        except OSError:
            return False
        if self._checksums[image_id] != expected:
            self._checksums[image_id] = zlib.crc32(out.data)
        return bool(self._checksums[image_id] == expected)

    def save(self, image_id: int, image: np.ndarray) -> None:
        if image_id >= self.count:
            return
        try:
            self._write(image.data, int(self._offsets[image_id]))
            record = _RECORD.pack(*self._stamp(image_id), zlib.crc32(image.data))
            self._write(record, _record_offset(image_id))
        except OSError as error:
            was_writing, self.count = self.count > 0, 0
            if was_writing:
                warn(f"Cannot add to {self.file} ({error.strerror}). It keeps what it holds.")

    def _stamp(self, image_id: int) -> list[int]:
        """It comes from the index, so that a hit costs no request to the dataset's storage."""
        return [self._index.spans.item(image_id, 2), *self._index.versions[image_id].tolist()]

    def _checksum_of(self, image_id: int) -> int | None:
        try:
            packed = os.pread(self._stream.fileno(), _RECORD.size, _record_offset(image_id))
        except OSError:
            return None
        *stamp, checksum = _RECORD.unpack(packed.ljust(_RECORD.size, b"\0"))
        return checksum if stamp == self._stamp(image_id) else None

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        rest = memoryview(data)
        while rest:  # A write that fills the disk is short, and only the next one fails.
            written = os.pwrite(self._stream.fileno(), rest, offset)
            rest, offset = rest[written:], offset + written


def _record_offset(image_id: int) -> int:
    return _HEADER_BYTES + image_id * _RECORD.size
