"""The label cache, which spares a split that has not changed its discovery and its scan.

`read_through_cache` is the one entry point, and it has two rules.

1. The journal skips discovery. Pairing a million images with their labels takes far longer than
   looking at their files. So an open saves what it asked storage, with the answers. If storage
   still gives the same answers, the cached scan is used as it is.
2. The content key skips the scan. Otherwise the split's files are found again. The key digests
   their names and their stamps, and the files are scanned only if it has changed.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import astuple, dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from yolo_data.errors import warn
from yolo_data.imaging.pillow_formats import installed_plugins
from yolo_data.imaging.value_samples import ValueSample
from yolo_data.index import IMAGE_COLUMNS, Index
from yolo_data.index.geometry import Geometry, Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import (
    CocoIds,
    Part,
    PartRequest,
    ScoringMarks,
    cache_folder_of,
    split_of,
)
from yolo_data.reading.finding import (
    LOCATING_KEYS,
    find_source,
    find_splits,
    given_file_key,
    read_context,
)
from yolo_data.reading.formats.base import ReadContext, Source, inputs_of, listing_of
from yolo_data.reading.inventory import Inventory, take_inventory
from yolo_data.reading.roles import role_of_whole
from yolo_data.reading.scan import scan
from yolo_data.reading.stamps import StampedFiles, Stamps, pack_paths, unpack_paths
from yolo_data.storage import array_files
from yolo_data.storage.containers import ByteRanges, RowGroup
from yolo_data.storage.files import Journal, Storage, summary_of
from yolo_data.storage.locks import host_lock
from yolo_data.support.fingerprint import digest, evenly_spaced
from yolo_data.support.parallel import map_with_progress

_FEW_FILES = 1000  # So many are checked in a moment.
_REFUSALS = (Kind.UNREADABLE_IMAGE, Kind.MISSING_IMAGE)  # With a detail, the system's reason.
_MOST_RETRIED = 100

FORMAT_VERSION = 5  # Raise it when the layout or any rule for reading a dataset changes.
PATTERN = "index/*.v*.npy"
PARTIAL_PATTERN = "index/*.v*.partial"  # What a kill leaves.
JOURNAL_PATTERN = "journals/*.v[0-9]*"
_INDEX_FIELDS = ("origin", "names", "has_names", "polygon_count", "label_paths")
_PART_FIELDS = ("root", "coco_ids", "stated_channels", "value_samples")
_INDEX_ARRAYS = ("path_bytes", "path_offsets", "box_rows", "box_offsets", *IMAGE_COLUMNS)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (ByteRanges, RowGroup)}


def read_through_cache(request: PartRequest, storage: Storage) -> Index:
    """Return the index of one split. A host's ranks take turns, and share what was done."""
    cache, asked_at = _PartCache(request, storage), time.time()
    with host_lock(cache.folder, cache.name) as lock:
        journal = _load_journal(cache.journal_file)
        if journal and journal.working_folder and journal.working_folder != os.getcwd():
            journal = None
        index = None
        if request.dataset.trust_cache:
            index = cache.load_trusted(journal)
        elif journal and _journal_holds(journal, storage, lock, asked_at):
            index = cache.load_by_journal(journal)
        return cache.discover_and_scan() if index is None else index


