"""Finding and reading a split whose named shapes lie in files that describe many images."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Sequence

from yolo_data.index.geometry import Skeleton
from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import names_in
from yolo_data.reading.discovery.image_lists import distinct_images
from yolo_data.reading.discovery.splits import (
    choose_split,
    dataset_root,
    split_on_way,
    split_word_in,
    splits_of_ways,
)
from yolo_data.reading.discovery.written_paths import located_images, normalised
from yolo_data.reading.formats import cvat, hugging_face
from yolo_data.reading.formats.shape_files import (
    ImageEntry,
    LocatedEntry,
    ShapeFile,
    images_in_shared_files,
)
from yolo_data.reading.formats.signatures import CVAT
from yolo_data.reading.formats.yolo import manifests_in
from yolo_data.reading.formats.yolo.names import agreed_names, name_files_near
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage.files import (
    ambient,
    is_file,
    read_text,
)
from yolo_data.support import limits
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed


@dataclass(frozen=True)
class PerSplitSource:
    format: str
    places: tuple[str, ...]  # The files that describe this split.
    all_files: tuple[str, ...]  # Those of every split, which share one list of names.
    root: str
    is_whole: bool
    box_format: str
    subset: str | None = None  # The split to take from a file that holds several.

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole) + f" ({self.subset})" * bool(self.subset)

    def scan_inputs(self) -> ScanInputs:
        name_files = name_files_near([os.path.dirname(file) for file in self.all_files], self.root)
        files = [*self.all_files, *name_files, *self._manifests()]
        return ScanInputs(files, (), lambda task: self._listing(name_files, task))

    def _manifests(self) -> list[str]:
        return [manifest.path for manifest in manifests_in(self.root)[:1]]

    def _listing(self, name_files: Sequence[str], task: str) -> Listing:
        files = {path: _read(self.format, path, self.box_format, task) for path in self.all_files}
        located = [
            LocatedEntry(image, path, entry)
            for path in self.places
            for image, entry in self._located(path, files[path].entries)
        ]
        images, repeats = distinct_images((each.image for each in located), listed(self.places))

        def stated_names() -> tuple[str, ...] | None:
            stated = next((each.label_rules().names for each in manifests_in(self.root)), None)
            return stated or agreed_names(name_files)

        def stated_skeleton() -> Skeleton | None:
            return next((each.label_rules().skeleton for each in manifests_in(self.root)), None)

        reader = images_in_shared_files(
            ambient(), images, located, list(files.values()), stated_names, stated_skeleton, task
        )
        has_ids = all(file.has_class_ids for file in files.values())
        manifests = [*name_files, *self._manifests()] if has_ids else []
        return Listing(reader, self.places, self.places, manifests, repeats)

    def _located(self, path: str, entries: Sequence[ImageEntry]) -> list[tuple[str, ImageEntry]]:
        beside, by_subset = os.path.dirname(path), defaultdict(list)
        for entry in entries:
            if self.subset in (None, _split_of_entry(entry.subset, entry.written_path)):
                by_subset[entry.subset].append(entry)
        located: list[tuple[str, ImageEntry]] = []
        for subset, members in by_subset.items():
            ways = (os.path.join("images", subset), subset, "", "images")
            homes = [os.path.join(top, way) for top in (beside, self.root) for way in ways]
            split = self.subset or _split_of_file(path, self.root)
            written = [entry.written_path for entry in members]
            located += zip(located_images(written, homes, self.root, split), members)
        return located


def in_file(key: str, path: str, box_format: str) -> PerSplitSource:
    """Read a file whole, with the classes of the files that the other splits keep in its way."""
    beside, name = os.path.split(path)
    root = dataset_root(beside)
    siblings = sorted(filter(split_word_in, names_in(root))) if root != beside else []
    twins = filter(is_file, (os.path.join(root, folder, name) for folder in siblings))
    all_files = _train_first({path, *twins}, root)
    return PerSplitSource(key, (path,), all_files, root, True, box_format)


def in_folder(
    key: str, folder: str, files: Sequence[str], split: str, box_format: str
) -> PerSplitSource:
    """A file's split is in its name or its folder's. Failing that, its entries may name splits."""
    root, all_files = dataset_root(folder), _train_first(set(files), folder)
    places: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for file, own in splits_of_ways({file: file[len(folder) :] for file in all_files}).items():
        places[own] += (file,)
    are_mixed = not places
    for file in all_files if are_mixed else ():
        for own in _splits_within(key, file):
            places[own] += (file,)
    if not places:
        return PerSplitSource(key, all_files, all_files, root, True, box_format)
    name = choose_split(split, {name: name for name in places}, folder)
    subset = name if are_mixed else None
    return PerSplitSource(key, places[name], all_files, root, False, box_format, subset)


def _train_first(files: set[str], top: str) -> tuple[str, ...]:
    return tuple(sorted(files, key=lambda file: (_split_of_file(file, top) != "train", file)))


def _split_of_file(path: str, top: str) -> str | None:
    return split_on_way(path[len(top) :])


def _split_of_entry(subset: str, written_path: str) -> str | None:
    folders = reversed(normalised(written_path).split("/")[:-1])
    return split_word_in(subset) or next(filter(None, map(split_of, folders)), None)


@remembered
def _splits_within(key: str, path: str) -> list[str]:
    """Search the text, which is far quicker than parsing it when the label cache still holds."""
    hint, limit = (
        (cvat.SPLIT_HINT, limits.XML_BYTES)
        if key == CVAT.key
        else (hugging_face.SPLIT_HINT, limits.JSON_BYTES)
    )
    splits = {_split_of_entry(*found) for found in set(hint.findall(read_text(path, limit)))}
    return sorted(filter(None, splits))


@remembered
def _read(key: str, path: str, box_format: str, task: str) -> ShapeFile:
    return (
        cvat.read_file(ambient(), path, task)
        if key == CVAT.key
        else hugging_face.read_file(ambient(), path, box_format, task)
    )
