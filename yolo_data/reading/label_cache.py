"""Opening a split that has not changed, without working out its layout again.

Pairing a million images with their labels takes far longer than looking at their files. So an open
keeps its journal, and the next one only checks that storage gives the same answers. If any differs,
the usual route decides whether the label cache still holds.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Callable, NamedTuple

import numpy as np

from yolo_data.imaging.pillow_formats import installed_plugins
from yolo_data.index import Index
from yolo_data.index.notes import Kind
from yolo_data.reading import cache_file
from yolo_data.reading.cache_file import FORMAT_VERSION, CacheEntry, ScanResult
from yolo_data.reading.inventory import DatasetSplits, take_inventory
from yolo_data.reading.scan import scan
from yolo_data.reading.source import Source, inputs_of, listing_of
from yolo_data.reading.stamps import Stamps, digest_of, packed, unpacked_paths
from yolo_data.storage import array_files, files
from yolo_data.storage.cache_folder import host_lock
from yolo_data.storage.files import Journal, recording, summary_of
from yolo_data.support.fingerprint import digest, evenly_spaced
from yolo_data.support.parallel import map_with_progress

PATTERN = "journals/*.v[0-9]*"
_FEW = 1000  # Files. A trusted cache is still checked against lists and folders as short as this.


class Opened(NamedTuple):
    cached: Cached
    role: str


def opened_split(
    request: Any, folder: Path, trust_cache: bool, usual_route: Callable[[], Opened]
) -> Index:
    """`request` is all that the user gave. A host's ranks take turns, and share what was done."""
    name = digest(request, os.path.expanduser("~"), installed_plugins())[:24]
    file, asked_at = folder / "journals" / f"{name}.v{FORMAT_VERSION}.npy", time.time()
    with host_lock(folder, name) as lock:
        began = time.time()
        is_checked = asked_at <= _start_of_last_check(lock) <= began
        index = _recalled(file, trust_cache, is_checked)
        if index is not None:
            if lock and not (is_checked or trust_cache):
                _leave_start_of_check(lock, began)
            return index
        with recording(journal := Journal()):
            opened = usual_route()
        if _save(file, journal, opened, began):
            index = _recalled(file, trust_cache, is_checked=True)  # Mapped, as the others have it.
    return completed(opened.cached.stored, opened.role) if index is None else index


def _recalled(file: Path, trust_cache: bool, is_checked: bool) -> Index | None:
    try:
        header, path_lists = array_files.load(file)
        if header["version"] != FORMAT_VERSION:
            return None
    except Exception:  # Whatever is wrong with it, the usual route makes a new one.
        return None
    if header["working_folder"] and header["working_folder"] != os.getcwd():
        return None
    if not is_checked and not _gives_same_answers(header, path_lists, trust_cache):
        return None
    stored = load_unless_outdated(file.parent.parent / "index" / header["label_cache"])
    return completed(stored, header["role"]) if stored and stored.keys == header["keys"] else None


def _gives_same_answers(header: Any, path_lists: list[np.ndarray], trust_cache: bool) -> bool:
    def has_same_names(folder: str) -> bool:
        with contextlib.suppress(OSError):
            return list(summary_of(*files.listing(folder))) == list(listings[folder])
        return False

    listings, kinds = header["listings"], header["kinds"]
    folders = [folder for folder in listings if not trust_cache or listings[folder][0] <= _FEW]
    stamped = list(zip(path_lists, header["digests"]))[: 1 if trust_cache else None]
    return (
        all(map_with_progress(has_same_names, folders, "Listing", True, unit=" folders"))
        and [*map_with_progress(files.kind_of, [*kinds], "Looking", True, unit=" paths")]
        == [*kinds.values()]
        and all(digest_of(paths) == expected for paths, expected in stamped)
    )


def _save(file: Path, journal: Journal, opened: Opened, began: float) -> bool:
    (stored, label_cache), role = opened
    if label_cache is None:
        return False
    path_lists = [np.frombuffer(paths, np.uint8) for paths in journal.stamped]
    for paths in path_lists if len(journal.files_read) > _FEW else ():
        journal.files_read.difference_update(unpacked_paths(paths))
    files_read = packed(sorted(journal.files_read))
    stamps = Stamps(files_read)  # These come after the reading, so they must be older than it.
    if stamps.last_change > began:
        return False
    asked = {*journal.kinds, *journal.listings}
    is_relative = journal.in_working_folder & {*asked, *map(os.path.dirname, asked)}
    header = {
        "version": FORMAT_VERSION,
        "origin": stored.scanned.index.origin,
        "label_cache": label_cache.name,
        "keys": stored.keys,
        "role": role,
        "working_folder": os.getcwd() if is_relative else "",
        "kinds": journal.kinds,
        "listings": journal.listings,
        "digests": [stamps.digest, *journal.stamped.values()],
    }
    with contextlib.suppress(OSError):
        array_files.save(file, header, [files_read, *path_lists])
        return True
    return False


