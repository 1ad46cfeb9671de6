"""From a parsed COCO file to the images, classes and labels of a split."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import CocoIds
from yolo_data.reading.builder import Schema
from yolo_data.reading.discovery.image_lists import distinct_images
from yolo_data.reading.formats.coco.document import (
    CATEGORY,
    CROWD,
    IGNORED,
    IMAGE,
    MISCOUNTED,
    PLAIN,
    ROTATED,
    STATUS,
    UNKNOWN_MODE,
    WH,
    XYWH,
    Category,
    Document,
    repeated_objects,
)
from yolo_data.reading.labels.image_labels import GeometryEntry, ImageLabels, ShapeDigest
from yolo_data.reading.labels.object_geometry import ObjectGeometry
from yolo_data.reading.scan import Listing, LooseImages
from yolo_data.storage.files import Storage

_FAULTS = {MISCOUNTED: Kind.BBOX_COUNT, UNKNOWN_MODE: Kind.BBOX_MODE}


def listed_split(
    storage: Storage,
    document: Document,
    train: dict[str, Category],
    locate: Callable[[list[str]], list[str]],
    task: str,
) -> Listing:
    """List a split, whose classes start with `train`'s categories. `locate` finds its images."""
    classes = {key: category for key, category in train.items() if not category.is_parent}
    names, class_of_key, class_notes = _match_classes(document, classes)
    paths = locate([image["file_name"] for image in document.images.values()])
    images, repeats = distinct_images(paths, document.path)
    first_entry_of_path = dict(zip(reversed(paths), reversed(document.images.values())))
    entries = [first_entry_of_path[image] for image in images]
    number_of_path = {path: number for number, path in enumerate(images)}
    image_of_key = {key: number_of_path[path] for key, path in zip(document.images, paths)}

    skeleton = Skeleton.of_lists(category.keypoints for category in classes.values())
    converter = _Converter(document, class_of_key, skeleton, task)
    rows, offsets, left_out = converter.group_by_image(image_of_key, len(images))

    def labels_of(number: int, header: Header) -> ImageLabels:
        image_rows = rows[offsets[number] : offsets[number + 1]]
        return converter.labels_of(entries[number], image_rows, header)

    category_ids: list[Any] = [None] * len(names)
    for key, class_id in class_of_key.items():
        category_ids[class_id] = document.categories[key].id
    ids = CocoIds(document.path, category_ids, [entry["id"] for entry in entries])
    reader = LooseImages(storage, images, labels_of, Schema(names, skeleton=skeleton), ids)
    files = (document.path,)
    return Listing(reader, files, files, notes=class_notes + left_out + repeats)


class _MatchedClasses(NamedTuple):
    names: tuple[str, ...]
    class_of_key: dict[str, int]  # For the categories of the split that are classes.
    notes: list[Note]


def _match_classes(document: Document, classes: dict[str, Category]) -> _MatchedClasses:
    """Match a split's categories to `classes` by name, and add the new ones that it uses.

    Ids decide only between classes that share a name.
    """
    names = [category.name for category in classes.values()]
    by_both = {key_and_name: number for number, key_and_name in enumerate(zip(classes, names))}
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
    return _MatchedClasses(tuple(names), class_of_key, notes)


class _Detail(NamedTuple):
    """Names an annotation in a note. Few are noted, so the text is not made before it is needed."""

    annotation_id: Any
    xywh: Sequence[float]

    def __str__(self) -> str:
        return f"annotation {self.annotation_id}, bbox {self.xywh}"


