"""From a COCO document to images, classes and boxes."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds
from yolo_data.reading.discovery.image_lists import distinct_images
from yolo_data.reading.formats.coco.document import Category, Document
from yolo_data.reading.formats.coco.labels import AnnotationReader
from yolo_data.reading.formats.coco.repeats import repeated_objects
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.source import Listing


def listed_split(
    document: Document,
    train: dict[str, Category],
    locate: Callable[[list[str]], list[str]],
    task: str,
) -> Listing:
    """List a split, whose classes start with `train`'s categories. `locate` finds its images."""
    classes = {key: category for key, category in train.items() if not category.is_parent}
    names, class_of_key, notes = _matched_classes(document, classes)
    paths = locate([image["file_name"] for image in document.images.values()])
    images, repeats = distinct_images(paths, document.path)
    path_of_key = dict(zip(document.images, paths))
    entry_of_path = dict(zip(reversed(paths), reversed(document.images.values())))

    table = document.annotations.table()
    rows, edges, left_out = _grouped(document, table, path_of_key, images, class_of_key)
    skeleton = Skeleton.of_lists(category.keypoints for category in classes.values())
    reader = AnnotationReader(document, table, class_of_key, skeleton, task)

    def labels_of(number: int, header: Header) -> ImageLabels:
        own = rows[edges[number] : edges[number + 1]]
        return reader.labels(entry_of_path[images[number]], own, header)

    category_ids: list[Any] = [None] * len(names)
    for key, class_id in class_of_key.items():
        category_ids[class_id] = document.categories[key].id
    ids = CocoIds(document.path, category_ids, [entry_of_path[image]["id"] for image in images])
    files, notes = (document.path,), notes + left_out + repeats
    return Listing(
        images, labels_of, names, files, notes, coco_ids=ids, label_files=files, skeleton=skeleton
    )


def _grouped(
    document: Document,
    table: np.ndarray,
    path_of_key: dict[str, str],
    images: list[str],
    class_of_key: dict[str, int],
) -> tuple[np.ndarray, list[int], list[Note]]:
    """Return rows sorted by image, where each image's begin, and notes on those left out."""
    number_of_path = {path: number for number, path in enumerate(images)}
    keys = list(document.annotations.image_codes)
    numbers = [number_of_path[path_of_key[key]] if key in path_of_key else -1 for key in keys]
    owners = np.array(numbers, np.int64)[table[document.rows, 0].astype(np.int64)]
    rows, repeats = document.rows, []
    if len(images) < len(path_of_key):
        classes = [class_of_key.get(key, -1) for key in document.annotations.category_codes]
        row_classes = np.array(classes, np.int64)[table[rows, 1].astype(np.int64)]
        is_repeat = repeated_objects(table[rows], owners, row_classes)
        repeats = [
            Note(Kind.REPEATED_BOX, document.path, 0, f"annotation {document.annotations.ids[row]}")
            for row in rows[is_repeat]
        ]
        rows, owners = rows[~is_repeat], owners[~is_repeat]
    order = np.argsort(owners, kind="stable")
    rows, edges = rows[order], np.searchsorted(owners[order], range(len(images) + 1))
    details = (
        f"annotation {document.annotations.ids[row]}, image_id {keys[int(table[row, 0])]}"
        for row in rows[: edges[0]]
    )
    strays = [Note(Kind.UNKNOWN_IMAGE, document.path, 0, detail) for detail in details]
    return rows, edges.tolist(), strays + repeats


def _matched_classes(
    document: Document, classes: dict[str, Category]
) -> tuple[tuple[str, ...], dict[str, int], list[Note]]:
    """Match categories by name, and add the new ones that are used. Return all the names too.

    Ids decide only between classes that share a name.
    """
    names = [category.name for category in classes.values()]
    by_both = {
        (key, category.name): number for number, (key, category) in enumerate(classes.items())
    }
    by_name = {name: number for (_, name), number in reversed(by_both.items())}
    class_of_key, notes = {}, []
    for key, category in document.categories.items():
        if category.is_parent and (key, category.name) not in by_both:
            notes.append(Note(Kind.PARENT_CATEGORY, document.path, detail=category.name))
        elif category.name in by_name:
            class_of_key[key] = by_both.get((key, category.name), by_name[category.name])
        elif key in document.annotations.category_codes:
            class_of_key[key] = by_name[category.name] = len(names)
            names.append(category.name)
            notes.append(Note(Kind.NEW_CATEGORY, document.path, detail=category.name))
    return tuple(names), class_of_key, notes
