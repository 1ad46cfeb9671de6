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
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import IO

import numpy as np

from yolo_data.imaging.pillow_formats import installed_plugins
from yolo_data.index import Index
from yolo_data.index.notes import Kind
from yolo_data.index.parts import PartRequest, cache_folder_of, split_of
from yolo_data.reading import cache_file
from yolo_data.reading.cache_file import FORMAT_VERSION, CacheEntry, SavedJournal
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
from yolo_data.storage.files import Journal, Storage, summary_of
from yolo_data.storage.locks import host_lock
from yolo_data.support.fingerprint import digest, evenly_spaced
from yolo_data.support.parallel import map_with_progress

_FEW_FILES = 1000  # So many are checked in a moment.
_REFUSALS = (Kind.UNREADABLE_IMAGE, Kind.MISSING_IMAGE)  # With a detail, the system's reason.
_MOST_RETRIED = 100


def read_through_cache(request: PartRequest, storage: Storage) -> Index:
    """Return the index of one split. A host's ranks take turns, and share what was done."""
    cache, asked_at = _PartCache(request, storage), time.time()
    with host_lock(cache.folder, cache.name) as lock:
        journal = cache_file.load_journal(cache.journal_file)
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
        entry = self._load_entry(self.folder / "index" / journal.entry_name)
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
            entry = self._load_entry(self._file_of(source))
            return _completed(entry, self._role_of(context, source, entry.index)) if entry else None

    def discover_and_scan(self) -> Index:
        """Find the split's files, apply rule 2, and save all that the next open can use."""
        request, answers, began = self._request, Journal(), time.time()
        storage, dataset = self._storage, request.dataset
        with storage.recording(answers), read_context(storage, dataset, request.task) as context:
            source = find_source(context, request.path, request.split)
            file = self._file_of(source)
            earlier = self._load_entry(file)
            index, image_paths, content_key = self._scan_if_changed(context, source, earlier)
            role = self._role_of(context, source, index)
            inventory, inventory_key = self._inventory(context, source, index, earlier, began)
        entry = CacheEntry(index, image_paths, content_key, inventory, inventory_key)
        if not earlier or entry.key != earlier.key or not inventory_key:
            if _lacks_a_folder_of_images(index) or not cache_file.save_entry(file, entry):
                return _completed(entry, role)
            saved = cache_file.load_entry(file)  # Mapped from the file, as other ranks have it.
            if saved and saved.key == entry.key:
                entry = saved
        if inventory_key:
            self._save_journal(answers, file, entry, role, began)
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
            holder = cache_file.load_entry(self._file_of(partner))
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

    def _save_journal(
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
        cache_file.save_journal(self.journal_file, journal)

    def _file_of(self, source: Source) -> Path:
        name = digest(source, self._request.task)[:24]
        return self.folder / "index" / f"{name}.v{FORMAT_VERSION}.npy"

    def _load_entry(self, file: Path) -> CacheEntry | None:
        """Load a cached scan, unless the system now lets us read an image that it had refused."""
        entry = cache_file.load_entry(file)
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
