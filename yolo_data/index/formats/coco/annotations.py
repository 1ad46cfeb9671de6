"""A COCO file's annotations, kept in columns, since a million small objects are slow to collect."""

from __future__ import annotations

import math
from array import array
from typing import Any

import numpy as np

from yolo_data.index.boxes import numbers

PLAIN, CROWD, ROTATED = range(3)  # CVAT keeps an angle beside the box.
_TRUE_VALUES = (1, "1", "true", "True")
_NO_BOX = [math.nan] * 4


class Row(int):
    """What stands in the parsed JSON for an annotation: its place in the columns."""

    __slots__ = ()


class Annotations:
    def __init__(self) -> None:
        self.ids: list[Any] = []
        self.values = array("d")  # Seven to a row: image, category, sort, then x, y, w, h or NaNs.
        self.image_codes: dict[str, int] = {}  # By key, numbered as they are met.
        self.category_codes: dict[str, int] = {}
        self.lacks_a_bbox = False

    def absorb(self, item: dict[str, Any]) -> Any:
        """Take each JSON object as it is parsed, and keep what is needed if it is an annotation."""
        if "image_id" not in item or "file_name" in item:
            return item
        bbox, attributes = item.get("bbox"), item.get("attributes")
        if not bbox:
            self.lacks_a_bbox, bbox = True, _enclosing(item)
        sort = ROTATED if type(attributes) is dict and attributes.get("rotation") else PLAIN
        images, categories = self.image_codes, self.category_codes
        row = [
            images.setdefault(key_of(item["image_id"]), len(images)),
            categories.setdefault(key_of(item.get("category_id")), len(categories)),
            CROWD if item.get("iscrowd", 0) in _TRUE_VALUES else sort,
            *((type(bbox) is list and len(bbox) == 4 and numbers(bbox)) or _NO_BOX),
        ]
        self.values.fromlist(row)
        self.ids.append(item.get("id"))
        return Row(len(self.ids) - 1)

    def table(self) -> np.ndarray:
        """Return a copy of `values`, with a row for each annotation."""
        return np.array(self.values).reshape(-1, 7)

    def columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the image codes, category codes, sorts and (n, 4) boxes of some rows."""
        table = self.table()[rows]
        images, categories, sorts = table[:, :3].astype(np.int64).T
        return images, categories, sorts, table[:, 3:]


def key_of(identifier: Any) -> str:
    """Make 7, 7.0 and "7" the same id."""
    if type(identifier) is float and identifier.is_integer():
        return str(int(identifier))
    return str(identifier)


def _enclosing(item: dict[str, Any]) -> list[float] | None:
    """Give a box to an annotation that has only polygons."""
    try:
        xs, ys = ([v for ring in item["segmentation"] for v in ring[axis::2]] for axis in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
