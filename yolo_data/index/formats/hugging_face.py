"""Hugging Face's image folders: a `metadata.jsonl` with a line for each image.

A row of Parquet, and the JSON in a shard, have the form of such a line.
"""

from __future__ import annotations

import re
from typing import Any

from yolo_data.errors import DataError
from yolo_data.index.boxes import numbers
from yolo_data.index.formats.shapes import Entry, ImageShapes, Shape, ShapeFile, class_name
from yolo_data.index.notes import Kind
from yolo_data.storage.textfiles import parse_json, read_text
from yolo_data.support import limits

SPLIT_HINT = re.compile(r'"split"\s*:\s*"([^"]*)|"file_name"\s*:\s*"([^"]*[/\\])')
CLASS_KEYS = ("category", "categories", "category_id", "label", "labels", "classes")
_BOX_KEYS = ("bbox", "bboxes")
_HOLDER_KEYS = ("objects", "annotations")  # Of a list that may be empty.


def read_file(path: str, box_format: str) -> ShapeFile:
    entries = []
    class_types: set[type] = set()
    for number, line in enumerate(read_text(path, limits.JSON_BYTES).split("\n"), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        place = f"{path}:{number}"
        row = parse_json(line, place)
        name = row.get("file_name") if isinstance(row, dict) else None
        if not isinstance(name, str) or not name or "\0" in name:
            raise DataError(f"{place}: each line must be an object with a 'file_name'.")
        objects = _objects(row, place)
        class_types.update(type(category) for category, _ in objects)
        drawn = _drawn(row, objects, box_format, number)
        entries.append(Entry(name, str(row.get("split", "")), drawn))
    return ShapeFile(entries, has_class_ids=str not in class_types)


def has_objects(row: dict[str, Any]) -> bool:
    """Tell a row with boxes, or with an empty list of them, from one that has other metadata."""
    return any(key in row for key in _HOLDER_KEYS) or any(map(_holds_boxes, [row, *row.values()]))


def shapes_in(row: dict[str, Any], place: str, box_format: str) -> ImageShapes:
    """Read such a row from Parquet, or from the JSON in a shard."""
    return _drawn(row, _objects(row, place), box_format, 0)


def box_key_in(item: dict[str, Any]) -> str:
    return next((key for key in _BOX_KEYS if key in item), "")


def _drawn(row: dict[str, Any], objects: list[Any], box_format: str, line: int) -> ImageShapes:
    shapes = [_shape(category, bbox, box_format, line) for category, bbox in objects]
    return ImageShapes((row.get("width"), row.get("height")), shapes)


def _objects(row: dict[str, Any], place: str) -> list[tuple[Any, Any]]:
    """Pair classes with boxes, from two lists or from a list of objects."""
    holders = (value for value in row.values() if _holds_boxes(value))
    objects = row["objects"] if "objects" in row else next(holders, row)
    if isinstance(objects, list) and all(isinstance(item, dict) for item in objects):
        return [(_class_in(item), item.get(box_key_in(item))) for item in objects]
    if objects is None:
        return []
    if isinstance(objects, dict) and (objects is row or box_key_in(objects) or not objects):
        boxes, classes = objects.get(box_key_in(objects)) or [], _class_in(objects) or []
        if isinstance(boxes, list) and isinstance(classes, list) and len(boxes) == len(classes):
            return list(zip(classes, boxes))
    raise DataError(f"{place}: 'objects' must hold the lists 'bbox' and 'category', of one length.")


def _holds_boxes(value: Any) -> bool:
    first = _first_of(value)
    return isinstance(first, dict) and bool(box_key_in(first))


def _class_in(item: dict[str, Any]) -> Any:
    """Prefer names to ids, where an item has both."""
    found = [item[key] for key in CLASS_KEYS if key in item]
    names = [value for value in found if isinstance(_first_of(value), str)]
    return next(iter(names or found), None)


def _first_of(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _shape(category: Any, bbox: Any, box_format: str, line: int) -> Shape:
    if isinstance(category, float) and category.is_integer():
        category = int(category)
    name = class_name(str(category)) if type(category) in (str, int) else ""
    detail = f"{name} at {bbox}"
    if not isinstance(bbox, list) or (values := numbers(bbox)) is None:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS, line=line)
    if len(values) != 4:
        return Shape(name, detail, remark=Kind.BBOX_COUNT, line=line)
    x, y, w, h = values
    return Shape(name, detail, (x, y, w - x, h - y) if box_format == "xyxy" else values, line=line)
