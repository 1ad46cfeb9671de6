"""The two files that the label cache keeps for a split: its entry and its journal.

Each is a JSON header and some arrays. A file that is damaged or of another version loads as None.
"""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import warn
from yolo_data.imaging.value_samples import ValueSample
from yolo_data.index import IMAGE_COLUMNS, Index
from yolo_data.index.geometry import Geometry, Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds, Part, ScoringMarks
from yolo_data.reading.inventory import Inventory
from yolo_data.reading.stamps import StampedFiles
from yolo_data.storage import array_files
from yolo_data.storage.containers import ByteRanges, RowGroup

FORMAT_VERSION = 5  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
JOURNAL_PATTERN = "journals/*.v[0-9]*"
_INDEX_FIELDS = ("origin", "names", "has_names", "polygon_count", "label_paths")
_PART_FIELDS = ("root", "coco_ids", "stated_channels", "value_samples")
_INDEX_ARRAYS = ("path_bytes", "path_offsets", "box_rows", "box_offsets", *IMAGE_COLUMNS)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (ByteRanges, RowGroup)}


@dataclasses.dataclass(frozen=True, eq=False)
class CacheEntry:
    index: Index  # As the scan gave it.
    image_paths: np.ndarray  # From `pack_paths`, with the images that the scan left out.
    content_key: str  # A digest of all that the scan depends on.
    inventory: Inventory
    inventory_key: str  # A digest of the splits and the watched files. Empty if those changed.

    @property
    def key(self) -> str:
        return self.content_key + self.inventory_key


class SavedJournal(NamedTuple):
    """What one open asked storage, the answers, and the entry to which they led."""

    origin: str  # For `yolo-data cache list`.
    entry_name: str  # Of the entry's file.
    entry_key: str
    role: str  # As in Part.
    working_folder: str  # Empty unless a path depends on it.
    kinds: dict[str, str]  # As in Journal.
    listings: dict[str, tuple[int, str]]  # As in Journal.
    files_read: StampedFiles  # Those that discovery read, such as manifests and lists.
    stamped: list[StampedFiles]  # The label files, the images, and what the inventory watches.


def origin_of(file: Path) -> str:
    return str(array_files.header_of(file)["origin"])


def save_journal(file: Path, journal: SavedJournal) -> None:
    header = {**journal._asdict(), "version": FORMAT_VERSION}
    stamped = [header.pop("files_read"), *header.pop("stamped")]
    header["digests"] = [files.digest for files in stamped]
    with contextlib.suppress(OSError):  # Without a journal, the next open is only slower.
        array_files.save(file, header, [files.paths for files in stamped])


def load_journal(file: Path) -> SavedJournal | None:
    try:
        header, path_lists = array_files.load(file)
        if header.pop("version") != FORMAT_VERSION:
            return None
        files_read, *stamped = map(StampedFiles, path_lists, header.pop("digests"))
        listings = {folder: tuple(summary) for folder, summary in header.pop("listings").items()}
        return SavedJournal(**header, listings=listings, files_read=files_read, stamped=stamped)
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def save_entry(file: Path, entry: CacheEntry) -> bool:
    """Return whether the file could be written. If not, warn."""
    index, inventory = entry.index, entry.inventory
    (part,) = index.parts
    containers: Any = part.containers
    header = {
        "version": FORMAT_VERSION,
        "content_key": entry.content_key,
        "inventory_key": entry.inventory_key,
        **{name: getattr(index, name) for name in _INDEX_FIELDS},
        **{name: getattr(part, name) for name in _PART_FIELDS},
        "containers": [(type(each).__name__, *dataclasses.astuple(each)) for each in containers],
        "notes": list(map(_notes_as_stored, (index.notes, inventory.notes, inventory.copies))),
        "class_count": inventory.class_count,
        "watched": inventory.watched,
    }
    arrays = [entry.image_paths, *part.marks, *(getattr(index, name) for name in _INDEX_ARRAYS)]
    if geometry := index.geometry:
        header["geometry"] = (geometry.task, *geometry.skeleton)
        arrays += [geometry.points, geometry.point_offsets, geometry.keypoints]
    try:
        array_files.save(file, header, arrays)
    except OSError as error:
        warn(
            f"Cannot write the label cache in {file.parent} ({error.strerror or error}), so every "
            "run will scan the dataset. Set YOLO_DATA_CACHE to a folder that can be written."
        )
        return False
    return True


def load_entry(file: Path) -> CacheEntry | None:
    try:
        header, arrays = array_files.load(file)
        return _parse_entry(header, arrays) if header["version"] == FORMAT_VERSION else None
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def _parse_entry(header: dict[str, Any], stored_arrays: list[Any]) -> CacheEntry:
    image_paths, marked_objects, regions, *arrays = stored_arrays
    geometry = None
    if "geometry" in header:
        task, keypoint_names, flip_idx = header["geometry"]
        points, point_offsets, keypoints = arrays[len(_INDEX_ARRAYS) :]
        skeleton = Skeleton(tuple(keypoint_names), tuple(flip_idx))
        geometry = Geometry(task, points, point_offsets, keypoints, skeleton)
    names = tuple(header["names"])
    coco_ids = CocoIds(*header["coco_ids"]) if header["coco_ids"] else None
    containers = [_CONTAINERS[kind](*fields) for kind, *fields in header["containers"]]
    part = dataclasses.replace(
        Part.as_read(header["root"], header["origin"], names, coco_ids, containers),
        stated_channels=header["stated_channels"],
        value_samples=tuple(ValueSample(*row) for row in header["value_samples"]),
        marks=ScoringMarks(marked_objects, regions),
    )
    notes, inventory_notes, copies = map(_parse_notes, header["notes"])
    fields = {name: header[name] for name in _INDEX_FIELDS}
    fields.update(zip(_INDEX_ARRAYS, arrays), names=names, label_paths=tuple(header["label_paths"]))
    index = Index(**fields, parts=(part,), notes=notes, geometry=geometry)
    inventory = Inventory(inventory_notes, copies, header["class_count"], header["watched"])
    return CacheEntry(index, image_paths, header["content_key"], inventory, header["inventory_key"])


def _notes_as_stored(notes: Sequence[Note]) -> list[Any]:
    return [(note.kind.name, *note[1:]) for note in notes]


def _parse_notes(rows: list[Any]) -> tuple[Note, ...]:
    return tuple(
        Note(Kind[kind], path, line, detail, image, tuple(box))
        for kind, path, line, detail, image, box in rows
    )
