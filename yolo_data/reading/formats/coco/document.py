"""Parsing a COCO annotation file, and making labels of its annotations.

Its annotations are kept as rows of one table, since a million small objects are slow to collect.
"""

from __future__ import annotations

import math
import re
from array import array
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.formats.base import Unreadable, why_unreadable
from yolo_data.reading.labels.fields import number_or_zero, numbers
from yolo_data.reading.labels.image_labels import GeometryEntry, ImageLabels, ShapeDigest
from yolo_data.reading.labels.masks import enclosing_box, outline_of
from yolo_data.reading.labels.object_geometry import (
    NO_GEOMETRY,
    ObjectGeometry,
    enclosing_xywh,
    pack_polygon,
    rotated_outline,
)
from yolo_data.storage.files import Storage
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

# The columns of the table: the codes of an annotation's image and category, its status, a digest
# of its shape or 0, and its box in pixels or NaNs.
IMAGE, CATEGORY, STATUS, DIGEST = range(4)
XY, WH, XYWH = slice(4, 6), slice(6, 8), slice(4, 8)
PLAIN, CROWD, IGNORED, ROTATED, MISCOUNTED, UNKNOWN_MODE = range(6)  # The values of STATUS.

PANOPTIC = Unreadable("COCO panoptic JSON", ".json", pattern='"segments_info"')
_POLYGONS = re.compile(r'"segmentation"\s*:\s*\[\s*\[[^]]*\](?:\s*,\s*\[[^]]*\])*\s*\]')
_RARE_KEYS = frozenset(["ignore", "attributes", "bbox_mode", "difficult"])
_BOX_MODES = {"0": "XYXY_ABS", "1": "XYWH_ABS", "4": "XYWHA_ABS"}  # Detectron2's numbers and names.
_FAULTS = {MISCOUNTED: Kind.BBOX_COUNT, UNKNOWN_MODE: Kind.BBOX_MODE}
_TRUE_VALUES = (1, "1", "true", "True")
_NO_BOX = [math.nan] * 4
_SAME_OBJECT_IOU = 0.5  # At which a detection, too, counts as the same object.


class Category(NamedTuple):
    id: Any
    name: str
    is_parent: bool  # Roboflow adds one category that only stands above the others.
    keypoints: tuple[str, ...]  # Their names.


@dataclass(frozen=True)
class Document:
    path: str
    images: dict[str, dict[str, Any]]  # Their entries, by `key_of` their ids.
    annotations: Annotations  # Each JSON object that looks like one, wherever it stands.
    rows: np.ndarray  # (M,) int64, the rows in `annotations` of the file's list of them
    categories: dict[str, Category]  # By key, in the order of their ids.


def read_document(path: str, with_shapes: bool = False, storage: Storage | None = None) -> Document:
    """Parse a file. Its outlines and keypoints are kept only `with_shapes`."""
    text = (storage or Storage()).read_text(path, limits.JSON_BYTES)
    content, annotations = _parse(text, path, with_shapes)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DataError(f"{path} is not a COCO annotation file: it has no list of 'images'.")
    rows = content.get("annotations") or []
    first = rows[0] if isinstance(rows, list) and rows else None
    if isinstance(first, dict) and "segments_info" in first:
        raise DataError(why_unreadable(PANOPTIC.title, [path]))
    if not isinstance(rows, list) or set(map(type, rows)) - {_Row}:
        raise DataError(f"{path}: 'annotations' should be a list of objects with an image_id.")
    for image in content["images"]:
        if isinstance(image, dict) and "file_name" not in image:
            image["file_name"] = _path_in_url(image)
    images = _entries_by_key(path, content, "images", "file_name")
    categories = _categories(path, content, uses_zero="0" in annotations.category_codes)
    return Document(path, images, annotations, np.array(rows, np.int64), categories)


def key_of(identifier: Any) -> str:
    """Make 7, 7.0 and "7" the same id."""
    if type(identifier) is float and identifier.is_integer():
        return str(int(identifier))
    return str(identifier)


