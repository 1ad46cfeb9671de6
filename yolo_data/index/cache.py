"""Scanning a split, and taking its dataset's inventory, only where the label cache is outdated."""

from __future__ import annotations

import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable

from yolo_data.index import cache_file
from yolo_data.index.cache_file import FORMAT_VERSION, Scanned, Stored
from yolo_data.index.inventory import DatasetSplits, Inventory, take_inventory
from yolo_data.index.notes import Kind
from yolo_data.index.parts import Part
from yolo_data.index.pillow_formats import installed_plugins
from yolo_data.index.reader import Source, inputs_of, listing_of
from yolo_data.index.record import Index
from yolo_data.index.scan import scan
from yolo_data.index.stamps import Stamps


def cached_scan(
    source: Source, find_dataset: Callable[[], DatasetSplits], folder: Path, trust_cache: bool
) -> Index:
    file = _file_of(source, folder)
    stored = cache_file.load(file)
    if stored and trust_cache:
        return _completed(stored.scanned.index, stored.inventory)
    began, earlier = time.time(), stored.scanned if stored else None
    scanned, dataset = _scanned(source, earlier), find_dataset()
    if stored and scanned is earlier and _still_holds(stored, dataset):
        return _completed(scanned.index, stored.inventory)

    # Train and val have one inventory, unless it must count the other's classes.
    partner = dataset.partner_of(source) if scanned.index.has_names and not stored else None
    other = cache_file.load(_file_of(partner, folder)) if partner else None
    if other and _still_holds(other, dataset):
        stored = other._replace(scanned=scanned)
    else:
        inventory = take_inventory(scanned.index, source, dataset, str(folder))
        # Only the walk tells what to watch, so these stamps come late, and must be older than it.
        stamps = Stamps(inventory.watched)
        key = _digest(dataset, stamps.digest) if stamps.last_change <= began else ""
        stored = Stored(scanned, inventory, key)
    if not _has_unplaced_images(scanned.index):
        cache_file.save(file, stored)
    return _completed(scanned.index, stored.inventory)


def _file_of(source: Source, folder: Path) -> Path:
    return folder / "index" / f"{_digest(source)[:24]}.v{FORMAT_VERSION}.npy"


def _still_holds(stored: Stored, dataset: DatasetSplits) -> bool:
    return stored.inventory_key == _digest(dataset, Stamps(stored.inventory.watched).digest)


def _scanned(source: Source, earlier: Scanned | None) -> Scanned:
    inputs = inputs_of(source)
    files = "\n".join(inputs.files), Stamps(inputs.files).digest
    label_key = _digest(inputs.facts, files, installed_plugins())
    is_same = earlier and earlier.label_key == label_key
    if earlier and is_same and earlier.image_key == Stamps(earlier.images).digest:
        return earlier
    listing = listing_of(source)
    stamps = Stamps(listing.images)
    index = scan(listing, source.origin, source.root, stamps.sizes)
    return Scanned(index, label_key, stamps.digest, listing.images)


def _completed(index: Index, inventory: Inventory) -> Index:
    """Add what only the whole dataset can tell."""
    (part,), names = index.parts, index.names
    if not index.has_names:
        names = tuple(map(str, range(max(len(names), inventory.class_count))))
    part = Part.as_read(part.root, part.origin, names, part.coco_ids)
    notes = (*index.notes, *inventory.notes)
    return replace(index, names=names, parts=(part,), notes=notes, copies=inventory.copies)


def _has_unplaced_images(index: Index) -> bool:
    """Tell whether a whole folder is missing. No key can watch all the places it may turn up in."""
    lost = {os.path.dirname(note.path) for note in index.notes if note.kind is Kind.MISSING_IMAGE}
    return bool(lost and lost - set(map(os.path.dirname, index.paths())))


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
