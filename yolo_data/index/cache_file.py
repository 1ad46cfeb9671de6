"""The label cache's file: one for each split, of `.npy` arrays laid end to end.

The first array is the UTF-8 of a JSON header, which holds the format version, the keys and all
that is not an array. One file can be replaced atomically, where a folder of them cannot.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import warn
from yolo_data.index.inventory import Inventory
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import Part
from yolo_data.index.reader import CocoIds
from yolo_data.index.record import Index

FORMAT_VERSION = 2  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
_ARRAYS = (
    *("path_bytes", "path_offsets", "image_wh", "orientations", "content_keys"),
    *("box_rows", "box_offsets"),
)
_PLAIN_FIELDS = ("polygon_count", "origin", "has_names")


@dataclass(frozen=True)
class Scanned:
    index: Index
    label_key: str
    image_key: str
    images: list[str]  # Those that were left out too.


class Stored(NamedTuple):
    scanned: Scanned
    inventory: Inventory
    inventory_key: str


def origin_of(file: Path) -> str:
    """Name a cache file's dataset. If it is damaged, numpy's or json's error passes through."""
    return str(json.loads(np.load(file, allow_pickle=False).tobytes())["origin"])


def load(file: Path) -> Stored | None:
    try:
        with open(file, "rb") as stream:
            *parts, checksums = (
                np.load(stream, allow_pickle=False) for _ in range(len(_ARRAYS) + 2)
            )
        header = json.loads(parts[0].tobytes())
        if header["version"] != FORMAT_VERSION or checksums.tolist() != _checksums(parts):
            return None
        scanned = Scanned(_index_in(header, dict(zip(_ARRAYS, parts[1:]))), *header["scanned"])
        notes, copies, *rest = header["inventory"]
        inventory = Inventory(_notes_in(notes), _notes_in(copies), *rest)
        return Stored(scanned, inventory, header["inventory_key"])
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def save(file: Path, stored: Stored) -> None:
    scanned = stored.scanned
    index, (part,) = scanned.index, scanned.index.parts
    header = {
        "version": FORMAT_VERSION,
        **{name: getattr(index, name) for name in (*_PLAIN_FIELDS, "names", "label_places")},
        "root": part.root,
        "coco_ids": part.coco_ids,
        "notes": _plain(index.notes),
        "scanned": (scanned.label_key, scanned.image_key, scanned.images),
        "inventory": (*map(_plain, stored.inventory[:2]), *stored.inventory[2:]),
        "inventory_key": stored.inventory_key,
    }
    parts = [np.frombuffer(json.dumps(header).encode(), np.uint8)]
    parts += [getattr(index, name) for name in _ARRAYS]
    partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as stream:
            for array in (*parts, np.array(_checksums(parts))):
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


def _index_in(header: dict[str, Any], arrays: dict[str, Any]) -> Index:
    names, count = tuple(header["names"]), len(arrays["image_wh"])
    ids = header["coco_ids"] and CocoIds(*header["coco_ids"])
    return Index(
        **arrays,
        **{name: header[name] for name in _PLAIN_FIELDS},
        part_ids=np.zeros(count, np.int64),
        part_rows=np.arange(count),
        parts=(Part.as_read(header["root"], header["origin"], names, ids),),
        names=names,
        notes=_notes_in(header["notes"]),
        label_places=tuple(header["label_places"]),
    )


def _plain(notes: Sequence[Note]) -> list[Any]:
    return [(note.kind.name, *note[1:]) for note in notes]


def _notes_in(rows: list[Any]) -> tuple[Note, ...]:
    return tuple(
        Note(Kind[kind], path, line, detail, image, tuple(box))
        for kind, path, line, detail, image, box in rows
    )


def _checksums(parts: Sequence[np.ndarray]) -> list[int]:
    return [zlib.crc32(part.tobytes(), zlib.crc32(repr(part.shape).encode())) for part in parts]
