"""Decoded images in one sparse file, which ranks and later runs share.

The file is a JSON header, a record for each image, and then the images. A record holds a stamp of
the image's file and a checksum of its pixels, and is trusted only if both match. So a kill, a power
cut or a race leaves at worst an image to decode again, and no process needs a lock.

Computing that checksum takes longer than rendering the image. So a run does it once for each image,
and compares every later read with a plain sum of the same pixels.

It is read and written by offset, and not mapped: a full disk is then an error and not a SIGBUS.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError, warn
from yolo_data.pixels.budget import GB, Budget, disk_budget
from yolo_data.pixels.decoder import PIXELS_VERSION, HostDecoder
from yolo_data.storage.cache_folder import cache_folder, make_private_folder
from yolo_data.support.fingerprint import digest, fingerprint_of

FORMAT_VERSION = PIXELS_VERSION  # Add 1 to it for each change of the layout.
PATTERN = "pixels/*.v*.pixels"
_HEADER_BYTES = 4096
_MOST_SOURCES = 24  # So that the header fits.
_RECORD = struct.Struct("<qqqq")  # The file's size, its two times, and a checksum.
_UNCHECKED = -1
_REFUSALS = (errno.EROFS, errno.EACCES, errno.EPERM)


def open_disk_cache(
    dataset: DatasetSettings, is_training: bool, decoder: HostDecoder
) -> DiskCache | None:
    """Open a split's cache within its budget. If the file cannot be used, warn and return None."""
    if not decoder.index.has_versions:
        raise DataError(
            "The disk cache cannot tell whether the image of a record has changed, if its "
            "size is given and it has not been read. Leave out 'size', or use the ram cache."
        )
    file = cache_file(cache_folder(dataset.split(is_training).cache_path), decoder)
    image_bytes = decoder.stored_bytes
    try:
        cache = DiskCache(file, decoder)
        if not cache.is_read_only:
            budget = Budget(dataset.cache_budget_gb * GB or disk_budget(file))
            cache.count = budget.fitting(image_bytes)
            budget.warn_if_partial("disk", image_bytes, cache.count)
        elif (held := cache.count_held()) < len(image_bytes):
            cache.count = held
            warn(
                f"The pixel cache {file} cannot be written, and holds {held} of {len(image_bytes)} "
                "images as their files are now. The rest are decoded every epoch. Run yolo-data "
                "cache build where it can be written."
            )
    except OSError as error:
        warn(f"Cannot use the pixel cache {file} ({error.strerror}), so there is none.")
        return None
    return cache


class Contents(NamedTuple):
    """What `yolo-data cache list` shows of a cache file."""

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
    owner = digest(index.origin, decoder.size.label, decoder.channels, *decoder.variant)[:16]
    layout = fingerprint_of(index.path_bytes, decoder.stored_wh, index.orientations)
    return folder / "pixels" / f"{owner}-{layout}.v{FORMAT_VERSION}.pixels"


def contents_of(file: Path) -> Contents:
    """Describe a cache file. Raises OSError, ValueError or KeyError if it is not one."""
    with open(file, "rb") as stream:
        header = json.loads(stream.read(_HEADER_BYTES))
        records = _RECORD.iter_unpack(stream.read(header["images"] * _RECORD.size))
        held = sum(size > 0 for size, *_ in records)
    sources = header.get("sources", [])
    return Contents(header["origin"], header["image_size"], held, header["images"], sources)


