"""LabelMe's format: a JSON file of shapes for each image."""

from __future__ import annotations

import math
from typing import Any

from yolo_data.index.notes import Kind
from yolo_data.reading.discovery.view import Survey
from yolo_data.reading.formats.base import (
    Claim,
    LabelFile,
    Rank,
    ReadContext,
    format_of_most,
    why_unreadable,
)
from yolo_data.reading.formats.file_per_image import FilePerImage
from yolo_data.reading.labels.fields import class_name
from yolo_data.reading.labels.masks import PngMask
from yolo_data.reading.labels.object_geometry import (
    NO_GEOMETRY,
    VISIBLE,
    ObjectGeometry,
    enclosing_xywh,
    rotated_outline,
    trace_ellipse,
)
from yolo_data.reading.labels.shapes import ImageShapes, Shape, attach_keypoints, polygon_shape

_IGNORED, _BACKGROUND = "__ignore__", "_background_"
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class LabelMe(FilePerImage):
    name, title = "labelme", "LabelMe JSON"
    suffixes = (".json",)
    pattern = r'"shapes"\s*:\s*\[|"imageData"'
    member_suffix = ".json"
    mismatch = "is not a LabelMe file: it has no list of 'shapes'"

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        if not survey.image_folders:  # They may lie inside the label files, as `imageData`.
            for group in survey.groups_with(self.suffixes):
                if format_of_most(context, group.unpaired) is self:
                    reason = why_unreadable(f"{self.title} without the image files", group.unpaired)
                    return Claim(self, Rank.UNREADABLE, group.unpaired, reason)
        return super().claim(context, survey)

    def parse(self, file: LabelFile, task: str) -> ImageShapes | None:
        return _shapes_in(file.json(), task)

    def parse_member(self, context: ReadContext, file: LabelFile) -> ImageShapes | None:
        return self.parse(file, context.task)


def _shapes_in(content: Any, task: str) -> ImageShapes | None:
    """Read a parsed JSON file. Return None for one of another format."""
    items = content.get("shapes") if isinstance(content, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    # Shapes of one label and group are the visible pieces of one object. A rectangle is whole.
    pieces: dict[Any, list[Shape]] = {}
    groups: dict[Any, str | None] = {}
    for number, item in enumerate(items):
        shape, group = _parse_shape(item, task), item.get("group_id")
        is_piece = group is not None and shape.xywh and item.get("shape_type") != "rectangle"
        key = (shape.name, str(group)) if is_piece else number
        if task:
            shape = _with_geometry(shape, item)
            groups[key] = None if group is None else str(group)
        pieces.setdefault(key, []).append(shape)
    shapes = list(map(_join_pieces, pieces.values()))
    if task == "pose":
        shapes = attach_keypoints(shapes, list(groups.values()))
    return ImageShapes((content.get("imageWidth"), content.get("imageHeight")), shapes)


def _parse_shape(item: dict[str, Any], task: str) -> Shape:
    label, shape_type, points = item.get("label"), item.get("shape_type"), item.get("points")
    name = class_name(str(label)) if isinstance(label, (str, int)) else ""
    if name == _BACKGROUND or (name == _IGNORED and shape_type in _TYPES_WITHOUT_AREA):
        return Shape(name, name, remark=Kind.IGNORED_REGION)
    if shape_type in _TYPES_WITHOUT_AREA:
        return Shape(name, f"{shape_type} of {name}", remark=Kind.NO_BOX)
    if not (isinstance(points, list) and all(type(p) is list and len(p) == 2 for p in points)):
        points = []
    # A rectangle's two corners come in the order in which they were clicked.
    shape = polygon_shape(name, [value for point in points for value in point], task)
    if shape_type == "circle" and len(shape.outline) == 4:  # Its centre, and a point on its edge.
        x, y, edge_x, edge_y = shape.outline
        radius = math.hypot(edge_x - x, edge_y - y)
        shape = shape._replace(xywh=(x - radius, y - radius, 2 * radius, 2 * radius))
    if name == _IGNORED:
        return Shape("", name, remark=Kind.IGNORED_REGION, region=shape.xywh)
    return shape


def _with_geometry(shape: Shape, item: dict[str, Any]) -> Shape:
    """Read what a shape of one or two points stands for. A polygon already has its geometry."""
    shape_type, points = item.get("shape_type"), item.get("points")
    if shape_type == "point" and shape.remark is Kind.NO_BOX and isinstance(points, list):
        keypoints = [[*point, VISIBLE] for point in points if isinstance(point, list)]
        return shape._replace(geometry=NO_GEOMETRY.with_keypoints(keypoints, [shape.name]))
    if not shape.xywh or len(shape.outline) != 4:
        return shape
    x, y, w, h = shape.xywh
    if shape_type == "circle":
        return shape._replace(geometry=trace_ellipse(x + w / 2, y + h / 2, w / 2, h / 2))
    if shape_type == "mask":
        mask = PngMask(item.get("mask"), (int(x), int(y)))
        return shape._replace(geometry=NO_GEOMETRY, masks=(mask,))
    if shape_type == "rectangle":
        return shape._replace(geometry=ObjectGeometry.of_polygons([rotated_outline(shape.xywh, 0)]))
    return shape


def _join_pieces(pieces: list[Shape]) -> Shape:
    if len(pieces) == 1:
        return pieces[0]
    boxes = [piece.xywh for piece in pieces if piece.xywh]
    corners = [value for x, y, w, h in boxes for value in (x, y, x + w, y + h)]
    geometry = ObjectGeometry(
        b"".join(piece.geometry.outline for piece in pieces),
        faults=tuple(fault for piece in pieces for fault in piece.geometry.faults),
    )
    return pieces[0]._replace(
        xywh=enclosing_xywh(corners),
        outline=[value for piece in pieces for value in piece.outline],
        geometry=geometry,
        masks=tuple(mask for piece in pieces for mask in piece.masks),
    )
