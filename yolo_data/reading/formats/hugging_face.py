"""Hugging Face's image folders: a `metadata.jsonl` with a line for each image.

A row of Parquet, and the JSON in a shard, have the form of such a line.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.base import LabelFile, ReadContext, Source, format_of, why_unreadable
from yolo_data.reading.formats.file_per_split import AnnotationFile, FilePerSplit, ImageEntry
from yolo_data.reading.labels.fields import class_name, numbers
from yolo_data.reading.labels.image_labels import ShapeDigest
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.shapes import ImageShapes, Shape
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

_SPLIT_HINT = re.compile(r'"split"\s*:\s*"([^"]*)|"file_name"\s*:\s*"([^"]*[/\\])')
CLASS_KEYS = ("category", "categories", "category_id", "label", "labels", "classes")
_BOX_KEYS = ("bbox", "bboxes")
_OBJECT_LIST_KEYS = ("objects", "annotations")  # Of a list that may be empty.
_CROWD_KEYS = ("iscrowd", "is_crowd")


class HuggingFace(FilePerSplit):
    name, title = "huggingface", "Hugging Face metadata"
    suffixes = (".jsonl",)
    pattern = r'\A(?=.*"file_name")(?=.*"bbox")'
    usual_name = "metadata.jsonl"
    takes_box_format = True
    member_suffix = ".json"

    def takes_by_name(self, path: str) -> bool:
        return self.has_suffix(path)

    def in_file(self, context: ReadContext, path: str) -> Source:
        found = format_of(context, path)
        if found is not self:
            title = found.title if found else "JSON lines without boxes"
            raise DataError(why_unreadable(title, [path]))
        return super().in_file(context, path)

    def split_hints(self, context: ReadContext, path: str) -> list[tuple[str, str]]:
        return _SPLIT_HINT.findall(context.storage.read_text(path, limits.JSON_BYTES))

    def parse_member(self, context: ReadContext, file: LabelFile) -> ImageShapes | None:
        content = file.json()
        row = {"objects": content} if isinstance(content, list) else content
        if isinstance(row, dict) and has_objects(row):
            return shapes_in(row, file.path, context.settings.box_format, context.task)
        return None

    def read(self, context: ReadContext, path: str) -> AnnotationFile:
        storage, box_format, task = context.storage, context.settings.box_format, context.task
        entries = []
        for number, line in enumerate(storage.read_text(path, limits.JSON_BYTES).split("\n"), 1):
            line = line.lstrip("\ufeff").strip()
            if not line:
                continue
            location = f"{path}:{number}"
            row = parse_json(line, location)
            name = row.get("file_name") if isinstance(row, dict) else None
            if not isinstance(name, str) or not name or "\0" in name:
                raise DataError(f"{location}: each line must be an object with a 'file_name'.")
            shapes = shapes_in(row, location, box_format, task, number)
            entries.append(ImageEntry(name, str(row.get("split", "")), shapes))
        return AnnotationFile(entries)


class _Object(NamedTuple):
    """An object's values, unchecked."""

    category: Any
    bbox: Any
    is_crowd: Any
    segmentation: Any
    keypoints: Any


def has_objects(row: dict[str, Any]) -> bool:
    """Tell a row with boxes, or with an empty list of them, from one that has other metadata."""
    for key in _OBJECT_LIST_KEYS:
        if key in row and (row[key] in (None, {}) or _is_list_of_dicts(row[key])):
            return True
    return any(map(_holds_boxes, [row, *row.values()]))


