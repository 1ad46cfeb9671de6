"""Working out, from what the user named, which format it has and where a split is."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from yolo_data.config import DatasetSettings
from yolo_data.errors import DataError
from yolo_data.index.formats import coco, voc, yolo
from yolo_data.index.layout.folders import is_image_name, names_in, split_listing
from yolo_data.index.layout.splits import dataset_root, split_of, split_places
from yolo_data.index.reader import Source

_MAX_DEPTH, _MAX_FOLDERS = 4, 300  # Every known layout shows its format well within these.
_TITLES = {"coco": "COCO JSON", "voc": "Pascal VOC", "yolo": "YOLO labels"}


class _FolderContents(NamedTuple):
    examples: dict[str, str]  # A file of each format that was seen.
    coco_files: list[str]
    folders: list[str]
    image_folders: list[str]


def find_source(data: str, split: str, dataset: DatasetSettings) -> Source:
    """Interpret the absolute path `data`."""
    if os.path.isdir(data):
        return _in_folder(data, split, dataset, dataset.name)
    if not os.path.isfile(data):
        raise DataError(f"The dataset {data} does not exist.")
    if is_image_name(data):
        raise DataError(f"{data} is one image. Name its folder, or a list of images.")
    if data.lower().endswith(".json"):
        return coco.in_file(data)
    if data.lower().endswith(".xml") or voc.is_image_set(data):
        return voc.in_file(data)
    return yolo.in_file(data, split)


def _in_folder(folder: str, split: str, dataset: DatasetSettings, inner_name: str) -> Source:
    list_name = {"train": dataset.train.file, "val": dataset.test.file}.get(
        split_of(split) or "", ""
    )
    chosen = dataset.format
    if chosen in ("auto", "yolo") and (named := yolo.named_by_a_file(folder, split, list_name)):
        return named
    inner = os.path.join(folder, inner_name)
    if inner_name and os.path.isdir(inner) and not _is_a_dataset(folder):
        return _in_folder(inner, split, dataset, "")

    contents = _folder_contents(folder)
    if not contents.coco_files and (wrapped := _wrapped_dataset(folder, contents)):
        return _in_folder(wrapped, split, dataset, "")
    if chosen == "auto" and len(contents.examples) > 1:
        found = " and ".join(
            f"{_TITLES[name]} ({file})" for name, file in contents.examples.items()
        )
        raise DataError(
            f"{folder} holds {found}. Choose with the config key dataset.format "
            f"({' or '.join(contents.examples)}), or name an annotation file or a data.yaml."
        )
    chosen = next(iter(contents.examples), "yolo") if chosen == "auto" else chosen
    if chosen == "coco":
        return coco.in_folder(folder, contents.coco_files, split, dataset.test.annotation)
    if chosen == "voc":
        return voc.in_folder(folder, contents.folders, split, list_name)
    return yolo.in_folder(folder, split)


def _is_a_dataset(folder: str) -> bool:
    return bool(split_places(folder)) or "images" in map(str.lower, names_in(folder))


def _wrapped_dataset(folder: str, contents: _FolderContents) -> str | None:
    """Find the dataset in a folder that only wraps it, whose splits would otherwise be merged."""
    if _is_a_dataset(folder):
        return None
    files, folders = split_listing(folder)
    if len(folders) == 1 and all(name.lower().startswith(("readme", "license")) for name in files):
        only = os.path.join(folder, folders[0])
        return None if os.path.islink(only) else only  # A link may lead round in a circle.
    roots = {dataset_root(path) for path in contents.folders if split_of(os.path.basename(path))}
    roots.update(filter(yolo.has_manifest, contents.folders))
    inner = sorted(root for root in roots if root.startswith(folder + os.sep))
    owners = {
        next((root for root in inner if f"{images}{os.sep}".startswith(root + os.sep)), "")
        for images in contents.image_folders
    }
    if "" in owners or not owners:
        return None
    if len(owners) > 1:
        raise DataError(f"{folder} holds several datasets: {', '.join(sorted(owners))}. Name one.")
    return owners.pop()


def _folder_contents(top: str) -> _FolderContents:
    """Look through the upper folders. A label file is one that has the name of an image."""
    files: dict[str, dict[str, str]] = defaultdict(dict)  # The folder of each stem, by suffix.
    json_files, image_folders = [], []
    folders: list[str] = []
    waiting = deque([(top, 0)])
    while waiting and len(folders) < _MAX_FOLDERS:
        folder, depth = waiting.popleft()
        folders.append(folder)
        names, inner = split_listing(folder)
        image_folders += [folder] * any(map(is_image_name, names))
        for name in names:
            stem, _, suffix = name.rpartition(".")
            files[suffix][stem] = folder
            if suffix in ("json", "JSON"):
                json_files.append(os.path.join(folder, name))
        waiting += [
            (os.path.join(folder, name), depth + 1) for name in sorted(inner) if depth < _MAX_DEPTH
        ]

    image_stems = {
        stem for suffix in files if is_image_name(f".{suffix}") for stem in files[suffix]
    }
    coco_files = coco.annotation_files(
        path for path in json_files if Path(path).stem not in image_stems
    )
    examples = {"coco": coco_files[0]} if coco_files else {}
    for name, suffix in (("voc", "xml"), ("voc", "XML"), ("yolo", "txt"), ("yolo", "TXT")):
        if stem := min(image_stems.intersection(files[suffix]), default=""):
            examples[name] = os.path.join(files[suffix][stem], f"{stem}.{suffix}")
    return _FolderContents(examples, coco_files, folders, image_folders)
