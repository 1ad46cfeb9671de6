"""Working out, from what the user named, which files make up a split of a YOLO dataset."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

from yolo_data.errors import DataError
from yolo_data.index.data_yaml import DataYaml
from yolo_data.index.image_files import IMAGE_SUFFIXES, images_at, is_image_name
from yolo_data.index.label_files import pair_labels
from yolo_data.index.label_rows import LabelRules
from yolo_data.index.notes import Kind, Note
from yolo_data.index.splits import SPLIT_NAMES, aliases_of
from yolo_data.textfiles import read_text


@dataclass(frozen=True)
class Source:
    """Where a split's images are. Finding this out reads no more than one small file."""

    places: tuple[str, ...]  # Folders and list files.
    root: str  # The dataset's own folder.
    is_whole: bool  # The dataset has no splits, so this serves every one.
    rules: LabelRules | None = None  # From the data.yaml that named the places.

    @property
    def origin(self) -> str:
        return ", ".join(self.places) + (" (no splits, so used whole)" if self.is_whole else "")


@dataclass(frozen=True)
class Listing:
    """The files of a Source, before any image or label is opened."""

    images: list[str]  # Sorted absolute paths.
    label_files: list[str | None]  # One for each image.
    label_folders: tuple[str, ...]
    rules: LabelRules
    notes: list[Note]


def find_source(data: str, split: str, list_name: str, dataset_name: str) -> Source:
    """Interpret `data`, an absolute path. The last two arguments come from the config."""
    if os.path.isdir(data):
        source = _split_in_folder(data, split, list_name)
        if source:
            return source
        named = os.path.join(data, dataset_name)
        if dataset_name and os.path.isdir(named):
            return find_source(named, split, list_name, "")
        return Source((data,), _dataset_root(data), is_whole=True)
    if not os.path.exists(data):
        raise DataError(f"The dataset {data} does not exist.")
    if data.lower().endswith((".yaml", ".yml")):
        return _split_in_yaml(DataYaml.read(data), split)
    if is_image_name(os.path.basename(data)) or data.lower().endswith((".json", ".xml", ".zip")):
        raise DataError(f"{data} is not a folder, a data.yaml or a list of images.")
    return Source((data,), _dataset_root(os.path.dirname(data)), is_whole=True)


def list_files(source: Source) -> Listing:
    counts = Counter(image for place in source.places for image in images_at(place))
    if not counts:
        suffixes = " ".join(IMAGE_SUFFIXES)
        raise DataError(
            f"No images were found in {', '.join(source.places)}. Looked for {suffixes}"
        )
    images = sorted(counts)
    pairing = pair_labels(images)
    rules = source.rules or _rules_beside(source.root)
    if rules.names is None:
        rules = LabelRules(_listed_names(source.root, pairing.folders), rules.pose_length)
    repeats = [Note(Kind.REPEATED_IMAGE, image) for image in images if counts[image] > 1]
    return Listing(images, pairing.label_files, pairing.folders, rules, repeats + pairing.notes)


def _split_in_yaml(file: DataYaml, split: str) -> Source:
    places = tuple(file.image_sources(split))
    return Source(places, os.path.dirname(file.path), is_whole=False, rules=file.label_rules())


def _split_in_folder(folder: str, split: str, list_name: str) -> Source | None:
    """Return None if the folder has no splits, and raise if it has only others."""
    yaml_path = os.path.join(folder, "data.yaml")
    if os.path.isfile(yaml_path):
        file = DataYaml.read(yaml_path)
        if file.splits():
            return _split_in_yaml(file, split)
    place: str | None = os.path.join(folder, list_name)
    if not (place and os.path.isfile(place)):
        place = next(filter(None, (_place_of(folder, name) for name in aliases_of(split))), None)
    if place:
        return Source((place,), _dataset_root(folder), is_whole=False)
    found = [name for name in SPLIT_NAMES if _place_of(folder, name)]
    if found:
        raise DataError(f"{folder} has no {split!r} split. Splits found: {', '.join(found)}.")
    return None


def _place_of(folder: str, split_name: str) -> str | None:
    for name in (split_name, split_name.capitalize()):
        for parts in (("images", name), (name, "images"), (name,), (f"{name}.txt",)):
            path = os.path.join(folder, *parts)
            if os.path.isfile(path) if path.endswith(".txt") else os.path.isdir(path):
                return path
    return None


def _dataset_root(folder: str) -> str:
    """Climb out of folders such as `images/train`."""
    while os.path.basename(folder).lower() in ("images", *SPLIT_NAMES):
        if os.path.isfile(os.path.join(folder, "data.yaml")):
            break
        folder = os.path.dirname(folder)
    return folder


def _rules_beside(root: str) -> LabelRules:
    path = os.path.join(root, "data.yaml")
    return DataYaml.read(path).label_rules() if os.path.isfile(path) else LabelRules()


def _listed_names(root: str, label_folders: tuple[str, ...]) -> tuple[str, ...] | None:
    for folder in (*label_folders, os.path.join(root, "labels"), root):
        path = os.path.join(folder, "classes.txt")
        if os.path.isfile(path):
            names = tuple(line.strip() for line in read_text(path).rstrip().splitlines())
            if "" in names:
                raise DataError(
                    f"{path}:{names.index('') + 1}: a blank line leaves the ids of the classes "
                    "below it in doubt. Remove the line, or give it a name."
                )
            return names or None
    return None
