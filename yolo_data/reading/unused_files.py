"""Naming every file of a dataset that looks like an image, a label or a manifest, but is unused."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.folders import is_image_name, is_under, walk
from yolo_data.reading.discovery.pairing import is_label_folder_name
from yolo_data.reading.formats.signatures import (
    LABEL_SUFFIXES,
    LIST_SUFFIXES,
    SHARDS,
    format_of,
    format_of_most,
    is_manifest,
)
from yolo_data.storage.files import (
    real_path,
)
from yolo_data.storage.paths import parents
from yolo_data.support.wording import listed

_OTHER_IMAGES = (
    *(".jxl", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".psd", ".exr", ".hdr", ".dcm", ".jpe"),
    *(".jpx", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_NOT_DATA = ("readme", "license", "licence", "citation", "captions", "image_info")
_MOST_NAMED = 10  # Past this, a folder of unused labels has one note, and only a few are opened.


def unused_files(
    scopes: Sequence[str], used: Iterable[str], has_labels: bool, has_containers: bool, cache: str
) -> tuple[list[Note], list[str]]:
    """Return the notes, and the folders that were looked through.

    Without `has_labels`, the labels that were not understood are all that the dataset has. In a
    dataset that `has_containers`, a tar file of any name is taken for a shard.
    """
    used_names = _names_by_real_folder(used) if scopes else {}
    unreadable: list[str] = []
    listings = {
        folder: names
        for scope in scopes
        for folder, names in walk(scope, unreadable)
        if not is_under(folder, cache) or is_under(scope, cache)
    }
    unused, in_use = {}, set(scopes)
    for folder, names in listings.items():
        own = used_names.get(real_path(folder), set())
        if not own.isdisjoint(names):
            in_use.update([folder, *parents(folder)])
        if left := sorted(set(names) - own):
            unused[folder] = left

    notes = [Note(Kind.UNREADABLE_FOLDER, folder) for folder in unreadable]
    notes += _on_images(unused, in_use)
    texts = {
        folder: [name for name in names if _may_be_data(name.lower())]
        for folder, names in unused.items()
    }
    if any(texts.values()):
        images = (name for names in listings.values() for name in names if is_image_name(name))
        stems = {name.rpartition(".")[0] for name in images}
        for folder, names in texts.items():
            notes += _on_texts(folder, names, stems, folder in in_use, has_labels, has_containers)
    return notes, [*listings, *unreadable]


def _names_by_real_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """A folder that is reached through a link is in use under its own name too."""
    names, real_names = defaultdict(list), defaultdict(set)
    for path in paths:
        folder, _, name = path.rpartition(os.sep)
        names[folder].append(name)
    for folder in names:
        real_names[real_path(folder or os.sep)].update(names[folder])
    return real_names


def _on_images(unused: Mapping[str, list[str]], in_use: set[str]) -> Iterator[Note]:
    """Name the images of a folder in use one by one, and any others by their uppermost folder."""
    by_top = defaultdict(list)
    for folder, names in unused.items():
        top = folder
        while top not in in_use and os.path.dirname(top) not in in_use:
            top = os.path.dirname(top)
        for path in (os.path.join(folder, name) for name in names):
            if path.lower().endswith(_OTHER_IMAGES):
                yield Note(Kind.UNKNOWN_IMAGE_FORMAT, path)
            elif is_image_name(path) and top in in_use:
                yield Note(Kind.UNUSED_IMAGE, path)
            elif is_image_name(path):
                by_top[top].append(path[len(top) + 1 :])
    for top, names in by_top.items():
        yield Note(Kind.UNUSED_FOLDER, top, detail=listed(names, _MOST_NAMED))


def _may_be_data(name: str) -> bool:
    return name.endswith(LABEL_SUFFIXES + LIST_SUFFIXES) and not name.startswith(_NOT_DATA)


def _on_texts(
    folder: str,
    names: list[str],
    image_stems: set[str],
    is_in_use: bool,
    has_labels: bool,
    has_containers: bool,
) -> Iterator[Note]:
    by_suffix = defaultdict(list)
    for name in names:
        (stem, _, suffix), path = name.rpartition("."), os.path.join(folder, name)
        is_label = stem in image_stems and len(names) > _MOST_NAMED  # Spare opening them all.
        if not is_label and name.lower().endswith(LIST_SUFFIXES) and is_manifest(path):
            yield Note(Kind.UNUSED_MANIFEST, path)
        elif name.lower().endswith(LABEL_SUFFIXES):
            by_suffix[suffix].append(path)
    is_for_labels = any(map(is_label_folder_name, folder.split(os.sep)[-2:]))
    for paths in by_suffix.values():
        are_many = len(paths) > _MOST_NAMED
        usual = format_of_most(paths) if are_many else None
        labels = []
        for path in paths:
            found = usual if are_many else format_of(path)
            if has_containers and path.lower().endswith(".tar"):
                found = SHARDS
            if found or is_for_labels or Path(path).stem in image_stems:
                is_lost = found and not found.key and not has_labels
                kind = Kind.UNREAD_LABELS if is_lost else Kind.UNUSED_LABELS
                labels.append(Note(kind, path, detail=found.title if found else ""))
        if len(labels) > _MOST_NAMED and not is_in_use:
            files = listed([os.path.basename(note.path) for note in labels], _MOST_NAMED)
            detail = ": ".join(filter(None, [labels[0].detail, files]))
            labels = [Note(labels[0].kind, folder, detail=detail)]
        yield from labels