class _PartCache:
    """The cache files of one request, during one open."""

    def __init__(self, request: PartRequest, storage: Storage) -> None:
        self._request, self._storage = request, storage
        self.folder = cache_folder_of(request.split, request.dataset)
        keys = attrgetter(*LOCATING_KEYS)(request.dataset)
        asked = (request.path, request.split, request.task, request.is_called_val, keys)
        self.name = digest(asked, os.path.expanduser("~"), installed_plugins())[:24]
        self.journal_file = self.folder / "journals" / f"{self.name}.v{FORMAT_VERSION}.npy"
        self._stamped: list[StampedFiles] = []  # What a new journal must watch.

    def load_by_journal(self, journal: SavedJournal) -> Index | None:
        entry = self._load_valid_entry(self.folder / "index" / journal.entry_name)
        if entry is None or entry.key != journal.entry_key:  # Another request has replaced it.
            return None
        return _completed(entry, journal.role)

    def load_trusted(self, journal: SavedJournal | None) -> Index | None:
        """Obey `dataset.trust_cache`: make sure which split is meant, but not that it is unchanged.

        The manifests and the small folders in the journal show that. If one of them has changed,
        the split is looked for again.
        """
        if journal:
            small = {path: seen for path, seen in journal.listings.items() if seen[0] <= _FEW_FILES}
            if _gives_same_answers(journal._replace(listings=small, stamped=[]), self._storage):
                index = self.load_by_journal(journal)
                if index is not None:
                    return index
        request = self._request
        with read_context(self._storage, request.dataset, request.task) as context:
            source = find_source(context, request.path, request.split)
            entry = self._load_valid_entry(self._file_of(source))
            return _completed(entry, self._role_of(context, source, entry.index)) if entry else None

    def discover_and_scan(self) -> Index:
        """Find the split's files, apply rule 2, and save all that the next open can use."""
        request, answers, began = self._request, Journal(), time.time()
        storage, dataset = self._storage, request.dataset
        with storage.recording(answers), read_context(storage, dataset, request.task) as context:
            source = find_source(context, request.path, request.split)
            file = self._file_of(source)
            earlier = self._load_valid_entry(file)
            index, image_paths, content_key = self._scan_if_changed(context, source, earlier)
            role = self._role_of(context, source, index)
            inventory, inventory_key = self._inventory(context, source, index, earlier, began)
        entry = CacheEntry(index, image_paths, content_key, inventory, inventory_key)
        if not earlier or entry.key != earlier.key or not inventory_key:
            if _lacks_a_folder_of_images(index) or not _save_entry(file, entry):
                return _completed(entry, role)
            saved = _load_entry(file)  # Mapped from the file, as other ranks have it.
            if saved and saved.key == entry.key:
                entry = saved
        if inventory_key:
            self._keep_journal(answers, file, entry, role, began)
        return _completed(entry, role)

    def _scan_if_changed(
        self, context: ReadContext, source: Source, earlier: CacheEntry | None
    ) -> tuple[Index, np.ndarray, str]:
        """Apply rule 2. Return the first three fields of a CacheEntry."""
        inputs = inputs_of(context, source)
        labels = Stamps(pack_paths(inputs.files), self._storage).files
        facts = digest(inputs.facts, "\n".join(inputs.files), labels.digest, installed_plugins())
        # The same labels name the same images, so the labels need not be parsed to get the key.
        images = Stamps(earlier.image_paths, self._storage) if earlier else None
        if earlier and images and digest(facts, images.digest) == earlier.content_key:
            index = earlier.index
        else:
            listing = listing_of(context, source)
            image_paths = pack_paths(listing.images)
            if images is None or images.paths.data != image_paths.data:
                images = Stamps(image_paths, self._storage)
            with self._storage.recording(None):  # All that a scan reads has a stamp by now.
                index = scan(listing, context.task, source.origin, source.root, images)
        self._stamped += [labels, images.files]
        return index, images.paths, digest(facts, images.digest)

    def _inventory(
        self,
        context: ReadContext,
        source: Source,
        index: Index,
        earlier: CacheEntry | None,
        began: float,
    ) -> tuple[Inventory, str]:
        """Return the dataset's inventory and its key. The files that it watches join the journal.

        An unchanged scan keeps its inventory if those files are unchanged too. A first scan may
        take that of the other split, unless the inventory must count that split's classes.
        """
        splits, holder = find_splits(context, self._request.path), None
        if earlier and index is earlier.index:
            holder = earlier
        elif not earlier and index.has_names and (partner := splits.partner_of(source)):
            holder = _load_entry(self._file_of(partner))
        if holder:
            watched = Stamps(pack_paths(holder.inventory.watched), self._storage)
            if holder.inventory_key == digest(splits, watched.digest):
                self._stamped.append(watched.files)
                return holder.inventory, holder.inventory_key
        with self._storage.recording(None):
            inventory = take_inventory(context, index, source, splits, str(self.folder))
        # Only the walk tells what to watch, so these stamps come late, and may have missed an edit.
        watched = Stamps(pack_paths(inventory.watched), self._storage)
        self._stamped.append(watched.files)
        return inventory, digest(splits, watched.digest) if watched.last_change <= began else ""

    def _keep_journal(
        self, answers: Journal, entry_file: Path, entry: CacheEntry, role: str, began: float
    ) -> None:
        unstamped = answers.files_read
        if len(unstamped) > _FEW_FILES:  # Spare every later open a second look at each label file.
            for files in self._stamped:
                unstamped.difference_update(unpack_paths(files.paths))
        stamps = Stamps(pack_paths(sorted(unstamped)), self._storage)
        if stamps.last_change > began:  # These come after the reading, and may have missed an edit.
            return
        asked = {*answers.kinds, *answers.listings}
        is_relative = answers.in_working_folder & {*asked, *map(os.path.dirname, asked)}
        journal = SavedJournal(
            origin=entry.index.origin,
            entry_name=entry_file.name,
            entry_key=entry.key,
            role=role,
            working_folder=os.getcwd() if is_relative else "",
            kinds=answers.kinds,
            listings=answers.listings,
            files_read=stamps.files,
            stamped=self._stamped,
        )
        _save_journal(self.journal_file, journal)

    def _file_of(self, source: Source) -> Path:
        name = digest(source, self._request.task)[:24]
        return self.folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"

    def _load_valid_entry(self, file: Path) -> CacheEntry | None:
        """Load a cached scan, unless the system now lets us read an image that it had refused."""
        entry = _load_entry(file)
        if entry is None:
            return None
        notes = entry.index.notes
        refused = [note.path for note in notes if note.kind in _REFUSALS and note.detail]
        for path in evenly_spaced(refused, _MOST_RETRIED):
            with contextlib.suppress(OSError):
                self._storage.read(path, 0, 1)
                return None
        return entry

    def _role_of(self, context: ReadContext, source: Source, index: Index) -> str:
        request = self._request
        if source.is_whole and not given_file_key(request.dataset, request.split):
            return role_of_whole(context.view, source, index, request.is_called_val)
        return split_of(request.split) or ""


