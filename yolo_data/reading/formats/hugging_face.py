"""Hugging Face's image folders: a `metadata.jsonl` with a line for each image.

A row of Parquet, and the JSON in a shard, have the form of such a line.
"""

from __future__ import annotations

import re
from itertools import repeat
from typing import Any, NamedTuple

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.coco.masks import outline_of
from yolo_data.reading.formats.shapes import ImageEntry, ImageShapes, Shape, ShapeFile, class_name
from yolo_data.reading.labels.coordinates import numbers
from yolo_data.reading.labels.drawn import NO_GEOMETRY
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

SPLIT_HINT = re.compile(r'"split"\s*:\s*"([^"]*)|"file_name"\s*:\s*"([^"]*[/\\])')
CLASS_KEYS = ("category", "categories", "category_id", "label", "labels", "classes")
_BOX_KEYS = ("bbox", "bboxes")
_HOLDER_KEYS = ("objects", "annotations")  # Of a list that may be empty.
_CROWD_KEYS = ("iscrowd", "is_crowd")


class _Object(NamedTuple):
    category: Any
    bbox: Any
    is_crowd: Any
    segmentation: Any
    keypoints: Any


def read_file(path: str, box_format: str, task: str) -> ShapeFile:
    entries = []
    for number, line in enumerate(read_text(path, limits.JSON_BYTES).split("\n"), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        place = f"{path}:{number}"
        row = parse_json(line, place)
        name = row.get("file_name") if isinstance(row, dict) else None
        if not isinstance(name, str) or not name or "\0" in name:
            raise DataError(f"{place}: each line must be an object with a 'file_name'.")
        drawn = shapes_in(row, place, box_format, task, number)
        entries.append(ImageEntry(name, str(row.get("split", "")), drawn))
    return ShapeFile(entries)


def has_objects(row: dict[str, Any]) -> bool:
    """Tell a row with boxes, or with an empty list of them, from one that has other metadata."""
    lists = (row[key] for key in _HOLDER_KEYS if key in row)
    return any(value in (None, {}) or _is_list_of_dicts(value) for value in lists) or any(
        map(_holds_boxes, [row, *row.values()])
    )


def shapes_in(
    row: dict[str, Any], place: str, box_format: str, task: str, line: int = 0
) -> ImageShapes:
    objects, categories = _objects(row, place), row.get("categories")
    if categories and _is_list_of_dicts(categories):  # As in COCO, where ids need not start at 0.
        names = {str(each.get("id")): each.get("name") for each in categories}
        objects = [
            each._replace(category=names.get(str(each.category)))
            if not isinstance(each.category, str)
            else each
            for each in objects
        ]
    shapes = [_shape(each, box_format, task, line) for each in objects]
    if len({shape.detail for shape in shapes}) < len(shapes):  # Two objects may have one box.
        digests = (hash(repr((each.segmentation, each.keypoints))) for each in objects)
        shapes = [shape._replace(outline=[own] * 2) for shape, own in zip(shapes, digests)]
    return ImageShapes(
        (row.get("width"), row.get("height")),
        shapes,
        has_class_ids=not any(isinstance(each.category, str) for each in objects),
    )


def box_key_in(item: dict[str, Any]) -> str:
    return next((key for key in _BOX_KEYS if key in item), "")


def _objects(row: dict[str, Any], place: str) -> list[_Object]:
    """Read parallel lists, or a list of objects."""
    holders = [value for value in [*row.values(), row] if _holds_boxes(value)]
    holders += filter(_is_list_of_dicts, [row.get("annotations")])
    objects: Any = row["objects"] if "objects" in row else next(iter(holders), row)
    if _is_list_of_dicts(objects):
        return list(map(_fields_of, objects))
    if objects is None:
        return []
    if isinstance(objects, dict) and (objects is row or box_key_in(objects) or not objects):
        classes, boxes, *others = (value or [] for value in _fields_of(objects))
        if isinstance(boxes, list) and isinstance(classes, list) and len(boxes) == len(classes):
            lists = (
                own if isinstance(own, list) and len(own) == len(boxes) else repeat(None)
                for own in others
            )
            return list(map(_Object, classes, boxes, *lists))
    raise DataError(f"{place}: 'objects' must hold the lists 'bbox' and 'category', of one length.")


def _fields_of(item: dict[str, Any]) -> _Object:
    is_crowd = next((item[key] for key in _CROWD_KEYS if key in item), False)
    shapes = item.get("segmentation") or item.get("polygons"), item.get("keypoints")
    return _Object(_class_in(item), item.get(box_key_in(item)), is_crowd, *shapes)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _holds_boxes(value: Any) -> bool:
    first = _first_of(value)
    return isinstance(first, dict) and bool(box_key_in(first))


def _class_in(item: dict[str, Any]) -> Any:
    """Prefer names to ids, where an item has both."""
    found = [item[k] for k in CLASS_KEYS if k in item and not isinstance(_first_of(item[k]), dict)]
    names = [value for value in found if isinstance(_first_of(value), str)]
    return next(iter(names or found), None)


def _first_of(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _shape(item: _Object, box_format: str, task: str, line: int) -> Shape:
    category, bbox, is_crowd, segmentation, keypoints = item
    if isinstance(category, float) and category.is_integer():
        category = int(category)
    name = class_name(str(category)) if type(category) in (str, int) else ""
    detail = f"{name} at {bbox}"
    if is_crowd in (1, "1"):
        region = _shape(item._replace(is_crowd=False), box_format, task, line).xywh
        detail = f"a crowd of {detail}"
        return Shape(name, detail, remark=Kind.IGNORED_REGION, line=line, region=region)
    if not isinstance(bbox, list) or (values := numbers(bbox)) is None:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS, line=line)
    if len(values) != 4:
        return Shape(name, detail, remark=Kind.BBOX_COUNT, line=line)
    x, y, w, h = values
    xywh = (x, y, w - x, h - y) if box_format == "xyxy" else values
    drawn = outline_of(segmentation).with_keypoints(keypoints) if task else NO_GEOMETRY
    return Shape(name, detail, xywh, line=line, drawn=drawn)