def in_order_of_ids(keys: list[str]) -> list[str]:
    """Sort the keys of categories into the order of their classes."""
    are_numbers = all(re.fullmatch(r"-?\d+", key) for key in keys)
    return sorted(keys, key=float) if are_numbers else sorted(keys)


def is_annotation(item: dict[str, Any]) -> bool:
    return "image_id" in item and "file_name" not in item and "segments_info" not in item


def are_regions(table: np.ndarray) -> np.ndarray:
    """Say of each row whether it is a crowd or is to be ignored."""
    return np.isin(table[:, STATUS], (CROWD, IGNORED))


class _Row(int):
    """What stands for an annotation in the parsed JSON: its row in the table."""

    __slots__ = ()


class Annotations:
    """Takes the annotations out of a file while it is parsed, as the JSON parser's object hook."""

    def __init__(self) -> None:
        self.ids: list[Any] = []
        self.image_codes: dict[str, int] = {}  # By key, numbered as they are met.
        self.category_codes: dict[str, int] = {}
        self.lacks_a_bbox = False
        self.difficult: set[int] = set()  # Rows. Conversions of VOC and DOTA keep that key.
        # A lone outline is kept as bytes, since the garbage collector is slow on a million tuples.
        self.geometries: list[ObjectGeometry | bytes] = []
        self._values = array("d")

    def table(self) -> np.ndarray:
        """Return a new (N, 8) float64 array with a row for each annotation."""
        return np.array(self._values).reshape(-1, 8)

    def collect(self, item: dict[str, Any]) -> Any:
        """Replace an annotation by the number of its row, and return any other object as it is."""
        if not is_annotation(item):
            return item
        status, bbox = PLAIN, item.get("bbox")
        shape = item.get("segmentation") or item.get("keypoints") or 0
        if not bbox:
            self.lacks_a_bbox = True
            xywh = numbers(enclosing_box(item.get("segmentation")) or _box_around_keypoints(item))
        else:
            xywh = numbers(bbox) if type(bbox) is list else None
        if xywh and (len(xywh) != 4 or not _RARE_KEYS.isdisjoint(item)):
            status, xywh, corners = _parse_unusual_box(item, xywh)
            shape = corners or shape
            if item.get("difficult") in _TRUE_VALUES:
                self.difficult.add(len(self.ids))
        images, categories = self.image_codes, self.category_codes
        self._values.fromlist(
            [
                images.setdefault(key_of(item["image_id"]), len(images)),
                categories.setdefault(key_of(item.get("category_id")), len(categories)),
                CROWD if item.get("iscrowd", 0) in _TRUE_VALUES else status,
                hash(shape if type(shape) is int else repr(shape)),
                *(xywh or _NO_BOX),
            ]
        )
        self.ids.append(item.get("id"))
        return _Row(len(self.ids) - 1)

    def collect_with_shapes(self, item: dict[str, Any]) -> Any:
        """Keep an annotation's outline and keypoints, and then `collect` it."""
        if not is_annotation(item):
            return item
        polygons: Any = item.get("segmentation")
        is_usual = type(polygons) is list and len(polygons) == 1 and "keypoints" not in item
        outline = pack_polygon(polygons[0]) if is_usual else b""
        if outline:
            self.geometries.append(outline)
        else:
            geometry = _parse_geometry(item)
            outline = geometry.outline
            has_more = geometry.keypoints or geometry.faults or geometry.is_oriented
            self.geometries.append(geometry if has_more else outline)
        if polygons and outline and item.get("bbox"):
            item["segmentation"] = hash(outline)  # A quicker digest than that of the list.
        return self.collect(item)


def _parse(text: str, path: str, with_shapes: bool) -> tuple[Any, Annotations]:
    annotations = Annotations()
    if with_shapes:
        return parse_json(text, path, annotations.collect_with_shapes), annotations
    # Polygons hold nine in ten of the numbers, so they are parsed only where they are needed.
    with ignoring_bad_input():
        content = parse_json(_POLYGONS.sub(_polygons_as_digest, text), path, annotations.collect)
        if not annotations.lacks_a_bbox:
            return content, annotations
    annotations = Annotations()  # The unchanged text also gives an error its true line and column.
    return parse_json(text, path, annotations.collect), annotations