def _journal_holds(
    journal: SavedJournal, storage: Storage, lock: IO[bytes] | None, asked_at: float
) -> bool:
    """Apply rule 1. Another rank's check that began after `asked_at` serves this rank too.

    The lock's file holds the time at which the last successful check began.
    """
    began = time.time()
    with contextlib.suppress(OSError, ValueError):
        if lock and asked_at <= float(os.pread(lock.fileno(), 64, 0)) <= began:
            return True
    holds = _gives_same_answers(journal, storage)
    if holds and lock:
        with contextlib.suppress(OSError):
            lock.truncate(0)
            lock.write(repr(began).encode())
    return holds


def _gives_same_answers(journal: SavedJournal, storage: Storage) -> bool:
    def has_same_names(folder: str) -> bool:
        try:
            return summary_of(*storage.listing(folder)) == journal.listings[folder]
        except OSError:
            return False

    def has_same_kind(path: str) -> bool:
        return storage.kind_of(path) == journal.kinds[path]

    folders, paths = list(journal.listings), list(journal.kinds)
    return (
        all(map_with_progress(has_same_names, folders, "Listing", True, unit=" folders"))
        and all(map_with_progress(has_same_kind, paths, "Looking", True, unit=" paths"))
        and journal.files_read.are_unchanged(storage)
        and all(files.are_unchanged(storage) for files in journal.stamped)
    )


def _completed(entry: CacheEntry, role: str) -> Index:
    """Add to a scan what only the whole dataset can tell."""
    index, inventory = entry.index, entry.inventory
    (part,), names = index.parts, index.names
    if not index.has_names:
        names = tuple(map(str, range(max(len(names), inventory.class_count))))
    part = replace(part, role=role, names=names, class_of=tuple(range(len(names))))
    notes = (*index.notes, *inventory.notes)
    return replace(index, names=names, parts=(part,), notes=notes, copies=inventory.copies)


def _lacks_a_folder_of_images(index: Index) -> bool:
    """Such a scan is not cached, since no key can watch everywhere that the folder may turn up."""
    lost = {os.path.dirname(note.path) for note in index.notes if note.kind is Kind.MISSING_IMAGE}
    return bool(lost and lost - set(map(os.path.dirname, index.paths())))


# The two files. Each is a JSON header and some arrays, and loads as None if it is damaged or of
# another version.


@dataclass(frozen=True, eq=False)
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


def _save_journal(file: Path, journal: SavedJournal) -> None:
    header = {**journal._asdict(), "version": FORMAT_VERSION}
    stamped = [header.pop("files_read"), *header.pop("stamped")]
    header["digests"] = [files.digest for files in stamped]
    with contextlib.suppress(OSError):  # Without a journal, the next open is only slower.
        array_files.save(file, header, [files.paths for files in stamped])


def _load_journal(file: Path) -> SavedJournal | None:
    try:
        header, path_lists = array_files.load(file)
        if header.pop("version") != FORMAT_VERSION:
            return None
        files_read, *stamped = map(StampedFiles, path_lists, header.pop("digests"))
        listings = {folder: tuple(summary) for folder, summary in header.pop("listings").items()}
        return SavedJournal(**header, listings=listings, files_read=files_read, stamped=stamped)
    except Exception:  # Whatever is wrong with a cache, the remedy is to rebuild it.
        return None


def _save_entry(file: Path, entry: CacheEntry) -> bool:
    """Return whether the file could be written. If not, warn."""
    index, inventory = entry.index, entry.inventory
    (part,) = index.parts
    containers: Any = part.containers
    note_lists = (index.notes, inventory.notes, inventory.copies)
    header = {
        "version": FORMAT_VERSION,
        "content_key": entry.content_key,
        "inventory_key": entry.inventory_key,
        **{name: getattr(index, name) for name in _INDEX_FIELDS},
        **{name: getattr(part, name) for name in _PART_FIELDS},
        "containers": [(type(each).__name__, *astuple(each)) for each in containers],
        "notes": [[(note.kind.name, *note[1:]) for note in notes] for notes in note_lists],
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


def _load_entry(file: Path) -> CacheEntry | None:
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
    part = Part(
        header["root"],
        header["origin"],
        names,
        class_of=tuple(range(len(names))),
        coco_ids=CocoIds(*header["coco_ids"]) if header["coco_ids"] else None,
        containers=tuple(_CONTAINERS[kind](*fields) for kind, *fields in header["containers"]),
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


def _parse_notes(rows: list[Any]) -> tuple[Note, ...]:
    return tuple(
        Note(Kind[kind], path, line, detail, image, tuple(box))
        for kind, path, line, detail, image, box in rows
    )
