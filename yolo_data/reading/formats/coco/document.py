"""Parsing a COCO annotation file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolo_data.errors import DataError, ignoring_bad_input
from yolo_data.reading.formats.coco.annotations import Annotations, Row, key_of
from yolo_data.reading.formats.signatures import PANOPTIC, not_understood
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits
from yolo_data.support.remembering import remembered

_POLYGONS = re.compile(r'"segmentation"\s*:\s*\[\s*\[[^]]*\](?:\s*,\s*\[[^]]*\])*\s*\]')


class Category(NamedTuple):
    id: Any
    name: str
    is_parent: bool  # Roboflow's: it only stands above the others.
    keypoints: tuple[str, ...]  # Their names.


@dataclass(frozen=True)
class Document:
    path: str
    images: dict[str, dict[str, Any]]  # By key.
    annotations: Annotations
    rows: np.ndarray  # (M,) int64, the places in `annotations` of those that the file lists
    categories: dict[str, Category]  # By key, in the order of their ids.


def read_document(path: str, with_shapes: bool = False) -> Document:
    return _read(path, with_shapes)


def read_categories(path: str) -> dict[str, Category]:
    return _read(path, False).categories


@remembered
def _read(path: str, with_shapes: bool) -> Document:
    content, annotations = _parsed(path, with_shapes)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DataError(f"{path} is not a COCO annotation file: it has no list of 'images'.")
    rows = content.get("annotations") or []
    if isinstance(rows, list) and any(
        type(row) is dict and "segments_info" in row for row in rows[:1]
    ):
        raise not_understood(PANOPTIC, [path])
    if not isinstance(rows, list) or set(map(type, rows)) - {Row}:
        raise DataError(f"{path}: 'annotations' should be a list of objects with an image_id.")
    for image in content["images"]:
        if isinstance(image, dict) and "file_name" not in image:
            image["file_name"] = _path_in_url(image)
    images = _by_key(path, content, "images", "file_name")
    categories = _categories(path, content, uses_zero="0" in annotations.category_codes)
    return Document(path, images, annotations, np.array(rows, np.int64), categories)


def _parsed(path: str, with_shapes: bool) -> tuple[Any, Annotations]:
    """Polygons hold nine in ten of the numbers, so parse them only where they are needed."""
    text, found = read_text(path, limits.JSON_BYTES), Annotations()
    if with_shapes:
        return parse_json(text, path, found.absorb_with_shapes), found
    with ignoring_bad_input():
        content = parse_json(_POLYGONS.sub(_digest, text), path, found.absorb)
        if not found.lacks_a_bbox:
            return content, found
    found = Annotations()
    return parse_json(text, path, found.absorb), found  # This also gives an error its true place.


def _digest(polygons: re.Match[str]) -> str:
    """Keep enough to tell two shapes apart that have one box."""
    return f'"segmentation":{hash(polygons[0])}'


def _path_in_url(image: dict[str, Any]) -> str | None:
    """LVIS names its images only by their URLs. These are matched to files, and never fetched."""
    url = next((image[key] for key in ("coco_url", "url", "flickr_url") if image.get(key)), None)
    return url.partition("?")[0] if isinstance(url, str) else None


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


def _categories(path: str, content: dict[str, Any], uses_zero: bool) -> dict[str, Category]:
    items = _by_key(path, content, "categories", "name")
    parents = [item.get("supercategory") for key, item in items.items() if key != "0"]
    has_parent = "0" in items and items["0"]["name"] in parents
    has_parent = has_parent and not uses_zero
    # In COCO itself `person` is its own supercategory, and may be a class with the id 0.
    has_parent = has_parent and items["0"].get("supercategory") != items["0"]["name"]
    return {
        key: _category(items[key], is_parent=has_parent and key == "0")
        for key in in_order_of_ids(list(items))
    }


def in_order_of_ids(keys: list[str]) -> list[str]:
    """Sort the keys of categories into the order of their classes."""
    are_numbers = all(re.fullmatch(r"-?\d+", key) for key in keys)
    return sorted(keys, key=float) if are_numbers else sorted(keys)


def _category(item: dict[str, Any], is_parent: bool) -> Category:
    names = item["keypoints"] if isinstance(item.get("keypoints"), list) else ()
    return Category(item["id"], item["name"].strip(), is_parent, tuple(map(str, names)))