class _Converter:
    """Turns rows of a document's table into labels."""

    def __init__(
        self, document: Document, class_of_key: Mapping[str, int], skeleton: Skeleton, task: str
    ) -> None:
        self._document, self._annotations = document, document.annotations
        self._class_of_key, self._skeleton, self._task = class_of_key, skeleton, task
        self._table = table = document.annotations.table()
        self._category_keys = list(document.annotations.category_codes)
        class_of_code = np.array([class_of_key.get(key, -1) for key in self._category_keys], int)
        self._classes = class_of_code[table[:, CATEGORY].astype(int)]
        is_plain = (self._classes >= 0) & (table[:, STATUS] == PLAIN)
        is_plain &= table[:, WH].max(axis=1) > 1  # A smaller box may be in fractions.
        is_plain[list(document.annotations.difficult)] = False
        # A row that needs a closer look gets NaNs, which `add_if_clean` never takes.
        boxes = np.column_stack([self._classes, table[:, XYWH]])
        self._plain_boxes = np.where(is_plain[:, None], boxes, np.nan)

    def group_by_image(
        self, image_of_key: Mapping[str, int], image_count: int
    ) -> tuple[np.ndarray, list[int], list[Note]]:
        """Return rows sorted by image, where each image's begin, and notes on those left out."""
        path, rows, ids = self._document.path, self._document.rows, self._annotations.ids
        keys = list(self._annotations.image_codes)
        image_of_code = np.array([image_of_key.get(key, -1) for key in keys], np.int64)
        images = image_of_code[self._table[rows, IMAGE].astype(np.int64)]
        repeats = []
        if image_count < len(image_of_key):
            is_repeat = repeated_objects(self._table[rows], images, self._classes[rows])
            for row in rows[is_repeat]:
                repeats.append(Note(Kind.REPEATED_BOX, path, 0, f"annotation {ids[row]}"))
            rows, images = rows[~is_repeat], images[~is_repeat]
        order = np.argsort(images, kind="stable")
        rows, offsets = rows[order], np.searchsorted(images[order], range(image_count + 1))
        strays = []
        for row in rows[: offsets[0]]:
            detail = f"annotation {ids[row]}, image_id {keys[int(self._table[row, IMAGE])]}"
            strays.append(Note(Kind.UNKNOWN_IMAGE, path, 0, detail))
        return rows, offsets.tolist(), strays + repeats

    def labels_of(self, entry: Mapping[str, Any], rows: np.ndarray, header: Header) -> ImageLabels:
        """`entry` is an image's object in the file, and `rows` are its annotations."""
        labels, width, height = ImageLabels(self._document.path), header.width, header.height
        labels.set_image(header, (entry.get("width"), entry.get("height")), entry["file_name"])
        boxes = [
            (class_id, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
            for class_id, x, y, w, h in self._plain_boxes.take(rows, axis=0).tolist()
        ]
        if labels.notes or not labels.add_if_clean(boxes):
            for row, values in zip(rows.tolist(), self._table[rows].tolist()):
                self._add(labels, row, values)
        elif self._task:
            geometries: Any = [self._annotations.geometries[row] for row in rows.tolist()]
            are_lone_outlines = set(map(type, geometries)) == {bytes} and all(geometries)
            if are_lone_outlines and self._task != "pose":
                labels.outlines = geometries
            else:
                labels.geometries = dict(enumerate(map(self._geometry_entry, rows.tolist())))
        return labels

    def _add(self, labels: ImageLabels, row: int, values: list[Any]) -> None:
        _, category, status, digest, *xywh = values
        key, annotation_id = self._category_keys[int(category)], self._annotations.ids[row]
        detail = _Detail(annotation_id, xywh)
        if key not in self._document.categories:
            labels.note(Kind.BAD_CLASS, 0, f"annotation {annotation_id}, category_id {key}")
        elif status == CROWD or key not in self._class_of_key:
            faults = self._geometry_entry(row).geometry.faults if self._task == "segment" else ()
            if Kind.CROWD_MASK in faults:
                labels.note(Kind.CROWD_MASK, 0, detail)
        elif math.isnan(xywh[0]):
            labels.note(_FAULTS.get(status, Kind.NOT_NUMBERS), 0, f"annotation {annotation_id}")
        elif status == IGNORED:
            labels.note(Kind.IGNORED_REGION, 0, detail)
        elif labels.add_pixels(
            self._class_of_key[key], xywh, 0, detail, ShapeDigest(digest) if digest else ()
        ):
            if row in self._annotations.difficult:
                labels.set_last_difficult()
            if self._task:
                labels.set_last_geometry(*self._geometry_entry(row))
            elif status == ROTATED:
                labels.note_last(Kind.ROTATED, 0, detail)

    def _geometry_entry(self, row: int) -> GeometryEntry:
        geometry = self._annotations.geometries[row]
        if isinstance(geometry, bytes):
            geometry = ObjectGeometry(geometry)
        elif geometry.keypoints:  # Each category has its list of names for them.
            key = self._category_keys[int(self._table.item(row, CATEGORY))]
            names = self._document.categories[key].keypoints
            if names != self._skeleton.names:
                geometry = geometry._replace(keypoints=()).with_keypoints(geometry.keypoints, names)
        return GeometryEntry(geometry, 0, f"annotation {self._annotations.ids[row]}")
