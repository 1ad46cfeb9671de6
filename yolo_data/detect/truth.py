"""A split's true boxes: from its COCO annotation file if it has one, else from the index."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.config import (
    Settings,
)
from yolo_data.errors import DataError, warn
from yolo_data.graphcore.class_names import class_names, read_class_file
from yolo_data.index import Index
from yolo_data.index.boxes import numbers
from yolo_data.index.formats.coco.annotations import CROWD, key_of
from yolo_data.index.formats.coco.document import Document, read_document
from yolo_data.index.reader import CocoIds
from yolo_data.support import limits
from yolo_data.support.textfiles import parse_json, read_text


@dataclass(frozen=True, eq=False)
class Truth:
    origin: str  # What was read, for messages.
    names: Sequence[str]
    image_ids: Sequence[Any]  # What a results file calls each image of the index.
    category_ids: Sequence[Any] | None  # And each class. Without them, a class is its number.
    images: np.ndarray  # (M,) int64, each box's place in the index
    classes: np.ndarray  # (M,) int64, from 0
    xywh: np.ndarray  # (M, 4) float64, top left corner and size in original pixels
    areas: np.ndarray  # (M,) float64. An annotation file gives the mask's, which COCO sorts by.
    is_crowd: np.ndarray  # (M,) bool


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
    class_file = read_class_file(settings)
    has_ids = class_file.names == tuple(names) and 0 < len(names) == len(class_file.category_ids)
    return Truth(
        index.origin,
        names,
        _ids_from_paths([index.path(number) for number in range(len(index))]),
        list(map(_number_or_text, class_file.category_ids)) if has_ids else None,
        images,
        index.box_rows[:, 0].astype(np.int64),
        boxes,
        boxes[:, 2] * boxes[:, 3],
        np.zeros(len(boxes), bool),
    )


def _from_document(document: Document, ids: CocoIds, names: Sequence[str]) -> Truth:
    annotations = document.annotations
    table = np.array(annotations.values).reshape(-1, 7)[document.rows]
    image_of = _numbered(ids.image_ids, {k: v["file_name"] for k, v in document.images.items()})
    class_of = _numbered(ids.category_ids, {k: v.name for k, v in document.categories.items()})
    images, classes = (
        np.array([found.get(key, -1) for key in keys], np.int64)[table[:, column].astype(np.int64)]
        for column, (found, keys) in enumerate(
            [(image_of, annotations.image_codes), (class_of, annotations.category_codes)]
        )
    )
    xywh, stated = table[:, 3:], _stated_areas(document.path)
    areas = np.where(np.nan_to_num(stated) > 0, stated, np.abs(xywh[:, 2] * xywh[:, 3]))
    is_used = (images >= 0) & (classes >= 0) & ~np.isnan(xywh[:, 0])
    columns = (column[is_used] for column in (images, classes, xywh, areas, table[:, 2] == CROWD))
    return Truth(document.path, names, ids.image_ids, ids.category_ids, *columns)


def _numbered(ids: Sequence[Any], name_of_key: dict[str, str]) -> dict[str, int]:
    """Give each key its place in `ids`. As in the index, one that repeats a name shares a place."""
    places = {key_of(item): place for place, item in enumerate(ids) if item is not None}
    by_name = {name_of_key[key]: place for key, place in places.items() if key in name_of_key}
    return {**{key: by_name.get(name, -1) for key, name in name_of_key.items()}, **places}


def _stated_areas(path: str) -> np.ndarray:
    def area_of(item: dict[str, Any]) -> Any:
        is_annotation = "image_id" in item and "file_name" not in item
        return (numbers([item.get("area")]) or [0.0])[0] if is_annotation else item

    content = parse_json(read_text(path, limits.JSON_BYTES), path, area_of)
    return np.array(content.get("annotations") or [], np.float64)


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