def _start_of_last_check(lock: IO[bytes] | None) -> float:
    """A check that began after this process asked is as good as its own."""
    with contextlib.suppress(OSError, ValueError):
        return float(os.pread(lock.fileno(), 64, 0)) if lock else 0
    return 0


def _leave_start_of_check(lock: IO[bytes], began: float) -> None:
    with contextlib.suppress(OSError):
        lock.truncate(0)
        lock.write(repr(began).encode())


_REFUSALS = (Kind.UNREADABLE_IMAGE, Kind.MISSING_IMAGE)  # With a detail, the system's reason.
_MOST_RETRIED = 100


class Cached(NamedTuple):
    stored: CacheEntry
    file: Path | None  # Where it is kept, if it has been checked and saved.


def cached_scan(
    source: Source,
    task: str,
    find_dataset: Callable[[], DatasetSplits],
    folder: Path,
    trust_cache: bool,
) -> Cached:
    file = _file_of(source, task, folder)
    stored = load_unless_outdated(file)
    if stored and trust_cache:
        return Cached(stored, None)
    began, earlier = time.time(), stored.scanned if stored else None
    scanned, dataset = _scanned(source, task, earlier), find_dataset()
    if stored and scanned is earlier and _still_holds(stored, dataset):
        return Cached(stored, file)

    # Train and val have one inventory, unless it must count the other's classes.
    partner = dataset.partner_of(source) if scanned.index.has_names and not stored else None
    other = cache_file.load(_file_of(partner, task, folder)) if partner else None
    if other and _still_holds(other, dataset):
        stored = other._replace(scanned=scanned)
    else:
        inventory = take_inventory(scanned.index, source, task, dataset, str(folder))
        # Only the walk tells what to watch, so these stamps come late, and must be older than it.
        stamps = Stamps(packed(inventory.watched))
        key = digest(dataset, stamps.digest) if stamps.last_change <= began else ""
        stored = CacheEntry(scanned, inventory, key)
    is_saved = not _has_unplaced_images(scanned.index) and cache_file.save(file, stored)
    return Cached(stored, file if is_saved and stored.inventory_key else None)


def load_unless_outdated(file: Path) -> CacheEntry | None:
    """Try again the images that the system refused, in case that was only for a while."""
    stored = cache_file.load(file)
    notes = stored.scanned.index.notes if stored else ()
    refused = [note.path for note in notes if note.kind in _REFUSALS and note.detail]
    for path in evenly_spaced(refused, _MOST_RETRIED):
        with contextlib.suppress(OSError):
            files.read(path, 0, 1)
            return None
    return stored


def completed(stored: CacheEntry, role: str) -> Index:
    """Add what only the whole dataset can tell."""
    index, inventory = stored.scanned.index, stored.inventory
    (part,), names = index.parts, index.names
    if not index.has_names:
        names = tuple(map(str, range(max(len(names), inventory.class_count))))
    part = replace(part, role=role, names=names, class_of=tuple(range(len(names))))
    notes = (*index.notes, *inventory.notes)
    return replace(index, names=names, parts=(part,), notes=notes, copies=inventory.copies)


def _file_of(source: Source, task: str, folder: Path) -> Path:
    name = digest(source, task)[:24]
    return folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"


def _still_holds(stored: CacheEntry, dataset: DatasetSplits) -> bool:
    return stored.inventory_key == digest(dataset, Stamps(packed(stored.inventory.watched)).digest)


def _scanned(source: Source, task: str, earlier: ScanResult | None) -> ScanResult:
    inputs = inputs_of(source)
    label_files = "\n".join(inputs.files), Stamps(packed(inputs.files)).digest
    label_key = digest(inputs.facts, label_files, installed_plugins())
    is_same = earlier and earlier.label_key == label_key
    if earlier and is_same and earlier.image_key == Stamps(earlier.images).digest:
        return earlier
    listing = listing_of(source, task)
    images = packed(listing.images)
    stamps = Stamps(images)
    with recording(None):  # All that a scan reads has a stamp by now.
        index = scan(listing, task, source.origin, source.root, stamps)
    return ScanResult(index, label_key, stamps.digest, images)


def _has_unplaced_images(index: Index) -> bool:
    """Tell whether a whole folder is missing. No key can watch all the places it may turn up in."""
    lost = {os.path.dirname(note.path) for note in index.notes if note.kind is Kind.MISSING_IMAGE}
    return bool(lost and lost - set(map(os.path.dirname, index.paths())))