def _polygons_as_digest(polygons: re.Match[str]) -> str:
    """Keep enough to tell two shapes apart that have one box."""
    return f'"segmentation":{hash(polygons[0])}'


def _parse_geometry(item: dict[str, Any]) -> ObjectGeometry:
    """Read an annotation's shapes. A rotated box serves for an outline where it has none."""
    if item.get("iscrowd", 0) in _TRUE_VALUES:  # The crowds of COCO itself have no attributes.
        return ObjectGeometry(faults=(Kind.CROWD_MASK,)) if "attributes" in item else NO_GEOMETRY
    geometry, bbox = outline_of(item.get("segmentation")), item.get("bbox")
    if not geometry.outline and not _RARE_KEYS.isdisjoint(item) and type(bbox) is list:
        corners = _parse_unusual_box(item, numbers(bbox) or []).corners
        if corners:
            geometry = ObjectGeometry.of_polygons([corners])
        else:
            has_angle = len(bbox) == 5 or "rotation" in str(item.get("attributes"))
            geometry = geometry._replace(is_oriented=has_angle)
    return geometry.with_keypoints(item["keypoints"]) if "keypoints" in item else geometry


def _box_around_keypoints(item: dict[str, Any]) -> Sequence[float]:
    points = NO_GEOMETRY.with_keypoints(item.get("keypoints")).labelled_points
    return enclosing_xywh(points) if points else _NO_BOX


class _ParsedBox(NamedTuple):
    status: int
    xywh: list[float] | None = None
    corners: list[float] | None = None  # Only if it is rotated. `xywh` then encloses them.


def _parse_unusual_box(item: dict[str, Any], values: list[float]) -> _ParsedBox:
    """Read a box that has Detectron2's `bbox_mode`, CVAT's rotation, or the flag `ignore`."""
    mode = key_of(item.get("bbox_mode", 1) if item.get("bbox") else 1).rpartition(".")[2]
    mode = _BOX_MODES.get(mode, mode)
    if mode not in _BOX_MODES.values():
        return _ParsedBox(UNKNOWN_MODE)
    if len(values) != (5 if mode == "XYWHA_ABS" else 4):
        return _ParsedBox(MISCOUNTED)
    x, y, w, h = values[:4]
    attributes = item.get("attributes")
    degrees = number_or_zero(attributes.get("rotation")) if type(attributes) is dict else 0.0
    if mode == "XYXY_ABS":
        w, h = w - x, h - y
    elif mode == "XYWHA_ABS":  # A centre, a size, and an angle anticlockwise.
        x, y, degrees = x - w / 2, y - h / 2, -values[4]
    is_ignored = item.get("ignore", 0) in _TRUE_VALUES
    if not degrees or min(w, h) <= 0:
        return _ParsedBox(IGNORED if is_ignored else PLAIN, [x, y, w, h])
    corners = rotated_outline((x, y, w, h), degrees)
    return _ParsedBox(IGNORED if is_ignored else ROTATED, list(enclosing_xywh(corners)), corners)


def _path_in_url(image: dict[str, Any]) -> str | None:
    """LVIS names its images only by their URLs. These are matched to files, and never fetched."""
    url = image.get("coco_url") or image.get("url") or image.get("flickr_url") or None
    return url.partition("?")[0] if isinstance(url, str) else None


def _entries_by_key(
    path: str, content: dict[str, Any], section: str, name_field: str
) -> dict[str, Any]:
    items = content.get(section) or []
    by_key: dict[str, Any] = {}
    for position, item in enumerate(items if isinstance(items, list) else [items]):
        name = item.get(name_field) if isinstance(item, dict) and "id" in item else None
        if not isinstance(name, (str, int)) or "\0" in str(name):
            raise DataError(f"{path}: {section}[{position}] needs an 'id' and a {name_field!r}.")
        item[name_field] = str(name)
        if by_key.setdefault(key_of(item["id"]), item)[name_field] != item[name_field]:
            raise DataError(
                f"{path}: two {section} have the id {item['id']!r}, so annotations cannot be "
                "matched to them. Give each its own."
            )
    return by_key


