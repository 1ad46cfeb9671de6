"""Finding and reading a split of a YOLO dataset."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from functools import partial
from typing import Sequence

from yolo_data.errors import DataError
from yolo_data.reading.discovery.image_lists import images_at
from yolo_data.reading.discovery.loose_splits import places_by_split
from yolo_data.reading.discovery.pairing import LabelFiles, pair_labels
from yolo_data.reading.discovery.splits import (
    MissingSplitError,
    choose_split,
    dataset_root,
    whole_place,
)
from yolo_data.reading.formats.signatures import YOLO, format_of_most, not_understood
from yolo_data.reading.formats.yolo.label_rows import (
    LabelRules,
    class_count_in,
    guess_poses,
    images_with_rows,
)
from yolo_data.reading.formats.yolo.manifest import Manifest
from yolo_data.reading.formats.yolo.manifests_near import (
    FIRST_MANIFESTS,
    agreed_rules,
    manifests_in,
)
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage.files import (
    ambient,
    is_file,
    is_folder,
)
from yolo_data.support.wording import listed

LABEL_FILES = LabelFiles(".txt", ("labels", "Labels"), lambda files: format_of_most(files) == YOLO)


@dataclass(frozen=True)
class YoloSource:
    places: tuple[str, ...]  # Folders, list files and images.
    root: str
    is_whole: bool = False
    rules: LabelRules | None = None  # From the manifest that named the places.
    manifests: tuple[str, ...] = ()  # That manifest's files.
    format = YOLO.key

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        images, repeats = images_at(self.places, self.root)
        pairing = pair_labels(images, LABEL_FILES, self.root, self.places)
        image_folders = dict.fromkeys(image.rpartition(os.sep)[0] for image in images)
        agreed = agreed_rules(self.rules, image_folders, pairing.folders, self.root)
        notes = [*repeats, *pairing.notes, *agreed.notes]
        label_files = list(filter(None, pairing.label_files))

        def listing(task: str) -> Listing:
            refuse_other_formats(label_files)
            storage = ambient()
            rules, guesses = guess_poses(storage, agreed.rules, label_files)
            is_counted = rules.names or rules.stated_class_count
            return Listing(
                images_with_rows(storage, images, pairing.label_files, rules, task),
                label_files,
                pairing.folders,
                [*self.manifests, *agreed.files],
                notes + guesses,
                None if is_counted else partial(class_count_in, storage, label_files, rules),
            )

        return ScanInputs(label_files, (agreed.rules, notes, "\n".join(images)), listing)


def in_manifest(manifest: Manifest, split: str) -> YoloSource:
    places = tuple(manifest.image_places(split))
    # A manifest may be kept far from its data, among a project's configs.
    is_inside = all(place.startswith(manifest.home + os.sep) for place in places)
    first = places[0] if is_folder(places[0]) else os.path.dirname(places[0])
    root = manifest.home if is_inside else dataset_root(first)
    return YoloSource(places, root, rules=manifest.label_rules(), manifests=manifest.files())


def first_manifest(folder: str) -> Manifest | None:
    """Return the `data.yaml` or `obj.data` of a folder, if it names splits."""
    paths = filter(is_file, (os.path.join(folder, name) for name in FIRST_MANIFESTS))
    return next(filter(Manifest.has_splits, map(Manifest.read, paths)), None)


def in_folder(folder: str, split: str) -> YoloSource:
    """Follow a manifest of any other name, unless it is stale or one of several, else folders."""
    manifests = list(filter(Manifest.has_splits, manifests_in(folder)))
    places = places_by_split(folder, split)
    if manifests and not places:
        return in_manifest(manifests[0], split)
    if len(manifests) == 1 and manifests[0].leads_into_its_folder():
        with contextlib.suppress(MissingSplitError):
            return in_manifest(manifests[0], split)
    chosen = choose_split(split, places, folder) if places else (whole_place(folder),)
    return YoloSource(chosen, dataset_root(folder), is_whole=not places)


def refuse_other_formats(files: Sequence[str]) -> None:
    found = format_of_most(files) or YOLO
    if not found.key:
        raise not_understood(found, files)
    if found != YOLO:
        raise DataError(
            f"{listed(files)}: these are {found.title}, and not YOLO's. Name the dataset's folder, "
            f"and set dataset.format to {found.key}."
        )
