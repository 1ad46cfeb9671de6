"""The two files that the label cache keeps for a split: its entry and its journal.

Each is a JSON header and some arrays. A file that is damaged or of another version loads as None.
"""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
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
_INDEX_ARRAYS = ("path_bytes", "path_offsets", "box_rows", "box_offsets", *IMAGE_COLUMNS)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (ByteRanges, RowGroup)}


@dataclass(frozen=True, eq=False)
class CachedScan:
    index: Index
    image_paths: np.ndarray  # From `pack_paths`, with the images that the scan left out.
    content_key: str  # A digest of all that the scan depends on.


class CachedInventory(NamedTuple):
    contents: Inventory
    key: str  # A digest of the splits and the watched files, or empty if those were changing.


class CacheEntry(NamedTuple):
    scan: CachedScan
    inventory: CachedInventory

    @property
    def key(self) -> str:
        return self.scan.content_key + self.inventory.key


@dataclass(frozen=True, eq=False)
class SavedJournal:
    """What one open asked storage, the answers, and the entry to which they led."""

    origin: str  # For `yolo-data cache list`.
    entry_name: str
    entry_key: str
    role: str  # As in Part.
    working_folder: str  # Empty unless a path depends on it.
    kinds: dict[str, str]  # As in Journal.
    listings: dict[str, tuple[int, str]]  # As in Journal.
    files_read: StampedFiles  # Those that discovery read, such as manifests and lists.
    stamped: list[StampedFiles]  # The label files, the images, and what the inventory watches.


def entry_path(folder: Path, name: str) -> Path:
    return folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"


def journal_path(folder: Path, name: str) -> Path:
    return folder / "journals" / f"{name}.v{FORMAT_VERSION}.npy"


def origin_of(file: Path) -> str:
    return str(array_files.header_of(file)["origin"])


def save_journal(file: Path, journal: SavedJournal) -> None:
    header = {**vars(journal), "version": FORMAT_VERSION}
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
    header, arrays = _index_as_stored(entry.scan.index)
    inventory = entry.inventory.contents
    header.update(
        version=FORMAT_VERSION,
        content_key=entry.scan.content_key,
        inventory_key=entry.inventory.key,
        inventory={
            **inventory._asdict(),
            "notes": _notes_as_stored(inventory.notes),
            "copies": _notes_as_stored(inventory.copies),
        },
    )
    try:
        array_files.save(file, header, [entry.scan.image_paths, *arrays])
    except OSError as error:
        warn(
            f"Cannot write the label cache in {file.parent} ({error.strerror or error}), so every "
            "run will scan the dataset. Set YOLO_DATA_CACHE to a folder that can be written."
        )
        return False
    return True


def load_entry(file: Path) -> CacheEntry | None:
    try:
        header, (image_paths, *arrays) = array_files.load(file)
        if header["version"] != FORMAT_VERSION:
            return None
        scan = CachedScan(_parse_index(header, arrays), image_paths, header["content_key"])
        fields = header["inventory"]
        fields.update(notes=_parse_notes(fields["notes"]), copies=_parse_notes(fields["copies"]))
        return CacheEntry(scan, CachedInventory(Inventory(**fields), header["inventory_key"]))
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def _index_as_stored(index: Index) -> tuple[dict[str, Any], list[np.ndarray]]:
    (part,) = index.parts
    containers: Any = part.containers
    header = {
        "origin": index.origin,
        "names": index.names,
        "has_names": index.has_names,
        "notes": _notes_as_stored(index.notes),
        "polygon_count": index.polygon_count,
        "label_places": index.label_places,
        "root": part.root,
        "coco_ids": part.coco_ids,
        "stated_channels": part.stated_channels,
        "value_samples": part.value_samples,
        "containers": [(type(each).__name__, *dataclasses.astuple(each)) for each in containers],
    }
    arrays = [*part.marks, *(getattr(index, name) for name in _INDEX_ARRAYS)]
    if geometry := index.geometry:
        header["geometry"] = (geometry.task, *geometry.skeleton)
        arrays += [geometry.points, geometry.point_offsets, geometry.keypoints]
    return header, arrays


def _parse_index(header: dict[str, Any], stored_arrays: list[Any]) -> Index:
    marked_objects, regions, *arrays = stored_arrays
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
    return Index(
        **dict(zip(_INDEX_ARRAYS, arrays)),
        parts=(part,),
        origin=header["origin"],
        names=names,
        has_names=header["has_names"],
        notes=_parse_notes(header["notes"]),
        polygon_count=header["polygon_count"],
        label_places=tuple(header["label_places"]),
        geometry=geometry,
    )


def _notes_as_stored(notes: Sequence[Note]) -> list[Any]:
    return [(note.kind.name, *note[1:]) for note in notes]


def _parse_notes(rows: list[Any]) -> tuple[Note, ...]:
    return tuple(
        Note(Kind[kind], path, line, detail, image, tuple(box))
        for kind, path, line, detail, image, box in rows
    )