def shapes_in(
    row: dict[str, Any], location: str, box_format: str, task: str, line: int = 0
) -> ImageShapes:
    """Read one image's row. `location` names the row in an error, and `line` in a note."""
    objects, categories = _objects_in(row, location), row.get("categories")
    if categories and _is_list_of_dicts(categories):  # As in COCO, where ids need not start at 0.
        names = {str(category.get("id")): category.get("name") for category in categories}
        for number, each in enumerate(objects):
            if not isinstance(each.category, str):
                objects[number] = each._replace(category=names.get(str(each.category)))
    shapes = [_parse_shape(each, box_format, task, line) for each in objects]
    if len({shape.detail for shape in shapes}) < len(shapes):  # Two objects may have one box.
        digests = [ShapeDigest(hash(repr((each.segmentation, each.keypoints)))) for each in objects]
        shapes = [shape._replace(digest=digest) for shape, digest in zip(shapes, digests)]
    has_class_ids = not any(isinstance(each.category, str) for each in objects)
    return ImageShapes((row.get("width"), row.get("height")), shapes, has_class_ids)


def box_key_in(item: dict[str, Any]) -> str:
    return next((key for key in _BOX_KEYS if key in item), "")


def _objects_in(row: dict[str, Any], location: str) -> list[_Object]:
    """Read a list of objects, or parallel lists of their values."""
    holder = _holder_of_objects(row)
    if _is_list_of_dicts(holder):
        return list(map(_values_of, holder))
    if holder is None:
        return []
    if isinstance(holder, dict) and (holder is row or box_key_in(holder) or not holder):
        classes, boxes, *others = (value or [] for value in _values_of(holder))
        if isinstance(boxes, list) and _is_list_of_length(classes, len(boxes)):
            blanks = [None] * len(boxes)
            columns = [each if _is_list_of_length(each, len(boxes)) else blanks for each in others]
            return list(map(_Object, classes, boxes, *columns))
    raise DataError(
        f"{location}: 'objects' must hold the lists 'bbox' and 'category', of one length."
    )


def _holder_of_objects(row: dict[str, Any]) -> Any:
    """Return the value of a row that holds its objects, or else the row itself."""
    if "objects" in row:
        return row["objects"]
    for value in [*row.values(), row]:
        if _holds_boxes(value):
            return value
    return row["annotations"] if _is_list_of_dicts(row.get("annotations")) else row


def _values_of(item: dict[str, Any]) -> _Object:
    return _Object(
        category=_category_in(item),
        bbox=item.get(box_key_in(item)),
        is_crowd=next((item[key] for key in _CROWD_KEYS if key in item), False),
        segmentation=item.get("segmentation") or item.get("polygons"),
        keypoints=item.get("keypoints"),
    )


def _category_in(item: dict[str, Any]) -> Any:
    """Prefer names to ids, where an item has both."""
    values = [item[key] for key in CLASS_KEYS if key in item]
    values = [value for value in values if not isinstance(_first_of(value), dict)]
    for value in values:
        if isinstance(_first_of(value), str):
            return value
    return values[0] if values else None


def _parse_shape(item: _Object, box_format: str, task: str, line: int) -> Shape:
    category = item.category
    if isinstance(category, float) and category.is_integer():
        category = int(category)
    name = class_name(str(category)) if type(category) in (str, int) else ""
    detail = f"{name} at {item.bbox}"
    if item.is_crowd in (1, "1"):
        region = _parse_shape(item._replace(is_crowd=False), box_format, "", line).xywh
        detail = f"a crowd of {detail}"
        return Shape(name, detail, remark=Kind.IGNORED_REGION, line=line, region=region)
    values = numbers(item.bbox) if isinstance(item.bbox, list) else None
    if values is None:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS, line=line)
    if len(values) != 4:
        return Shape(name, detail, remark=Kind.BBOX_COUNT, line=line)
    if box_format == "xyxy":
        x0, y0, x1, y1 = values
        values = [x0, y0, x1 - x0, y1 - y0]
    if not task:
        return Shape(name, detail, values, line=line)
    geometry = outline_of(item.segmentation).with_keypoints(item.keypoints)
    return Shape(name, detail, values, line=line, geometry=geometry)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_list_of_length(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def _holds_boxes(value: Any) -> bool:
    first = _first_of(value)
    return isinstance(first, dict) and bool(box_key_in(first))


def _first_of(value: Any) -> Any:
    """Return the first item of a list that has one, and any other value as it is."""
    return value[0] if isinstance(value, list) and value else value
