"""The class names that a dataset states, in manifests and in lists such as `classes.txt`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Iterable, NamedTuple, Sequence

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.manifest import (
    LabelRules,
    Manifest,
    Names,
    agreed_names,
    manifests_in,
    names_agree,
    read_manifest,
    read_names,
)
from yolo_data.reading.discovery.names import is_under, split_word_in
from yolo_data.reading.discovery.roots import root_above_images
from yolo_data.reading.discovery.view import DatasetView
from yolo_data.storage.paths import normal, parents
from yolo_data.support.wording import listed

NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
_JOIN_REMEDY = "open the datasets one by one and mix() them, which joins classes by name"


class StatedClasses(NamedTuple):
    rules: LabelRules  # They hold the names, if any file states them.
    files: list[str]  # Those that state them, or were compared with them.
    notes: list[Note]  # On files that give other names.


def stated_classes(
    view: DatasetView,
    root: str,
    image_folders: Iterable[str],
    label_folders: Sequence[str],
    named_manifest: str = "",
) -> StatedClasses:
    """Find the names of a dataset's classes, and check all other files that state them.

    The manifest that named the split comes first, then the one in `root`, then those nearer to
    the images, and then the lists of names near the labels.
    """
    if named_manifest:
        outer = [read_manifest(view, named_manifest)]
    else:
        outer = manifests_in(view, root)[:1]
    inner = _inner_manifests(view, image_folders, root)
    names_by_file = {manifest.path: manifest.label_rules().names or () for manifest in inner}
    inner_names = agreed_names(names_by_file, _JOIN_REMEDY)
    manifests = outer + inner
    rules = manifests[0].label_rules() if manifests else LabelRules()
    name_files = name_files_near(view, label_folders, root)
    files = [file for manifest in manifests for file in manifest.files()] + name_files
    if not (outer and rules.names):
        names = inner_names or agreed_names(
            {path: read_names(view, path) for path in name_files}, "state the names in a data.yaml"
        )
        return StatedClasses(replace(rules, names=names), files, [])

    for path, names in names_by_file.items():
        if _are_renumbered(names, rules.names):
            raise DataError(
                f"{path} numbers its classes differently from the dataset that includes it, whose "
                f"names are {listed(rules.names)}. Make the labels agree, or {_JOIN_REMEDY}."
            )
    for path in name_files:
        with ignoring_bad_input():  # The manifest's names make it needless.
            names_by_file[path] = read_names(view, path)
    notes = [
        Note(Kind.OTHER_NAMES, path, detail=listed(names))
        for path, names in names_by_file.items()
        if not names_agree(names, rules.names)
    ]
    return StatedClasses(rules, files, notes)


def name_files_near(view: DatasetView, label_folders: Sequence[str], root: str) -> list[str]:
    """Find the lists of names in the label folders and above them, as far as `root`."""
    folders = list(map(normal, (*label_folders, root)))
    folders += [above for folder in folders for above in parents(folder) if is_under(above, root)]
    # Each split may have a list of its own, and the same id must mean the same class in all.
    for parent in (root, os.path.join(root, "labels")):
        for split in filter(split_word_in, view.listing(parent).folders):
            folders += [os.path.join(parent, split), os.path.join(parent, split, "labels")]
    paths = (os.path.join(folder, name) for folder in dict.fromkeys(folders) for name in NAME_FILES)
    return list(filter(view.is_file, paths))


def _are_renumbered(names: Names, others: Names) -> bool:
    ids = {name: number for number, name in enumerate(others)}
    return any(ids.get(name, number) != number for number, name in enumerate(names))


def _inner_manifests(view: DatasetView, image_folders: Iterable[str], root: str) -> list[Manifest]:
    """Find the manifest nearest to each folder of images, other than those in `root` itself."""
    found, seen = [], {root}
    for folder in image_folders:
        top = root if is_under(folder, root) else root_above_images(view, folder)
        while folder not in seen and is_under(folder, top):
            seen.add(folder)
            if manifests := manifests_in(view, folder):
                found.append(manifests[0])
                break
            folder = os.path.dirname(folder)
    return found
