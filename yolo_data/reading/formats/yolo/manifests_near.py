"""Which of a dataset's manifests and lists of names hold, where it has several."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Iterable, NamedTuple, Sequence

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.folders import is_under, split_listing
from yolo_data.reading.discovery.splits import dataset_around
from yolo_data.reading.formats.signatures import is_manifest
from yolo_data.reading.formats.yolo.label_rows import LabelRules
from yolo_data.reading.formats.yolo.manifest import Manifest
from yolo_data.reading.formats.yolo.names import (
    Names,
    agree,
    agreed_names,
    longest_of,
    name_files_near,
    read_names,
)
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed

FIRST_MANIFESTS = ("data.yaml", "obj.data")  # These come before any labels of another format.
_USUAL_MANIFESTS = (*FIRST_MANIFESTS, "data.yml", "dataset.yaml", "dataset.yml")
_JOIN_REMEDY = "open the datasets one by one and mix() them, which joins classes by name"


class AgreedRules(NamedTuple):
    rules: LabelRules
    files: list[str]  # Those that state them, or agree with them.
    notes: list[Note]


@remembered
def manifests_in(folder: str) -> list[Manifest]:
    """Return the manifests of a usual name, or else those of any name that are its own."""
    names = split_listing(folder)[0]
    usual = [os.path.join(folder, name) for name in _USUAL_MANIFESTS if name in names]
    if usual:
        return list(map(Manifest.read, usual))
    paths = (os.path.join(folder, name) for name in names if name.endswith((".yaml", ".yml")))
    manifests = []
    for path in filter(is_manifest, sorted(paths)):
        with ignoring_bad_input():  # It may be another program's. It is then noted.
            manifest = Manifest.read(path)
            has_names = manifest.label_rules().names
            if manifest.leads_into_its_folder() if manifest.has_splits() else has_names:
                manifests.append(manifest)
    lists = {manifest.path: manifest.label_rules().names or () for manifest in manifests}
    longest_of(lists, "name one of these files as the dataset")
    return sorted(manifests, key=lambda manifest: -len(lists[manifest.path]))


def agreed_rules(
    stated: LabelRules | None, image_folders: Iterable[str], label_folders: Sequence[str], root: str
) -> AgreedRules:
    """Start from the rules of the manifest that was named, if any, and check all others by them."""
    outer = [] if stated else manifests_in(root)[:1]
    inner = _inner_manifests(image_folders, root)
    lists = {manifest.path: manifest.label_rules().names or () for manifest in inner}
    inner_names = longest_of(lists, _JOIN_REMEDY)
    rules = stated or next((manifest.label_rules() for manifest in outer + inner), LabelRules())
    name_files = name_files_near(label_folders, root)
    files = [file for manifest in outer + inner for file in manifest.files()] + name_files
    if not (stated or outer) or not rules.names:
        return AgreedRules(replace(rules, names=inner_names or agreed_names(name_files)), files, [])

    for path, names in lists.items():
        if _are_renumbered(names, rules.names):
            raise DataError(
                f"{path} numbers its classes differently from the dataset that includes it, whose "
                f"names are {listed(rules.names)}. Make the labels agree, or {_JOIN_REMEDY}."
            )
    for path in name_files:
        with ignoring_bad_input():  # The manifest's names make it needless.
            lists[path] = read_names(path)
    differing = [path for path, names in lists.items() if not agree(names, rules.names)]
    notes = [Note(Kind.OTHER_NAMES, path, detail=listed(lists[path])) for path in differing]
    return AgreedRules(rules, files, notes)


def _are_renumbered(names: Names, others: Names) -> bool:
    ids = {name: number for number, name in enumerate(others)}
    return any(ids.get(name, number) != number for number, name in enumerate(names))


def _inner_manifests(image_folders: Iterable[str], root: str) -> list[Manifest]:
    """Find the manifest nearest to each folder of images, other than those in `root` itself."""
    found, seen = {}, {root}
    for folder in image_folders:
        top = root if is_under(folder, root) else dataset_around(folder)
        while folder not in seen and is_under(folder, top):
            seen.add(folder)
            if manifests := manifests_in(folder):
                found[manifests[0].path] = manifests[0]
                break
            folder = os.path.dirname(folder)
    return list(found.values())
