"""The label cache: one file for each split, of `.npy` arrays laid end to end.

The first array is the UTF-8 of a JSON header, which holds the format version, the key and all
that is not an array. One file can be replaced atomically, where a folder of them cannot.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
import time
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from yolo_data.errors import warn
from yolo_data.index.layout import Listing, Source
from yolo_data.index.notes import Kind, Note
from yolo_data.index.record import Index

FORMAT_VERSION = 1  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
_ARRAYS = ("path_bytes", "path_offsets", "image_wh", "orientations", "box_rows", "box_offsets")
_CLOCK_TICK_NS = 20_000_000  # File times come from a coarse clock.


def cache_file(folder: Path, source: Source) -> Path:
    name = hashlib.sha256(ascii(source).encode()).hexdigest()[:24]
    return folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"


def listing_key(listing: Listing) -> str:
    """Digest all that a scan depends on. Call it before the scan, so that no edit slips between."""
    digest = hashlib.sha256(ascii((listing.rules, listing.notes)).encode())
    newest_change = 0
    for paths in (listing.images, listing.label_files):
        digest.update(os.fsencode("\0".join(path or "" for path in paths)))
        for path in filter(None, paths):
            try:
                stat = os.stat(path)
            except OSError:
                digest.update(b"absent")
                continue
            # The change time also catches a copy that keeps the old modification time.
            digest.update(struct.pack("qqq", stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            newest_change = max(newest_change, stat.st_ctime_ns)
    # An edit within the tick of the last one would keep its time, so let that tick pass.
    if abs(time.time_ns() - newest_change) < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)
    return digest.hexdigest()


def load_cached(file: Path, key: str | None) -> Index | None:
    """Return None unless `file` is whole and was made with `key`. A `key` of None matches any."""
    try:
        with open(file, "rb") as stream:
            header = json.loads(np.load(stream, allow_pickle=False).tobytes())
            if header["version"] != FORMAT_VERSION or key not in (None, header["key"]):
                return None
            arrays = {name: np.load(stream, allow_pickle=False) for name in _ARRAYS}
        if header["checksum"] != _checksum(arrays):
            return None
        return Index(
            **arrays,
            names=tuple(header["names"]),
            notes=tuple(Note(Kind[kind], *rest) for kind, *rest in header["notes"]),
            polygon_count=header["polygon_count"],
            origin=header["origin"],
            label_folders=tuple(header["label_folders"]),
            has_names=header["has_names"],
        )
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def origin_of(file: Path) -> str:
    """Name a cache file's dataset. If it is damaged, numpy's or json's error passes through."""
    return str(json.loads(np.load(file, allow_pickle=False).tobytes())["origin"])


def save_cached(file: Path, key: str, index: Index) -> None:
    arrays = {name: getattr(index, name) for name in _ARRAYS}
    header = {
        "version": FORMAT_VERSION,
        "key": key,
        "checksum": _checksum(arrays),
        "names": index.names,
        "notes": [(note.kind.name, *note[1:]) for note in index.notes],
        "polygon_count": index.polygon_count,
        "origin": index.origin,
        "label_folders": index.label_folders,
        "has_names": index.has_names,
    }
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as stream:
            for array in (np.frombuffer(json.dumps(header).encode(), np.uint8), *arrays.values()):
                np.save(stream, array, allow_pickle=False)
        os.replace(partial, file)
    except OSError as error:
        warn(
            f"Cannot write the label cache in {file.parent} ({error.strerror}), so every run will "
            "scan the dataset. Set YOLO_DATA_CACHE to a folder that can be written."
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(arrays: dict[str, Any]) -> list[int]:
    return [zlib.crc32(array.tobytes()) for array in arrays.values()]
