"""LabelMe's format: a JSON file of shapes for each image."""

from __future__ import annotations

import math
from typing import Any

from yolo_data.index.notes import Kind
from yolo_data.reading.formats.shapes import (
    ImageShapes,
    Shape,
    class_name,
    polygon_shape,
    with_poses,
)
from yolo_data.reading.labels import tracing
from yolo_data.reading.labels.coordinates import enclosing_xywh, rotated_outline
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry, outlined
from yolo_data.reading.labels.png_masks import PngMask
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

_IGNORED, _BACKGROUND = "__ignore__", "_background_"
_NOT_REGIONS = ("point", "points", "line", "linestrip")


def read_shapes(path: str, task: str) -> ImageShapes | None:
    return shapes_in(parse_json(read_text(path, limits.LABEL_FILE_BYTES), path), task)


def shapes_in(content: Any, task: str) -> ImageShapes | None:
    items = content.get("shapes") if isinstance(content, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    # Shapes of one label and group are the visible pieces of one object. A rectangle is whole.
    objects: dict[Any, list[Shape]] = {}
    groups: dict[Any, str | None] = {}
    for place, item in enumerate(items):
        shape, group = _shape(item, task), item.get("group_id")
        is_piece = group is not None and shape.xywh and item.get("shape_type") != "rectangle"
        key = (shape.name, str(group)) if is_piece else place
        if task:
            shape = shape._replace(drawn=_drawn(shape, item), masks=_masks(shape, item))
            groups[key] = None if group is None else str(group)
        objects.setdefault(key, []).append(shape)
    shapes = list(map(_joined, objects.values()))
    if task == "pose":
        shapes = with_poses(shapes, list(groups.values()))
    size = (content.get("imageWidth"), content.get("imageHeight"))
    return ImageShapes(size, shapes)


def _shape(item: dict[str, Any], task: str) -> Shape:
    label, kind, points = item.get("label"), item.get("shape_type"), item.get("points")
    name = class_name(str(label)) if isinstance(label, (str, int)) else ""
    if name == _BACKGROUND or (name == _IGNORED and kind in _NOT_REGIONS):
        return Shape(name, name, remark=Kind.IGNORED_REGION)
    if kind in _NOT_REGIONS:
        return Shape(name, f"{kind} of {name}", remark=Kind.NO_BOX)
    if not (isinstance(points, list) and all(type(p) is list and len(p) == 2 for p in points)):
        points = []
    # A rectangle's two corners come in the order in which they were drawn.
    shape = polygon_shape(name, [value for point in points for value in point], task)
    if kind == "circle" and len(shape.outline) == 4:  # Its centre, and a point on its edge.
        x, y, edge_x, edge_y = shape.outline
        radius = math.hypot(edge_x - x, edge_y - y)
        shape = shape._replace(xywh=(x - radius, y - radius, 2 * radius, 2 * radius))
    if name == _IGNORED:
        return Shape("", name, remark=Kind.IGNORED_REGION, region=shape.xywh)
    return shape


def _drawn(shape: Shape, item: dict[str, Any]) -> ObjectGeometry:
    kind, points = item.get("shape_type"), item.get("points")
    if kind == "point" and shape.remark is Kind.NO_BOX and isinstance(points, list):
        labelled = [[*point, 2] for point in points if isinstance(point, list)]
        return NO_GEOMETRY.with_keypoints(labelled, [shape.name])
    if not shape.xywh or len(shape.outline) != 4:
        return shape.drawn
    x, y, width, height = shape.xywh
    if kind == "circle":
        return tracing.ellipse(x + width / 2, y + height / 2, width / 2, height / 2)
    if kind == "mask":
        return NO_GEOMETRY
    return outlined([rotated_outline(shape.xywh, 0)]) if kind == "rectangle" else shape.drawn


def _masks(shape: Shape, item: dict[str, Any]) -> tuple[PngMask, ...]:
    if item.get("shape_type") != "mask" or not shape.xywh or len(shape.outline) != 4:
        return ()
    return (PngMask(item.get("mask"), (int(shape.xywh[0]), int(shape.xywh[1]))),)


def _joined(pieces: list[Shape]) -> Shape:
    if len(pieces) == 1:
        return pieces[0]
    boxes = filter(None, (piece.xywh for piece in pieces))
    corners = [value for x, y, w, h in boxes for value in (x, y, x + w, y + h)]
    outline = [value for piece in pieces for value in piece.outline]
    faults = tuple(fault for piece in pieces for fault in piece.drawn.faults)
    drawn = ObjectGeometry(b"".join(piece.drawn.outline for piece in pieces), faults=faults)
    masks = tuple(mask for piece in pieces for mask in piece.masks)
    xywh = enclosing_xywh(corners)
    return pieces[0]._replace(xywh=xywh, outline=outline, drawn=drawn, masks=masks)
