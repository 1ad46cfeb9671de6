"""What only a whole dataset can tell: the files that no split uses, and the images that two do."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from itertools import chain, islice
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from yolo_data.errors import ignoring_bad_input
from yolo_data.index import Index, copies_among
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.image_lists import is_image_list, is_image_set
from yolo_data.reading.discovery.manifest import (
    MANIFEST_SUFFIXES,
    NAME_FILES,
    is_manifest_name,
    looks_like_manifest,
)
from yolo_data.reading.discovery.names import is_image_name, is_label_folder_name, is_under
from yolo_data.reading.discovery.roots import root_above_images
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.reading.finding import DatasetSplits
from yolo_data.reading.formats.base import (
    Format,
    Layout,
    ReadContext,
    Source,
    format_of,
    format_of_most,
    listing_of,
)
from yolo_data.reading.scan import Listing
from yolo_data.storage.paths import follow_links, parents
from yolo_data.support.wording import counted, listed

_MOST_COPIES = 20  # Enough for a warning. `check` finds them all.
_MOST_NAMED = 10  # Past this, a folder of unused labels has one note, and only a few are opened.
_OTHER_IMAGE_SUFFIXES = (
    *(".jxl", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".psd", ".exr", ".hdr", ".dcm", ".jpe"),
    *(".jpx", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_LIST_SUFFIXES = (".txt", ".list", ".names", ".labels", *MANIFEST_SUFFIXES)
_NOT_DATA = ("readme", "license", "licence", "citation", "captions", "image_info")


class Inventory(NamedTuple):
    notes: tuple[Note, ...]
    copies: tuple[Note, ...]  # On files of train and val that have the same bytes.
    class_count: int  # The most that another split needs, where the classes have no names.
    watched: list[str]  # The folders and files whose change would outdate it.


def take_inventory(
    context: ReadContext, index: Index, source: Source, dataset: DatasetSplits, cache: str
) -> Inventory:
    """`index` is the scan of `source`. Nothing in the folder `cache` is part of the dataset."""
    listings, class_count = {source: listing_of(context, source)}, 0
    watched = [path for other in dataset.sources.values() for path in other.paths]
    others = [other for other in dict.fromkeys(dataset.sources.values()) if other != source]
    for other in others:
        # Opening a faulty split will say what is wrong. Until then, its files are unused.
        with ignoring_bad_input(), context.without_shapes() as boxes_only:
            listings[other] = listing = listing_of(boxes_only, other)
            if listing.count_classes and not index.has_names:
                watched += [*listing.label_files, *listing.label_paths]
                class_count = max(class_count, listing.count_classes())
    for listing in listings.values():
        watched += [*listing.manifests, *_folders_of(listing.images)]

    unused = _UnusedFiles(
        context, listings, _dataset_folders(context.view, dataset, listings), cache
    )
    notes, copies = unused.notes(), []
    partner = dataset.partner_of(source)
    if partner in listings and (partner_images := listings[partner].images):
        if shared := _note_on_same_files(index, partner_images):
            notes.append(shared)
        elif copied := _note_on_copies(context, index, partner_images):
            copies.append(copied)
    return Inventory(tuple(notes), tuple(copies), class_count, sorted({*watched, *unused.folders}))


def _note_on_same_files(index: Index, others: Sequence[str]) -> Note | None:
    same = set(others).intersection(index.paths())
    if not same:
        return None
    return Note(Kind.SHARED_IMAGES, min(same), detail=f"{counted(len(same), 'image')} in all")


def _note_on_copies(context: ReadContext, index: Index, others: Sequence[str]) -> Note | None:
    with context.storage.recording(None):  # A later start need not look at these images again.
        copies = list(islice(copies_among(index, others, context.storage), _MOST_COPIES))
    if not copies:
        return None
    (image, copy), count = copies[0], counted(len(copies), "image")
    if len(copies) == _MOST_COPIES:
        count = f"at least {count}"
    return Note(Kind.SHARED_IMAGES, image, detail=f"the same bytes as {copy}; {count} in all")


def _dataset_folders(
    view: DatasetView, dataset: DatasetSplits, listings: Mapping[Source, Listing]
) -> list[str]:
    """Return the folders that make up the dataset. That of a manifest may hold a whole project."""
    if dataset.folder:
        return [dataset.folder]
    if not dataset.has_manifest:
        return []
    roots: set[str] = set()
    for source, listing in listings.items():
        files = source.paths if listing.is_in_containers else listing.images
        roots.update(root_above_images(view, folder) for folder in _folders_of(files))
    outermost: list[str] = []
    for root in sorted(roots, key=lambda path: path.split(os.sep)):
        if not (outermost and is_under(root, outermost[-1])):
            outermost.append(root)
    return outermost


def _folders_of(files: Sequence[str]) -> set[str]:
    return {file.rpartition(os.sep)[0] for file in files}


class _UnusedFiles:
    """The files under `tops` that look like images, labels or manifests, but that no split uses."""

    def __init__(
        self, context: ReadContext, listings: Mapping[Source, Listing], tops: list[str], cache: str
    ) -> None:
        self._context = context
        self._has_labels = any(listing.label_files for listing in listings.values())
        self._has_containers = next(iter(listings.values())).is_in_containers
        self._unreadable: list[str] = []
        self._names = {
            folder: names
            for top in tops
            for folder, names in context.view.walk(top, self._unreadable)
            if not is_under(folder, cache) or is_under(top, cache)
        }
        self.folders = [*self._names, *self._unreadable]  # Those that were looked through.

        used_names = _names_by_real_folder(_used_files(listings)) if tops else {}
        self._unused_names: dict[str, list[str]] = {}
        self._folders_in_use = set(tops)
        for folder, names in self._names.items():
            used = used_names.get(follow_links(folder), set())
            if not used.isdisjoint(names):
                self._folders_in_use.update([folder, *parents(folder)])
            if unused := sorted(set(names) - used):
                self._unused_names[folder] = unused

    def notes(self) -> list[Note]:
        notes = [Note(Kind.UNREADABLE_FOLDER, folder) for folder in self._unreadable]
        notes += self._notes_on_images()
        suffixes = self._context.suffixes_of() + _LIST_SUFFIXES
        texts = {
            folder: [name for name in names if _may_be_data(name.lower(), suffixes)]
            for folder, names in self._unused_names.items()
        }
        if any(texts.values()):
            images = filter(is_image_name, chain.from_iterable(self._names.values()))
            image_stems = {name.rpartition(".")[0] for name in images}
            for folder, names in texts.items():
                notes += self._notes_on_texts(folder, names, image_stems)
        return notes

    def _notes_on_images(self) -> Iterator[Note]:
        """Name the images of a folder in use one by one, and others by their uppermost folder."""
        in_use, by_top = self._folders_in_use, defaultdict(list)
        for folder, names in self._unused_names.items():
            top = folder
            while top not in in_use and os.path.dirname(top) not in in_use:
                top = os.path.dirname(top)
            for path in (os.path.join(folder, name) for name in names):
                if path.lower().endswith(_OTHER_IMAGE_SUFFIXES):
                    yield Note(Kind.UNKNOWN_IMAGE_FORMAT, path)
                elif is_image_name(path) and top in in_use:
                    yield Note(Kind.UNUSED_IMAGE, path)
                elif is_image_name(path):
                    by_top[top].append(path[len(top) + 1 :])
        for top, names in by_top.items():
            yield Note(Kind.UNUSED_FOLDER, top, detail=listed(names, _MOST_NAMED))

    def _notes_on_texts(
        self, folder: str, names: list[str], image_stems: set[str]
    ) -> Iterator[Note]:
        view, label_suffixes = self._context.view, self._context.suffixes_of()
        paths_by_suffix = defaultdict(list)
        for name in names:
            (stem, _, suffix), path = name.rpartition("."), os.path.join(folder, name)
            is_label = stem in image_stems and len(names) > _MOST_NAMED  # Spare opening them all.
            if not is_label and name.lower().endswith(_LIST_SUFFIXES) and _is_list(view, path):
                yield Note(Kind.UNUSED_MANIFEST, path)
            elif name.lower().endswith(label_suffixes):
                paths_by_suffix[suffix].append(path)
        for paths in paths_by_suffix.values():
            notes = list(self._notes_on_labels(folder, paths, image_stems))
            if len(notes) > _MOST_NAMED and folder not in self._folders_in_use:
                files = listed([os.path.basename(note.path) for note in notes], _MOST_NAMED)
                title = notes[0].detail
                yield Note(notes[0].kind, folder, detail=f"{title}: {files}" if title else files)
            else:
                yield from notes

    def _notes_on_labels(
        self, folder: str, paths: list[str], image_stems: set[str]
    ) -> Iterator[Note]:
        """Note those of a folder's unused files of one suffix that look like labels."""
        is_label_folder = any(map(is_label_folder_name, folder.split(os.sep)[-2:]))
        for path, format in zip(paths, self._formats_of(paths)):
            if format:
                # Then the labels that cannot be read are all that the dataset has.
                is_lost = not format.is_readable and not self._has_labels
                kind = Kind.UNREAD_LABELS if is_lost else Kind.UNUSED_LABELS
                yield Note(kind, path, detail=format.title)
            elif is_label_folder or Path(path).stem in image_stems:
                yield Note(Kind.UNUSED_LABELS, path)

    def _formats_of(self, paths: list[str]) -> Sequence[Format | None]:
        if self._has_containers:  # Then one of any name is taken for a container, not a backup.
            for format in self._context.formats:
                if format.layout is Layout.CONTAINERS and format.has_suffix(paths[0]):
                    return [format] * len(paths)
        if len(paths) > _MOST_NAMED:
            return [format_of_most(self._context, paths)] * len(paths)
        return [format_of(self._context, path) for path in paths]


