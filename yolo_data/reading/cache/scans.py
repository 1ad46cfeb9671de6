"""Scanning a split, and taking its dataset's inventory, only where the label cache is outdated."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable, NamedTuple

from yolo_data.imaging.pillow_formats import installed_plugins
from yolo_data.index.notes import Kind
from yolo_data.index.record import Index
from yolo_data.reading.cache import cache_file
from yolo_data.reading.cache.cache_file import FORMAT_VERSION, CacheEntry, ScanResult
from yolo_data.reading.cache.stamps import Stamps, packed
from yolo_data.reading.inventory import DatasetSplits, take_inventory
from yolo_data.reading.scan import scan
from yolo_data.reading.source import Source, inputs_of, listing_of
from yolo_data.storage import files
from yolo_data.storage.journal import recording
from yolo_data.support.fingerprint import digest
from yolo_data.support.probing import evenly_spaced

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
        own = listing.read_containers
        index = own() if own else scan(listing, task, source.origin, source.root, stamps)
    return ScanResult(index, label_key, stamps.digest, images)


def _has_unplaced_images(index: Index) -> bool:
    """Tell whether a whole folder is missing. No key can watch all the places it may turn up in."""
    lost = {os.path.dirname(note.path) for note in index.notes if note.kind is Kind.MISSING_IMAGE}
    return bool(lost and lost - set(map(os.path.dirname, index.paths())))
