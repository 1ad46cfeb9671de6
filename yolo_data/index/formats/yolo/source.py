"""Finding and reading a split of a YOLO dataset."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Sequence

from yolo_data.index.boxes import ImageLabels
from yolo_data.index.formats.yolo.label_rows import LabelRules, parse_labels
from yolo_data.index.formats.yolo.manifest import Manifest
from yolo_data.index.formats.yolo.names import names_near
from yolo_data.index.headers import Header
from yolo_data.index.layout.image_lists import images_at
from yolo_data.index.layout.pairing import YOLO_FOLDER_NAMES, pair_labels
from yolo_data.index.layout.splits import (
    choose_split,
    dataset_root,
    split_places,
    unused_folders,
    whole_place,
)
from yolo_data.index.notes import Note
from yolo_data.index.reader import Listing, ScanInputs, described, unlabelled
from yolo_data.support import limits
from yolo_data.support.textfiles import read_text

_MANIFESTS = ("data.yaml", "obj.data")
_OTHER_MANIFESTS = ("data.yml", "dataset.yaml", "dataset.yml")  # These yield to split folders.


@dataclass(frozen=True)
class YoloSource:
    places: tuple[str, ...]  # Folders and list files.
    root: str
    is_whole: bool = False
    rules: LabelRules | None = None  # From the manifest that named the places.
    notes: tuple[Note, ...] = ()

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        images, repeats = images_at(self.places, self.root)
        pairing = pair_labels(images, ".txt", YOLO_FOLDER_NAMES, self.places)
        stated = self.rules or _rules_in(self.root)
        rules = replace(stated, names=stated.names or names_near(pairing.folders, self.root))
        notes = [*self.notes, *repeats, *pairing.notes]

        def labels_of(number: int, header: Header) -> ImageLabels:
            file = pairing.label_files[number]
            if file is None:
                return unlabelled(images[number])
            return parse_labels(read_text(file, limits.LABEL_FILE_BYTES), file, rules)

        class_count = 0 if rules.class_count == limits.CLASSES else rules.class_count
        listing = Listing(images, labels_of, rules.names, pairing.folders, notes, class_count)
        label_files = list(filter(None, pairing.label_files))
        return ScanInputs(label_files, (rules, notes, "\n".join(images)), lambda: listing)


def in_file(path: str, split: str) -> YoloSource:
    """Read a manifest, or else a list of images."""
    if path.lower().endswith((".yaml", ".yml", ".data")):
        return _in_manifest(Manifest.read(path), split)
    return YoloSource((path,), dataset_root(os.path.dirname(path)), is_whole=True)


def has_manifest(folder: str) -> bool:
    return bool(_manifest_files(folder, (*_MANIFESTS, *_OTHER_MANIFESTS)))


def named_by_a_file(folder: str, split: str, list_name: str) -> YoloSource | None:
    """Return the split if a manifest in `folder`, or the list that the config names, gives it."""
    if source := _by_manifest(folder, _MANIFESTS, split):
        return source
    list_file = os.path.join(folder, list_name)
    return YoloSource((list_file,), dataset_root(folder)) if os.path.isfile(list_file) else None


def in_folder(folder: str, split: str) -> YoloSource:
    places, root = split_places(folder), dataset_root(folder)
    if not places:
        whole = YoloSource((whole_place(folder),), root, is_whole=True)
        return _by_manifest(folder, _OTHER_MANIFESTS, split) or whole
    return YoloSource(
        (choose_split(split, places, folder),), root, notes=unused_folders(folder, places)
    )


def _in_manifest(manifest: Manifest, split: str) -> YoloSource:
    places = tuple(manifest.image_places(split))
    # A manifest may be kept far from its data, among a project's configs.
    is_inside = all(place.startswith(manifest.home + os.sep) for place in places)
    first = places[0] if os.path.isdir(places[0]) else os.path.dirname(places[0])
    root = manifest.home if is_inside else dataset_root(first)
    return YoloSource(places, root, rules=manifest.label_rules())


def _by_manifest(folder: str, names: Sequence[str], split: str) -> YoloSource | None:
    manifests = map(Manifest.read, _manifest_files(folder, names))
    manifest = next(filter(Manifest.has_splits, manifests), None)
    return _in_manifest(manifest, split) if manifest else None


def _rules_in(root: str) -> LabelRules:
    paths = _manifest_files(root, (*_MANIFESTS, *_OTHER_MANIFESTS))
    return Manifest.read(paths[0]).label_rules() if paths else LabelRules()


def _manifest_files(folder: str, names: Sequence[str]) -> list[str]:
    return list(filter(os.path.isfile, (os.path.join(folder, name) for name in names)))
