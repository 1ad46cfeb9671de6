"""What only a whole dataset can tell: the files that no split uses, and the images that two do."""

from __future__ import annotations

import os
from itertools import chain, islice
from typing import Iterator, Mapping, NamedTuple, Sequence

from yolo_data.errors import ignoring_bad_input
from yolo_data.index import Index, copies_among
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.folders import is_under
from yolo_data.reading.discovery.splits import dataset_around
from yolo_data.reading.source import Listing, Source, inputs_of, listing_of
from yolo_data.reading.unused_files import unused_files
from yolo_data.storage.files import recording
from yolo_data.support.wording import counted

_MOST_COPIES = 20  # Enough for a warning. `check` finds them all.


class DatasetSplits(NamedTuple):
    sources: Mapping[str, Source]  # Those that could be found.
    folder: str | None  # The one that the user named.
    has_manifest: bool  # Whether the user named a manifest. A list or an annotation file is all.

    def partner_of(self, source: Source) -> Source | None:
        """Return val for train, and train for val."""
        train, val = self.sources.get("train"), self.sources.get("val")
        if source.is_whole or source not in (train, val):
            return None
        return val if source == train else train


class Inventory(NamedTuple):
    notes: tuple[Note, ...]
    copies: tuple[Note, ...]  # On files of train and val that have the same bytes.
    class_count: int  # The most that another split needs, where the classes have no names.
    watched: list[str]  # The folders and files whose change would outdate it.


def take_inventory(
    index: Index, own: Source, task: str, dataset: DatasetSplits, cache: str
) -> Inventory:
    """`index` is the scan of `own`. Nothing in the folder `cache` is part of the dataset."""
    listings, class_count = {own: listing_of(own, task)}, 0
    watched = [place for source in dataset.sources.values() for place in source.places]
    for source in dict.fromkeys(dataset.sources.values()).keys() - {own}:
        with ignoring_bad_input():  # Opening it will say why. Until then, it is unused.
            # No shapes are needed, but files that the scan has parsed need not be parsed again.
            is_parsed = inputs_of(source).files == inputs_of(own).files
            listings[source] = listing = listing_of(source, task if is_parsed else "")
            if listing.count_classes and not index.has_names:
                watched += [*listing.label_files, *listing.label_places]
                class_count = max(class_count, listing.count_classes())
    for listing in listings.values():
        watched += [*listing.manifests, *_folders_of(listing.images)]

    used = chain.from_iterable(_files_of(source, listing) for source, listing in listings.items())
    has_labels = any(listing.label_files for listing in listings.values())
    has_containers = listings[own].is_in_containers
    scopes = _scopes(dataset, listings)
    notes, folders = unused_files(scopes, used, has_labels, has_containers, cache)
    shared, copies = [], []
    if (partner := dataset.partner_of(own)) in listings and listings[partner].images:
        others = listings[partner].images
        shared = _same_files(index, others)
        copies = [] if shared else _copies(index, others)
    return Inventory((*notes, *shared), tuple(copies), class_count, sorted({*watched, *folders}))


def _files_of(source: Source, listing: Listing) -> Iterator[str]:
    noted = (note.path for note in listing.notes)
    return chain(source.places, listing.images, listing.label_files, listing.manifests, noted)


def _scopes(dataset: DatasetSplits, listings: Mapping[Source, Listing]) -> list[str]:
    """Return the folders that make up the dataset. A manifest's own may hold a whole project."""
    if dataset.folder:
        return [dataset.folder]
    if not dataset.has_manifest:
        return []
    folders = {folder for listing in listings.values() for folder in _folders_of(listing.images)}
    for source, listing in listings.items():
        if listing.is_in_containers:
            folders |= _folders_of(source.places)
    scopes: list[str] = []
    for folder in sorted(set(map(dataset_around, folders)), key=lambda path: path.split(os.sep)):
        if not (scopes and is_under(folder, scopes[-1])):
            scopes.append(folder)
    return scopes


def _same_files(index: Index, others: Sequence[str]) -> list[Note]:
    same = sorted(set(others).intersection(index.paths()))
    detail = f"{counted(len(same), 'image')} in all"
    return [Note(Kind.SHARED_IMAGES, path, detail=detail) for path in same[:1]]


def _copies(index: Index, others: Sequence[str]) -> list[Note]:
    with recording(None):  # A later start need not look at the other split's images again.
        copies = list(islice(copies_among(index, others), _MOST_COPIES))
    count = "at least " * (len(copies) == _MOST_COPIES) + counted(len(copies), "image")
    return [
        Note(Kind.SHARED_IMAGES, own, detail=f"the same bytes as {copy}; {count} in all")
        for own, copy in copies[:1]
    ]


def _folders_of(files: Sequence[str]) -> set[str]:
    return {file.rpartition(os.sep)[0] for file in files}
