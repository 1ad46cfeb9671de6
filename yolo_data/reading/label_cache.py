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
from typing import IO

from yolo_data.imaging.pillow_formats import installed_plugins
from yolo_data.index import Index
from yolo_data.index.notes import Kind
from yolo_data.index.parts import PartRequest, split_of
from yolo_data.reading import cache_file
from yolo_data.reading.cache_file import CachedInventory, CachedScan, CacheEntry, SavedJournal
from yolo_data.reading.finding import (
    LOCATING_KEYS,
    DatasetSplits,
    cache_folder_of,
    find_source,
    find_splits,
    given_file_key,
    read_context,
)
from yolo_data.reading.formats.base import ReadContext, Source, inputs_of, listing_of
from yolo_data.reading.inventory import take_inventory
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
        if request.dataset.trust_cache:
            index = cache.load_trusted()
        else:
            index = cache.load_by_journal(lock, asked_at)
        return cache.discover_and_scan() if index is None else index


class _PartCache:
    """The cache files of one request, during one open."""

    def __init__(self, request: PartRequest, storage: Storage) -> None:
        self._request, self._storage = request, storage
        self.folder = cache_folder_of(request.split, request.dataset)
        keys = attrgetter(*LOCATING_KEYS)(request.dataset)
        asked = (request.place, request.split, request.task, request.is_called_val, keys)
        self.name = digest(asked, os.path.expanduser("~"), installed_plugins())[:24]
        self._journal_file = cache_file.journal_path(self.folder, self.name)
        self._stamped: list[StampedFiles] = []  # What a new journal must watch.

    def load_by_journal(self, lock: IO[bytes] | None, asked_at: float) -> Index | None:
        """Apply rule 1. Another rank's check that began after `asked_at` serves this rank too."""
        journal, began = cache_file.load_journal(self._journal_file), time.time()
        if journal is None or not _fits_working_folder(journal):
            return None
        if asked_at <= _read_time_of_check(lock) <= began:
            return self._load_index_of(journal)
        if not self._gives_same_answers(journal):
            return None
        _write_time_of_check(lock, began)
        return self._load_index_of(journal)

    def load_trusted(self) -> Index | None:
        """Obey `dataset.trust_cache`: make sure which split is meant, but not that it is unchanged.

        The manifests and the small folders in the journal show that. If one of them has changed,
        the split is looked for again.
        """
        journal = cache_file.load_journal(self._journal_file)
        if journal and _fits_working_folder(journal):
            listings = {
                folder: summary
                for folder, summary in journal.listings.items()
                if summary[0] <= _FEW_FILES
            }
            if self._gives_same_answers(replace(journal, listings=listings, stamped=[])):
                index = self._load_index_of(journal)
                if index is not None:
                    return index
        request = self._request
        with read_context(self._storage, request.dataset, request.task) as context:
            source = find_source(context, request.place, request.split)
            entry = self._load_entry(self._name_of(source))
            if entry is None:
                return None
            return _completed(entry, self._role_of(context, source, entry.scan.index))

    def discover_and_scan(self) -> Index:
        """Find the split's files, apply rule 2, and save all that the next open can use."""
        request, answers, began = self._request, Journal(), time.time()
        storage, dataset = self._storage, request.dataset
        with storage.recording(answers), read_context(storage, dataset, request.task) as context:
            source = find_source(context, request.place, request.split)
            name = self._name_of(source)
            earlier = self._load_entry(name)
            scanned = self._scan_if_changed(context, source, earlier.scan if earlier else None)
            role = self._role_of(context, source, scanned.index)
            splits = find_splits(context, request.place)
            with storage.recording(None):  # The inventory says itself which files to watch.
                inventory = self._reuse_inventory(source, splits, scanned, earlier)
                inventory = inventory or self._take_inventory(
                    context, source, splits, scanned, began
                )
        entry = CacheEntry(scanned, inventory)
        if not earlier or entry.key != earlier.key or not inventory.key:
            file = cache_file.entry_path(self.folder, name)
            if _lacks_a_folder_of_images(scanned.index) or not cache_file.save_entry(file, entry):
                return _completed(entry, role)
            saved = cache_file.load_entry(file)  # Mapped from the file, as other ranks have it.
            if saved and saved.key == entry.key:
                entry = saved
        if inventory.key:
            self._save_journal(answers, name, entry, role, began)
        return _completed(entry, role)

    # Rule 1: the journal

    def _gives_same_answers(self, journal: SavedJournal) -> bool:
        storage = self._storage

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

    def _load_index_of(self, journal: SavedJournal) -> Index | None:
        entry = self._load_entry(journal.entry_name)
        if entry is None or entry.key != journal.entry_key:  # Another request has replaced it.
            return None
        return _completed(entry, journal.role)

    def _save_journal(
        self, answers: Journal, entry_name: str, entry: CacheEntry, role: str, began: float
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
            origin=entry.scan.index.origin,
            entry_name=entry_name,
            entry_key=entry.key,
            role=role,
            working_folder=os.getcwd() if is_relative else "",
            kinds=answers.kinds,
            listings=answers.listings,
            files_read=stamps.files,
            stamped=self._stamped,
        )
        cache_file.save_journal(self._journal_file, journal)

    # Rule 2: the content key

    def _scan_if_changed(
        self, context: ReadContext, source: Source, earlier: CachedScan | None
    ) -> CachedScan:
        inputs = inputs_of(context, source)
        labels = Stamps(pack_paths(inputs.files), self._storage).files
        label_facts = digest(inputs.facts, "\n".join(inputs.files), labels.digest)

        def content_key(images: Stamps) -> str:
            return digest(label_facts, images.digest, installed_plugins())

        # The same labels name the same images, so the labels need not be parsed to get the key.
        images = Stamps(earlier.image_paths, self._storage) if earlier else None
        if earlier and images and content_key(images) == earlier.content_key:
            self._stamped += [labels, images.files]
            return earlier
        listing = listing_of(context, source)
        image_paths = pack_paths(listing.images)
        if images is None or images.paths.data != image_paths.data:
            images = Stamps(image_paths, self._storage)
        self._stamped += [labels, images.files]
        with self._storage.recording(None):  # All that a scan reads has a stamp by now.
            index = scan(listing, context.task, source.origin, source.root, images)
        return CachedScan(index, image_paths, content_key(images))

    # The inventory is a part of discovery, so the files that it watches join the journal.

    def _reuse_inventory(
        self, source: Source, splits: DatasetSplits, scanned: CachedScan, earlier: CacheEntry | None
    ) -> CachedInventory | None:
        """Return the inventory of an unchanged scan, or for a first scan that of the other split.

        Train and val have the same inventory, unless it must count the other's classes.
        """
        holder = None
        if earlier and scanned is earlier.scan:
            holder = earlier
        elif not earlier and scanned.index.has_names and (partner := splits.partner_of(source)):
            holder = self._load_entry(self._name_of(partner))
        if holder is None:
            return None
        watched = Stamps(pack_paths(holder.inventory.contents.watched), self._storage)
        if holder.inventory.key != digest(splits, watched.digest):
            return None
        self._stamped.append(watched.files)
        return holder.inventory

    def _take_inventory(
        self,
        context: ReadContext,
        source: Source,
        splits: DatasetSplits,
        scanned: CachedScan,
        began: float,
    ) -> CachedInventory:
        contents = take_inventory(context, scanned.index, source, splits, str(self.folder))
        # Only the walk tells what to watch, so these stamps come late, and may have missed an edit.
        watched = Stamps(pack_paths(contents.watched), self._storage)
        self._stamped.append(watched.files)
        is_reliable = watched.last_change <= began
        return CachedInventory(contents, digest(splits, watched.digest) if is_reliable else "")

    def _name_of(self, source: Source) -> str:
        return digest(source, self._request.task)[:24]

    def _load_entry(self, name: str) -> CacheEntry | None:
        """Load a cached scan, unless the system now lets us read an image that it had refused."""
        entry = cache_file.load_entry(cache_file.entry_path(self.folder, name))
        if entry is None:
            return None
        notes = entry.scan.index.notes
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


def _completed(entry: CacheEntry, role: str) -> Index:
    """Add to a scan what only the whole dataset can tell."""
    index, inventory = entry.scan.index, entry.inventory.contents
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


def _fits_working_folder(journal: SavedJournal) -> bool:
    return not journal.working_folder or journal.working_folder == os.getcwd()


def _read_time_of_check(lock: IO[bytes] | None) -> float:
    """Return when the last successful check of the journal began, which the lock's file holds."""
    if lock:
        with contextlib.suppress(OSError, ValueError):
            return float(os.pread(lock.fileno(), 64, 0))
    return 0


def _write_time_of_check(lock: IO[bytes] | None, began: float) -> None:
    if lock:
        with contextlib.suppress(OSError):
            lock.truncate(0)
            lock.write(repr(began).encode())
