"""Working out, from what the user named, which format it has and where a split is."""

from __future__ import annotations

import os
from collections import deque
from typing import NamedTuple

from yacs.config import CfgNode

from yolo_data.errors import DataError
from yolo_data.index import coco, voc, yolo
from yolo_data.index.folders import entries_in, is_image_name, names_in
from yolo_data.index.reader import Source
from yolo_data.index.splits import split_of, split_places

_MAX_DEPTH, _MAX_FOLDERS = 4, 300  # Every known layout shows its format well within these.
_TITLES = {"coco": "COCO JSON", "voc": "Pascal VOC", "yolo": "YOLO labels"}


class _Glance(NamedTuple):
    examples: dict[str, str]  # A file of each format that was seen.
    coco_files: list[str]
    folders: list[str]


def find_source(data: str, split: str, dataset: CfgNode) -> Source:
    """Interpret the absolute path `data`, given the `dataset` section of a config."""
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


def _in_folder(folder: str, split: str, dataset: CfgNode, inner_name: str) -> Source:
    list_name = {"train": dataset.train.file, "val": dataset.test.file}.get(
        split_of(split) or "", ""
    )
    chosen = dataset.format
    if chosen in ("auto", "yolo") and (named := yolo.named_by_a_file(folder, split, list_name)):
        return named
    inner = os.path.join(folder, inner_name)
    if inner_name and os.path.isdir(inner) and not _is_a_dataset(folder):
        return _in_folder(inner, split, dataset, "")
    if chosen == "yolo":
        return yolo.in_folder(folder, split)

    glance = _glance(folder)
    if chosen == "auto" and len(glance.examples) > 1:
        found = " and ".join(f"{_TITLES[name]} ({file})" for name, file in glance.examples.items())
        raise DataError(
            f"{folder} holds {found}. Choose with the config key dataset.format "
            f"({' or '.join(glance.examples)}), or name an annotation file or a data.yaml."
        )
    chosen = next(iter(glance.examples), "yolo") if chosen == "auto" else chosen
    if chosen == "coco":
        return coco.in_folder(folder, glance.coco_files, split, dataset.test.annotation)
    if chosen == "voc":
        return voc.in_folder(folder, glance.folders, split, list_name)
    return yolo.in_folder(folder, split)


def _is_a_dataset(folder: str) -> bool:
    return bool(split_places(folder)) or "images" in names_in(folder)


def _glance(top: str) -> _Glance:
    """Look through the upper folders. A label file is one that has the name of an image."""
    stems: dict[str, dict[str, str]] = {".txt": {}, ".xml": {}}
    image_stems, json_files = set(), []
    folders: list[str] = []
    waiting = deque([(top, 0)])
    while waiting and len(folders) < _MAX_FOLDERS:
        folder, depth = waiting.popleft()
        folders.append(folder)
        inner = []
        for entry in entries_in(folder):
            stem, dot, suffix = entry.name.rpartition(".")
            suffix = dot + suffix.lower()
            if entry.is_dir():
                inner.append(entry.path)
            elif suffix == ".json":
                json_files.append((stem, entry.path))
            elif suffix in stems:
                stems[suffix][stem] = entry.path
            elif is_image_name(suffix):
                image_stems.add(stem)
        waiting += [(path, depth + 1) for path in sorted(inner) if depth < _MAX_DEPTH]

    coco_files = coco.annotation_files(path for stem, path in json_files if stem not in image_stems)
    examples = {"coco": coco_files[0]} if coco_files else {}
    for name, suffix in (("voc", ".xml"), ("yolo", ".txt")):
        if labelled := image_stems & stems[suffix].keys():
            examples[name] = stems[suffix][min(labelled)]
    return _Glance(examples, coco_files, folders)
