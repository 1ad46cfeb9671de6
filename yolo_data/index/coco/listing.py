"""From a COCO document to images, classes and boxes."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

from yolo_data.index.boxes import ImageLabels, numbers
from yolo_data.index.coco.document import Annotation, Category, Document
from yolo_data.index.headers import Header
from yolo_data.index.image_lists import distinct_images
from yolo_data.index.notes import Kind, Note
from yolo_data.index.reader import CocoIds, Listing
from yolo_data.index.written_paths import located_images


def listing_of(document: Document, train: dict[str, Category], homes: Sequence[str]) -> Listing:
    """List a split, with the classes of the `train` categories and images under one of `homes`."""
    classes = {key: category for key, category in train.items() if not category.is_parent}
    class_of_key, notes = _matched_classes(document, classes)
    paths = located_images([image["file_name"] for image in document.images.values()], homes)
    images, repeats = distinct_images(paths, document.path)
    path_of_key = dict(zip(document.images, paths))
    entry_of_path = dict(zip(reversed(paths), reversed(document.images.values())))

    by_path: dict[str, list[Annotation]] = defaultdict(list)
    for annotation in document.annotations:
        if annotation.image_key in path_of_key:
            by_path[path_of_key[annotation.image_key]].append(annotation)
        else:
            detail = f"annotation {annotation.id}, image_id {annotation.image_key}"
            notes.append(Note(Kind.UNKNOWN_IMAGE, document.path, detail=detail))

    def labels_of(number: int, header: Header) -> ImageLabels:
        labels, entry = ImageLabels(document.path), entry_of_path[images[number]]
        labels.check_size((entry.get("width"), entry.get("height")), header, entry["file_name"])
        for annotation in by_path.get(images[number], ()):
            key, bbox = annotation.category_key, annotation.bbox
            xywh = numbers(bbox) if isinstance(bbox, list) and len(bbox) == 4 else None
            if key not in document.categories:
                labels.note(Kind.BAD_CLASS, 0, f"annotation {annotation.id}, category_id {key}")
            elif annotation.is_crowd or key not in class_of_key:
                continue
            elif xywh is None:
                labels.note(Kind.NOT_NUMBERS, 0, annotation)
            else:
                labels.add_pixels(class_of_key[key], xywh, header, annotation)
                if annotation.is_rotated:
                    labels.note(Kind.ROTATED, 0, annotation)
        return labels

    category_ids: list[Any] = [None] * len(classes)
    for key, class_id in class_of_key.items():
        category_ids[class_id] = document.categories[key].id
    ids = CocoIds(document.path, category_ids, [entry_of_path[image]["id"] for image in images])
    names = tuple(category.name for category in classes.values())
    return Listing(images, labels_of, names, (document.path,), notes + repeats, coco_ids=ids)


def _matched_classes(
    document: Document, classes: dict[str, Category]
) -> tuple[dict[str, int], list[Note]]:
    """Match categories by name. Ids decide only between classes that share a name."""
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
        else:
            notes.append(Note(Kind.NEW_CATEGORY, document.path, detail=category.name))
    return class_of_key, notes
