"""Parsing a COCO annotation file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from yolo_data.errors import DataError
from yolo_data.textfiles import read_json


class Annotation(NamedTuple):
    id: Any
    image_key: str
    category_key: str
    bbox: Any
    is_crowd: bool
    is_rotated: bool  # CVAT keeps an angle beside the box.

    def __str__(self) -> str:
        return f"annotation {self.id}, bbox {self.bbox}"


class Category(NamedTuple):
    id: Any
    name: str
    is_parent: bool  # Roboflow's: it only stands above the others.


@dataclass(frozen=True)
class Document:
    path: str
    images: dict[str, dict[str, Any]]  # By key.
    annotations: list[Annotation]
    categories: dict[str, Category]  # By key, in the order of their ids.


def read_document(path: str) -> Document:
    content = read_json(path, _slimmed)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DataError(f"{path} is not a COCO annotation file: it has no list of 'images'.")
    annotations = content.get("annotations") or []
    if not isinstance(annotations, list) or not all(type(a) is Annotation for a in annotations):
        raise DataError(
            f"{path}: 'annotations' should be a list of objects, each with an image_id."
        )
    images = _by_key(path, content, "images", "file_name")
    return Document(path, images, annotations, _categories(path, content, annotations))


def key_of(identifier: Any) -> str:
    """Make 7, 7.0 and "7" the same id."""
    is_whole = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if is_whole else identifier)


def _slimmed(item: dict[str, Any]) -> Any:
    """Drop each polygon as soon as it is parsed, since they are nine tenths of the memory."""
    if "image_id" not in item or "file_name" in item:
        return item
    is_crowd = item.get("iscrowd") in (1, "1", "true", "True")
    keys = key_of(item["image_id"]), key_of(item.get("category_id"))
    attributes = item.get("attributes")
    is_rotated = isinstance(attributes, dict) and bool(attributes.get("rotation"))
    return Annotation(
        item.get("id"), *keys, item.get("bbox") or _enclosing(item), is_crowd, is_rotated
    )


def _enclosing(item: dict[str, Any]) -> list[float] | None:
    """Give a box to an annotation that has only polygons."""
    try:
        xs, ys = ([v for ring in item["segmentation"] for v in ring[axis::2]] for axis in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _by_key(path: str, content: dict[str, Any], section: str, text_field: str) -> dict[str, Any]:
    items = content.get(section) or []
    by_key: dict[str, Any] = {}
    for place, item in enumerate(items if isinstance(items, list) else [items]):
        text = item.get(text_field) if isinstance(item, dict) and "id" in item else None
        if not isinstance(text, (str, int)) or "\0" in str(text):
            raise DataError(f"{path}: {section}[{place}] needs an 'id' and a {text_field!r}.")
        item[text_field] = str(text)
        if by_key.setdefault(key_of(item["id"]), item)[text_field] != item[text_field]:
            raise DataError(
                f"{path}: two {section} have the id {item['id']!r}, so annotations cannot be "
                "matched to them. Give each its own."
            )
    return by_key


def _categories(
    path: str, content: dict[str, Any], annotations: list[Annotation]
) -> dict[str, Category]:
    items = _by_key(path, content, "categories", "name")
    are_numbers = all(re.fullmatch(r"-?\d+", key) for key in items)
    parents = [item.get("supercategory") for key, item in items.items() if key != "0"]
    has_parent = "0" in items and items["0"]["name"] in parents
    has_parent = has_parent and all(annotation.category_key != "0" for annotation in annotations)
    # In COCO itself `person` is its own supercategory, and may be a class with the id 0.
    has_parent = has_parent and items["0"].get("supercategory") != items["0"]["name"]
    return {
        key: Category(items[key]["id"], items[key]["name"].strip(), has_parent and key == "0")
        for key in (sorted(items, key=float) if are_numbers else sorted(items))
    }
