"""A split's true boxes: from its COCO annotation file if it has one, else from the index."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from yolo_data.config import Settings
from yolo_data.errors import DataError, StorageError, warn
from yolo_data.graphcore.class_names import class_names, read_class_file
from yolo_data.index import Index
from yolo_data.index.formats.coco import Document, TrueBoxes, key_of, read_document, true_boxes
from yolo_data.index.headers import Header
from yolo_data.index.parts import NO_CLASS, Part
from yolo_data.index.source import CocoIds
from yolo_data.storage.files import is_file


@dataclass(frozen=True, eq=False)
class Truth:
    origin: str  # What was read, for messages.
    names: Sequence[str]
    image_ids: Sequence[Any]  # What a results file calls each image of the index.
    category_ids: Sequence[Any] | None  # And each class. Without them, a class is its number.
    boxes: TrueBoxes
    image_wh: np.ndarray


def read_truth(index: Index, settings: Settings) -> Truth:
    names = class_names(index, settings)
    documented, boxes = [], []
    for number, part in enumerate(index.parts):
        images = np.flatnonzero(index.part_ids == number)
        found = _document_of(part, index, images, names, settings) if len(images) else None
        documented.append(found)
        boxes.append(
            _in_document(*found, part, index, images) if found else _in_index(index, images)
        )
    joined = TrueBoxes(*map(np.concatenate, zip(*boxes)))
    if len(documented) == 1 and documented[0]:
        _, ids = documented[0]
        category_ids = ids.category_ids
        if not index.parts[0].has_classes_of(index.names):
            category_ids = index.parts[0].ids_by_class(category_ids, len(names))
        return Truth(
            ids.annotation_file, names, ids.image_ids, category_ids, joined, index.image_wh
        )
    image_ids = _ids_from_paths(index.paths())
    return Truth(
        index.origin, names, image_ids, _usual_ids(names, settings), joined, index.image_wh
    )


def _document_of(
    part: Part, index: Index, images: np.ndarray, names: Sequence[str], settings: Settings
) -> tuple[Document, CocoIds] | None:
    """Return a part's annotation file, with the ids of `images` and of its classes as read."""
    if ids := part.coco_ids:
        image_ids = [ids.image_ids[row] for row in index.part_rows[images]]
        return read_document(ids.annotation_file), ids._replace(image_ids=image_ids)
    # Graphcore's layout.
    file = os.path.join(part.root, "annotations", settings.dataset.test.annotation)
    if not (part.root and is_file(file)) or settings.dataset.val_fraction:
        return None
    if settings.dataset.task == "pose" and not settings.dataset.given("test.annotation"):
        return None
    try:
        document, is_as_read = read_document(file), part.has_classes_of(index.names)
        used = np.flatnonzero(np.isin(part.class_of, _in_index(index, images).classes)).tolist()
        categories = _categories_in(document, used, names if is_as_read else part.names, settings)
        image_ids = _images_in(document, [index.path(image) for image in images])
    except StorageError:
        raise
    except DataError as error:
        warn(f"{error} The split's own labels are the truth instead.")
        return None
    return document, CocoIds(document.path, categories, image_ids)


def _in_document(
    document: Document, ids: CocoIds, part: Part, index: Index, images: np.ndarray
) -> TrueBoxes:
    headers = np.column_stack([index.image_wh, index.orientations])[images].tolist()
    turned = {place: Header(*header) for place, header in enumerate(headers) if header[2] != 1}
    boxes = true_boxes(document, ids, turned, index.geometry.skeleton if index.geometry else None)
    boxes = boxes._replace(images=images[boxes.images])
    if part.has_classes_of(index.names):
        return boxes  # The file may know of more classes than the labels do.
    class_of = np.array([*part.class_of, *[NO_CLASS] * len(ids.category_ids)])
    boxes = boxes._replace(classes=class_of[boxes.classes])
    return TrueBoxes(*(column[boxes.classes != NO_CLASS] for column in boxes))


def _in_index(index: Index, images: np.ndarray) -> TrueBoxes:
    owners = index.box_images()
    is_own = np.isin(owners, images)
    rows, owners = index.box_rows[is_own].astype(np.float64), owners[is_own]
    xywh = rows[:, 1:] * np.tile(index.image_wh[owners], 2)
    xywh[:, :2] -= xywh[:, 2:] / 2
    classes, areas = rows[:, 0].astype(np.int64), xywh[:, 2] * xywh[:, 3]
    shapes = np.full(len(rows), None)
    if geometry := index.geometry:
        for place, (row, wh) in enumerate(
            zip(np.flatnonzero(is_own).tolist(), index.image_wh[owners])
        ):
            shapes[place] = {
                "segmentation": [(each * wh).ravel().tolist() for each in geometry.polygons(row)],
                "keypoints": (geometry.keypoints[row] * [*wh, 1]).ravel().tolist(),
                "lacks_area": True,
            }
    return TrueBoxes(owners, classes, xywh, areas, np.zeros(len(rows), bool), shapes)


def _usual_ids(names: Sequence[str], settings: Settings) -> list[Any] | None:
    """Give COCO's classes their category ids, so that a results file can be submitted."""
    class_file = read_class_file(settings)
    has_ids = class_file.names == tuple(names) and 0 < len(names) == len(class_file.category_ids)
    return list(map(_number_or_text, class_file.category_ids)) if has_ids else None


def _images_in(document: Document, paths: list[str]) -> list[Any]:
    """Find each image by its file's name, or else by that name as a number."""
    by_stem = {_stem(image["file_name"]): image for image in document.images.values()}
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
    document: Document, used: list[int], names: Sequence[str], settings: Settings
) -> list[Any]:
    """Find each class by its name, or else by `coco_91_class`."""
    by_name = {category.name: category.id for category in document.categories.values()}
    if names and all(name in by_name for name in names):
        return [by_name[name] for name in names]
    keys = read_class_file(settings).category_ids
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
    if len(set(paths)) < len(paths):  # A mix may hold an image twice.
        return range(len(paths))
    top = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  They may be URLs.
    return [path[top:] for path in paths]


def _stem(path: str) -> str:
    return Path(path.replace("\\", "/")).stem


def _number_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text
