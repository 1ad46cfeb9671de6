"""The label cache: one file for each split, of `.npy` arrays laid end to end.

The first array is the UTF-8 of a JSON header, which holds the format version, the keys and all
that is not an array. One file can be replaced atomically, where a folder of them cannot.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import uuid
import zlib
from array import array
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.errors import warn
from yolo_data.index.notes import Kind, Note
from yolo_data.index.reader import CocoIds, ScanInputs, Source
from yolo_data.index.record import Index
from yolo_data.index.scan import scan

FORMAT_VERSION = 1  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
_ARRAYS = ("path_bytes", "path_offsets", "image_wh", "orientations", "box_rows", "box_offsets")
_PLAIN_FIELDS = ("polygon_count", "origin", "has_names")
_CLOCK_TICK_SECONDS = 0.02  # File times come from a coarse clock.


def cached_scan(source: Source, folder: Path, trust_cache: bool) -> Index:
    name = hashlib.sha256(ascii(source).encode()).hexdigest()[:24]
    file = folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"
    stored = _load(file)
    if stored and trust_cache:
        return stored[0]
    inputs = source.scan_inputs()
    # Each key is taken before its files are read, so that no edit can slip between.
    label_key = _label_key(inputs)
    if stored:
        index, header = stored
        if header["label_key"] == label_key and header["image_key"] == _stamps(header["images"]):
            return index
    listing = inputs.listing()
    keys = {"label_key": label_key, "image_key": _stamps(listing.images), "images": listing.images}
    index = scan(listing, source.origin)
    if not _has_unplaced_images(index):
        _save(file, index, keys)
    return index


def origin_of(file: Path) -> str:
    """Name a cache file's dataset. If it is damaged, numpy's or json's error passes through."""
    return str(json.loads(np.load(file, allow_pickle=False).tobytes())["origin"])


def _has_unplaced_images(index: Index) -> bool:
    """Tell whether a whole folder is missing. No key can watch all the places it may turn up in."""
    lost = {os.path.dirname(note.path) for note in index.notes if note.kind is Kind.MISSING_IMAGE}
    return bool(lost and lost - {os.path.dirname(index.path(i)) for i in range(len(index))})


def _label_key(inputs: ScanInputs) -> str:
    facts = ascii((inputs.facts, "\n".join(inputs.files), _stamps(inputs.files)))
    return hashlib.sha256(facts.encode()).hexdigest()


def _stamps(paths: Sequence[str]) -> str:
    """Digest sizes and times. The change time catches a copy that keeps the modification time."""
    stamps = array("d")
    for path in paths:
        try:
            stat = os.stat(path)
            stamps.extend((stat.st_size, stat.st_mtime, stat.st_ctime))
        except OSError:
            stamps.extend((-1, 0, 0))
    # An edit within the tick of the last one would keep its time, so let that tick pass.
    if abs(time.time() - max(stamps[2::3], default=0)) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)
    return hashlib.sha256(stamps).hexdigest()


def _load(file: Path) -> tuple[Index, dict[str, Any]] | None:
    try:
        with open(file, "rb") as stream:
            *parts, checksums = (
                np.load(stream, allow_pickle=False) for _ in range(len(_ARRAYS) + 2)
            )
        header = json.loads(parts[0].tobytes())
        if header["version"] != FORMAT_VERSION or checksums.tolist() != _checksums(parts):
            return None
        index = Index(
            **dict(zip(_ARRAYS, parts[1:])),
            **{name: header[name] for name in _PLAIN_FIELDS},
            names=tuple(header["names"]),
            notes=tuple(Note(Kind[kind], *rest) for kind, *rest in header["notes"]),
            label_places=tuple(header["label_places"]),
            coco_ids=header["coco_ids"] and CocoIds(*header["coco_ids"]),
        )
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None
    return index, header


def _save(file: Path, index: Index, keys: dict[str, Any]) -> None:
    header = {
        "version": FORMAT_VERSION,
        "notes": [(note.kind.name, *note[1:]) for note in index.notes],
        **{
            name: getattr(index, name)
            for name in (*_PLAIN_FIELDS, "names", "label_places", "coco_ids")
        },
        **keys,
    }
    parts = [np.frombuffer(json.dumps(header).encode(), np.uint8)]
    parts += [getattr(index, name) for name in _ARRAYS]
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as stream:
            for part in (*parts, np.array(_checksums(parts))):
                np.save(stream, part, allow_pickle=False)
        os.replace(partial, file)
    except OSError as error:
        warn(
            f"Cannot write the label cache in {file.parent} ({error.strerror}), so every run will "
            "scan the dataset. Set YOLO_DATA_CACHE to a folder that can be written."
        )
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksums(parts: Sequence[np.ndarray]) -> list[int]:
    return [zlib.crc32(part.tobytes(), zlib.crc32(repr(part.shape).encode())) for part in parts]
