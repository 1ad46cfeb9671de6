"""What the label cache keeps of a split, and its form as a header and arrays."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import warn
from yolo_data.imaging.value_samples import ValueSample
from yolo_data.index import IMAGE_COLUMNS, Index
from yolo_data.index.geometry import ARRAYS as GEOMETRY_ARRAYS
from yolo_data.index.geometry import Geometry, Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds, Part, ScoringMarks
from yolo_data.reading.inventory import Inventory
from yolo_data.storage import array_files
from yolo_data.storage.containers import ByteRanges, RowGroup

FORMAT_VERSION = 4  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
_ARRAYS = ("path_bytes", "path_offsets", "box_rows", "box_offsets", *IMAGE_COLUMNS)
_PLAIN_FIELDS = ("polygon_count", "origin", "has_names")
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (ByteRanges, RowGroup)}


@dataclass(frozen=True, eq=False)
class ScanResult:
    index: Index
    label_key: str
    image_key: str
    images: np.ndarray  # The `packed` paths of its image files, with those that were left out.


class CacheEntry(NamedTuple):
    scanned: ScanResult
    inventory: Inventory
    inventory_key: str

    @property
    def keys(self) -> list[str]:
        return [self.scanned.label_key, self.scanned.image_key, self.inventory_key]


def origin_of(file: Path) -> str:
    return str(array_files.header_of(file)["origin"])


def load(file: Path) -> CacheEntry | None:
    try:
        header, (images, marked_objects, regions, *arrays) = array_files.load(file)
        if header["version"] != FORMAT_VERSION:
            return None
        index = _index_in(header, arrays, ScoringMarks(marked_objects, regions))
        scanned = ScanResult(index, images=images, **header["keys"])
        notes, copies, *rest = header["inventory"]
        inventory = Inventory(_notes_in(notes), _notes_in(copies), *rest)
        return CacheEntry(scanned, inventory, header["inventory_key"])
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def save(file: Path, stored: CacheEntry) -> bool:
    scanned = stored.scanned
    index, (part,) = scanned.index, scanned.index.parts
    containers: Any = part.containers
    header = {
        "version": FORMAT_VERSION,
        **{name: getattr(index, name) for name in (*_PLAIN_FIELDS, "names", "label_places")},
        "root": part.root,
        "coco_ids": part.coco_ids,
        "stated_channels": part.stated_channels,
        "value_samples": part.value_samples,
        "containers": [(type(each).__name__, *dataclasses.astuple(each)) for each in containers],
        "notes": _plain(index.notes),
        "keys": {"label_key": scanned.label_key, "image_key": scanned.image_key},
        "inventory": (*map(_plain, stored.inventory[:2]), *stored.inventory[2:]),
        "inventory_key": stored.inventory_key,
    }
    arrays = [scanned.images, *part.marks, *(getattr(index, name) for name in _ARRAYS)]
    if geometry := index.geometry:
        header["geometry"] = (geometry.task, *geometry.skeleton)
        arrays += (getattr(geometry, name) for name in GEOMETRY_ARRAYS)
    try:
        array_files.save(file, header, arrays)
    except OSError as error:
        warn(
            f"Cannot write the label cache in {file.parent} ({error.strerror or error}), so every "
            "run will scan the dataset. Set YOLO_DATA_CACHE to a folder that can be written."
        )
        return False
    return True


def _index_in(header: dict[str, Any], arrays: list[Any], marks: ScoringMarks) -> Index:
    names, ids = tuple(header["names"]), header["coco_ids"] and CocoIds(*header["coco_ids"])
    containers = [_CONTAINERS[kind](*fields) for kind, *fields in header["containers"]]
    geometry = None
    if "geometry" in header:
        (task, *skeleton), (points, offsets, keypoints) = header["geometry"], arrays[len(_ARRAYS) :]
        geometry = Geometry(task, points, offsets, keypoints, Skeleton(*map(tuple, skeleton)))
    part = dataclasses.replace(
        Part.as_read(header["root"], header["origin"], names, ids, containers),
        stated_channels=header["stated_channels"],
        value_samples=tuple(ValueSample(*row) for row in header["value_samples"]),
        marks=marks,
    )
    return Index(
        **dict(zip(_ARRAYS, arrays)),
        geometry=geometry,
        **{name: header[name] for name in _PLAIN_FIELDS},
        parts=(part,),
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