class _Descriptor:
    """A file that closes when its last user lets go, so that its number is not reused early."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone by then.
        close(self.number)


class DiskCache:
    """Writes only the first `count` images, and reads any that its file holds."""

    def __init__(self, file: Path, decoder: HostDecoder) -> None:
        """Open or create `file`, or else open it for reading. Raises OSError if all that fails."""
        self.count, self.file, self._index = len(decoder.index), file, decoder.index
        self._offsets = np.cumsum(np.append(_record_offset(self.count), decoder.stored_bytes))
        self._sums = np.full(self.count, _UNCHECKED)  # Of pixels that have matched their checksum.
        self._descriptor: _Descriptor | None = None
        self.is_read_only = False
        try:
            self._open_for_writing(decoder)
        except OSError as error:
            if error.errno not in _REFUSALS or not os.path.isfile(file):
                raise
            self._descriptor, self.is_read_only = _Descriptor(os.open(file, os.O_RDONLY)), True

    def count_held(self) -> int:
        """Count the images that were saved from their files as those are now."""
        records = np.zeros((len(self._index), 4), "<i8")
        self._read(records.reshape(-1).view(np.uint8), _HEADER_BYTES)
        stamps = np.column_stack([self._index.spans[:, 2], self._index.versions])
        return int((records[:, :3] == stamps).all(axis=1).sum())

    def holds(self, image_id: int) -> bool:
        """Say, without reading its pixels, whether `load` is likely to give an image."""
        return self._checksum_of(image_id) is not None

    def load(self, image_id: int, out: np.ndarray) -> bool:
        """Fill flat `out` and return True, if the image is held."""
        offset, known_sum = self._offsets.item(image_id), self._sums.item(image_id)
        if known_sum != _UNCHECKED:
            if self._read(out, offset) and _sum_of(out) == known_sum:
                return True
            self._sums[image_id] = _UNCHECKED
            return False
        checksum = self._checksum_of(image_id)
        if checksum is None or not self._read(out, offset) or zlib.crc32(out.data) != checksum:
            return False
        self._sums[image_id] = _sum_of(out)
        return True

    def save(self, image_id: int, image: np.ndarray) -> None:
        if image_id >= self.count or self.is_read_only:
            return
        try:
            self._write(image.data, int(self._offsets[image_id]))
            record = _RECORD.pack(*self._stamp(image_id), zlib.crc32(image.data))
            self._write(record, _record_offset(image_id))
            self._sums[image_id] = _sum_of(image)
        except OSError as error:
            was_writing, self.count = self.count > 0, 0
            if was_writing:
                warn(f"Cannot add to {self.file} ({error.strerror}). It keeps what it holds.")

    def close(self) -> None:
        """Let go of the file. Every later load misses, and every save does nothing."""
        self._descriptor = None

    def _open_for_writing(self, decoder: HostDecoder) -> None:
        file = self.file
        make_private_folder(file.parent)
        self._descriptor = _Descriptor(os.open(file, os.O_RDWR | os.O_CREAT, 0o666))
        for outdated in file.parent.glob(f"{file.name.split('-')[0]}-*.v{FORMAT_VERSION}.pixels"):
            if outdated != file:
                outdated.unlink(missing_ok=True)
        header = {
            "version": FORMAT_VERSION,
            "origin": decoder.index.origin[:300],
            "image_size": decoder.size.label,
            "channels": decoder.channels,
            "images": len(decoder.index),
        }
        origins = [part.origin for part in decoder.index.parts]
        if origins != [header["origin"]]:
            header["sources"] = list(map(source_digest, dict.fromkeys(origins)))[:_MOST_SOURCES]
        # Every process writes the same header, so they may all do it at once.
        self._write(json.dumps(header).encode().ljust(_HEADER_BYTES), 0)

    def _stamp(self, image_id: int) -> list[int]:
        """Return a file's size and times from the index, so that a hit costs no request."""
        return [self._index.spans.item(image_id, 2), *self._index.versions[image_id].tolist()]

    def _checksum_of(self, image_id: int) -> int | None:
        record = np.empty(_RECORD.size, np.uint8)
        if not self._read(record, _record_offset(image_id)):
            return None
        *stamp, checksum = _RECORD.unpack(record.data)
        return checksum if stamp == self._stamp(image_id) else None

    def _read(self, out: np.ndarray, offset: int) -> bool:
        """Say whether flat `out` was filled."""
        descriptor = self._descriptor
        if descriptor is None:
            return False
        try:
            return os.preadv(descriptor.number, [out.data], offset) == len(out)
        except OSError:
            return False

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        descriptor, unwritten = self._descriptor, memoryview(data)
        # A write that fills the disk is short, and only the next one fails.
        while descriptor and unwritten:
            written = os.pwrite(descriptor.number, unwritten, offset)
            unwritten, offset = unwritten[written:], offset + written


def _sum_of(pixels: np.ndarray) -> int:
    """Add up flat bytes as words of 64 bits, wrapping around."""
    length = len(pixels) - len(pixels) % 8
    total = int(np.add.reduce(pixels[:length].view(np.uint64)))
    total += int.from_bytes(pixels[length:].tobytes(), "little")
    return total % (2**63 - 1)  # It fits an int64, and still depends on the highest bit.


def _record_offset(image_id: int) -> int:
    return _HEADER_BYTES + image_id * _RECORD.size
