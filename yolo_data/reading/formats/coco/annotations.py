"""A COCO file's annotations, kept in columns, since a million small objects are slow to collect."""

from __future__ import annotations

import math
from array import array
from typing import Any, Sequence

import numpy as np

from yolo_data.index.notes import Kind
from yolo_data.reading.formats.coco.masks import enclosing_box, outline_of
from yolo_data.reading.labels.coordinates import enclosing_xywh, numbers, rotated_outline
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry, outlined, ring_of

PLAIN, CROWD, IGNORED, ROTATED, MISCOUNTED, UNKNOWN_MODE = range(6)  # An annotation's sort.
_RARE_KEYS = frozenset(["ignore", "attributes", "bbox_mode", "difficult"])
# Detectron2's, by number or by name.
_MODES = {"0": "XYXY_ABS", "1": "XYWH_ABS", "4": "XYWHA_ABS"}
_TRUE_VALUES = (1, "1", "true", "True")
_NO_BOX = [math.nan] * 4


class Row(int):
    """What stands in the parsed JSON for an annotation: its place in the columns."""

    __slots__ = ()


class Annotations:
    def __init__(self) -> None:
        self.ids: list[Any] = []
        # Eight to a row: image, category, sort, the shape's digest or 0, then x, y, w, h or NaNs.
        self.values = array("d")
        self.image_codes: dict[str, int] = {}  # By key, numbered as they are met.
        self.category_codes: dict[str, int] = {}
        self.lacks_a_bbox = False
        self.difficult: set[int] = set()  # Rows. Conversions of VOC and DOTA keep that key.
        # A plain outline is kept bare, since Python's collector would walk a million tuples often.
        self.shapes: list[ObjectGeometry | bytes] = []

    def absorb_with_shapes(self, item: dict[str, Any]) -> Any:
        if not is_annotation(item):
            return item
        polygons: Any = item.get("segmentation")
        is_usual = type(polygons) is list and len(polygons) == 1 and "keypoints" not in item
        outline = ring_of(polygons[0]) if is_usual else b""
        shape: ObjectGeometry | bytes = outline
        if not outline:
            drawn = _drawn_in(item)
            outline, shape = drawn.outline, drawn if any(drawn[1:]) else drawn.outline
        self.shapes.append(shape)
        if polygons and outline and item.get("bbox"):
            item["segmentation"] = hash(outline)  # Quicker to tell apart than a list.
        return self.absorb(item)

    def absorb(self, item: dict[str, Any]) -> Any:
        """Take each JSON object as it is parsed, and keep what is needed if it is an annotation."""
        if not is_annotation(item):
            return item
        bbox, shape, sort = (
            item.get("bbox"),
            item.get("segmentation") or item.get("keypoints") or 0,
            PLAIN,
        )
        if not bbox:
            self.lacks_a_bbox = True
            xywh = numbers(enclosing_box(item.get("segmentation")) or _around_keypoints(item))
        else:
            xywh = numbers(bbox) if type(bbox) is list else None
        if xywh and (len(xywh) != 4 or not _RARE_KEYS.isdisjoint(item)):
            sort, xywh, shape = _as_its_flags_say(item, xywh, shape)
            if item.get("difficult") in _TRUE_VALUES:
                self.difficult.add(len(self.ids))
        images, categories = self.image_codes, self.category_codes
        self.values.fromlist(
            [
                images.setdefault(key_of(item["image_id"]), len(images)),
                categories.setdefault(key_of(item.get("category_id")), len(categories)),
                CROWD if item.get("iscrowd", 0) in _TRUE_VALUES else sort,
                hash(shape if type(shape) is int else repr(shape)),
                *(xywh or _NO_BOX),
            ]
        )
        self.ids.append(item.get("id"))
        return Row(len(self.ids) - 1)

    def table(self) -> np.ndarray:
        """Return a copy of `values`, with a row for each annotation."""
        return np.array(self.values).reshape(-1, 8)

    def columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the image codes, category codes, sorts and (n, 4) boxes of some rows."""
        table = self.table()[rows]
        images, categories, sorts = table[:, :3].astype(np.int64).T
        return images, categories, sorts, table[:, 4:]


def is_annotation(item: dict[str, Any]) -> bool:
    return "image_id" in item and "file_name" not in item and "segments_info" not in item


def _drawn_in(item: dict[str, Any]) -> ObjectGeometry:
    """Return an annotation's shapes. A rotated box serves for an outline where it has none."""
    if item.get("iscrowd", 0) in _TRUE_VALUES:  # COCO's own crowds have no attributes.
        return ObjectGeometry(faults=(Kind.CROWD_MASK,)) if "attributes" in item else NO_GEOMETRY
    drawn, bbox = outline_of(item.get("segmentation")), item.get("bbox")
    if not (drawn.outline or _RARE_KEYS.isdisjoint(item)) and type(bbox) is list:
        _, _, corners = _as_its_flags_say(item, numbers(bbox) or [], None)
        may_turn = len(bbox) == 5 or "rotation" in str(item.get("attributes"))
        drawn = outlined([corners]) if corners else drawn._replace(is_oriented=may_turn)
    return drawn.with_keypoints(item["keypoints"]) if "keypoints" in item else drawn


def _around_keypoints(item: dict[str, Any]) -> Sequence[float]:
    outline = NO_GEOMETRY.with_keypoints(item.get("keypoints")).labelled_points
    return enclosing_xywh(outline) if outline else _NO_BOX


def key_of(identifier: Any) -> str:
    """Make 7, 7.0 and "7" the same id."""
    if type(identifier) is float and identifier.is_integer():
        return str(int(identifier))
    return str(identifier)


def _as_its_flags_say(
    item: dict[str, Any], values: list[float], shape: Any
) -> tuple[int, list[float] | None, Any]:
    """Return the sort, the box and the shape of an annotation that is not plain COCO."""
    mode = key_of(item.get("bbox_mode", 1) if item.get("bbox") else 1).rpartition(".")[2]
    mode, attributes = _MODES.get(mode, mode), item.get("attributes")
    if mode not in _MODES.values():
        return UNKNOWN_MODE, None, shape
    if len(values) != 4 + (mode == "XYWHA_ABS"):
        return MISCOUNTED, None, shape
    x, y, w, h = values[:4]
    rotation = attributes.get("rotation") if type(attributes) is dict else 0  # CVAT's.
    (degrees,) = numbers([rotation]) or [0.0]
    if mode == "XYXY_ABS":
        w, h = w - x, h - y
    elif mode == "XYWHA_ABS":  # A centre, a size, and an angle anticlockwise.
        x, y, degrees = x - w / 2, y - h / 2, -values[4]
    sort = IGNORED if item.get("ignore", 0) in _TRUE_VALUES else PLAIN
    if not degrees or min(w, h) <= 0:
        return sort, [x, y, w, h], shape
    outline = rotated_outline((x, y, w, h), degrees)
    return sort or ROTATED, list(enclosing_xywh(outline)), outline