def _used_files(listings: Mapping[Source, Listing]) -> Iterator[str]:
    for source, listing in listings.items():
        yield from chain(source.paths, listing.images, listing.label_files, listing.manifests)
        yield from (note.path for note in listing.notes)


def _names_by_real_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """A folder that is reached through a link is in use under its real name too."""
    names, real_names = defaultdict(list), defaultdict(set)
    for path in paths:
        folder, _, name = path.rpartition(os.sep)
        names[folder].append(name)
    for folder in names:
        real_names[follow_links(folder or os.sep)].update(names[folder])
    return real_names


def _may_be_data(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.endswith(suffixes) and not name.startswith(_NOT_DATA)


def _is_list(view: DatasetView, path: str) -> bool:
    """Tell a list of images or of classes, or a file that names a dataset's splits."""
    name = os.path.basename(path).lower()
    if is_manifest_name(name):
        return looks_like_manifest(view, path)
    if is_image_set(path):  # Those of a class repeat the lists of the splits.
        return not re.search(r"(?:\A|_)(?:train|val|trainval|test)\.txt", name)
    above = os.path.dirname(os.path.dirname(path))
    if os.path.basename(above) == "ImageSets":
        return not view.is_folder(os.path.join(above, "Main"))
    return name in NAME_FILES or name.endswith(".names") or is_image_list(view, path)
