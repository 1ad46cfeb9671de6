"""A split's true boxes: from its COCO annotation file if it has one, else from the index."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError, warn
from yolo_data.graphcore.class_names import class_names, read_class_file
from yolo_data.index import Index
from yolo_data.index.formats.coco import Document, TrueBoxes, key_of, read_document, true_boxes
from yolo_data.index.reader import CocoIds


@dataclass(frozen=True, eq=False)
class Truth:
    origin: str  # What was read, for messages.
    names: Sequence[str]
    image_ids: Sequence[Any]  # What a results file calls each image of the index.
    category_ids: Sequence[Any] | None  # And each class. Without them, a class is its number.
    boxes: TrueBoxes


def read_truth(index: Index, root: Path, settings: Settings) -> Truth:
    names = class_names(index, root, settings)
    if index.coco_ids:
        return _from_document(read_document(index.coco_ids.annotation_file), index.coco_ids, names)
    file = root / "annotations" / settings.dataset.test.annotation  # Graphcore's layout.
    if file.is_file():
        try:
            document = read_document(str(file))
            ids = CocoIds(
                document.path,
                _categories_in(document, index, names, settings),
                _images_in(document, index),
            )
            return _from_document(document, ids, names)
        except DataError as error:
            warn(f"{error} The split's own labels are the truth instead.")
    return _from_index(index, names, settings)


def _from_index(index: Index, names: Sequence[str], settings: Settings) -> Truth:
    images = np.repeat(np.arange(len(index)), np.diff(index.box_offsets))
    boxes = index.box_rows[:, 1:].astype(np.float64) * np.tile(index.image_wh[images], 2)
    boxes[:, :2] -= boxes[:, 2:] / 2
    classes = index.box_rows[:, 0].astype(np.int64)
    class_file = read_class_file(settings)
    has_ids = class_file.names == tuple(names) and 0 < len(names) == len(class_file.category_ids)
    return Truth(
        index.origin,
        names,
        _ids_from_paths([index.path(number) for number in range(len(index))]),
        list(map(_number_or_text, class_file.category_ids)) if has_ids else None,
        TrueBoxes(images, classes, boxes, boxes[:, 2] * boxes[:, 3], np.zeros(len(boxes), bool)),
    )


def _from_document(document: Document, ids: CocoIds, names: Sequence[str]) -> Truth:
    return Truth(document.path, names, ids.image_ids, ids.category_ids, true_boxes(document, ids))


def _images_in(document: Document, index: Index) -> list[Any]:
    """Find each image by its file's name, or else by that name as a number."""
    by_stem = {_stem(image["file_name"]): image for image in document.images.values()}
    paths = [index.path(number) for number in range(len(index))]
    found = [
        by_stem.get(stem) or document.images.get(key_of(_number_or_text(stem)))
        for stem in map(_stem, paths)
    ]
    if None in found:
        raise DataError(f"{document.path} does not list {paths[found.index(None)]}.")
    ids = [image["id"] for image in filter(None, found)]
    if len(set(map(key_of, ids))) < len(ids):
        raise DataError(f"Images that share a name cannot be told apart in {document.path}.")
    return ids


def _categories_in(
    document: Document, index: Index, names: Sequence[str], settings: Settings
) -> list[Any]:
    """Find each class by its name, or else by `coco_91_class`."""
    by_name = {category.name: category.id for category in document.categories.values()}
    if names and all(name in by_name for name in names):
        return [by_name[name] for name in names]
    keys = read_class_file(settings).category_ids
    used = np.unique(index.box_rows[:, 0]).astype(int).tolist()
    for class_id in used or [0]:
        if class_id >= len(keys) or keys[class_id] not in document.categories:
            raise DataError(
                f"'coco_91_class' in {settings.model.class_name_path} does not give class "
                f"{class_id} a category of {document.path}."
            )
    return [document.categories[key].id if key in document.categories else None for key in keys]


def _ids_from_paths(paths: list[str]) -> Sequence[Any]:
    """Use the shortest form that tells the images apart: numbers as in COCO, stems, or paths."""
    stems = list(map(_stem, paths))
    ids = list(map(int, stems)) if all(map(str.isdecimal, stems)) else stems
    if len(set(ids)) == len(paths):
        return ids
    top = os.path.commonpath(paths)
    return [os.path.relpath(path, top) for path in paths]


def _stem(path: str) -> str:
    return Path(path.replace("\\", "/")).stem


def _number_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text