def _categories(path: str, content: dict[str, Any], uses_zero: bool) -> dict[str, Category]:
    items = _entries_by_key(path, content, "categories", "name")
    parents = [item.get("supercategory") for key, item in items.items() if key != "0"]
    categories = {}
    for key in in_order_of_ids(list(items)):
        item = items[key]
        is_parent = key == "0" and not uses_zero and item["name"] in parents
        # In COCO itself `person` has the supercategory `person`, and may be a class with the id 0.
        is_parent = is_parent and item.get("supercategory") != item["name"]
        names = item["keypoints"] if isinstance(item.get("keypoints"), list) else ()
        keypoints = tuple(map(str, names))
        categories[key] = Category(item["id"], item["name"].strip(), is_parent, keypoints)
    return categories


def repeated_objects(table: np.ndarray, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Mark the objects that a file holds twice, because it lists their image under several ids.

    `images` and `classes` have a number for each row of `table`, or -1 for none. Two annotations
    of one image entry are never the same object.
    """
    is_repeat, entries = np.zeros(len(table), bool), table[:, IMAGE].astype(np.int64)
    image_of_entry = np.full(entries.max(initial=-1) + 1, -1)
    image_of_entry[entries] = images
    listed, counts = np.unique(image_of_entry[image_of_entry >= 0], return_counts=True)
    rows = np.flatnonzero(np.isin(images, listed[counts > 1]) & (classes >= 0))
    groups: dict[tuple[int, int, bool], dict[int, list[int]]] = {}
    keys = zip(images[rows].tolist(), classes[rows].tolist(), are_regions(table[rows]).tolist())
    for row, key in zip(rows.tolist(), keys):
        groups.setdefault(key, {}).setdefault(entries.item(row), []).append(row)
    for rows_by_entry in groups.values():
        kept, *later_entries = rows_by_entry.values()
        for later in later_entries:
            for kept_row, row in _pair_same_objects(table, kept, later):
                # Of the two, the earlier one stays, unless only the later one has a shape.
                is_richer = table[row, DIGEST] and not table[kept_row, DIGEST]
                is_repeat[kept_row if is_richer else row] = True
            kept = [row for row in kept + later if not is_repeat[row]]
    return is_repeat


def _pair_same_objects(
    table: np.ndarray, kept: list[int], later: list[int]
) -> list[tuple[int, int]]:
    """Pair rows of `kept` with rows of `later`, one to one, and the closest first."""
    corners, sides = table[kept, XY], table[kept, WH]
    candidates = []
    for row in later:
        corner, size = table[row, XY], table[row, WH]
        with np.errstate(all="ignore"):  # A box that is not one gives NaN, which matches nothing.
            overlap = np.minimum(corners + sides, corner + size) - np.maximum(corners, corner)
            shared = overlap.clip(min=0).prod(axis=1)
            ious = shared / (sides.prod(axis=1) + size.prod() - shared)
            positions = np.flatnonzero(ious >= _SAME_OBJECT_IOU).tolist()
        candidates += [(-ious[position], position, row) for position in positions]
    partners: dict[int, int] = {}
    paired = set()
    for _, position, row in sorted(candidates):
        if kept[position] not in partners and row not in paired:
            partners[kept[position]] = row
            paired.add(row)
    return list(partners.items())


class _Detail(NamedTuple):
    """Names an annotation in a note. Few are noted, so the text is not made before it is needed."""

    annotation_id: Any
    xywh: Sequence[float]

    def __str__(self) -> str:
        return f"annotation {self.annotation_id}, bbox {self.xywh}"


class LabelMaker:
    """Turns the rows of a document's table into the labels of its images."""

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
