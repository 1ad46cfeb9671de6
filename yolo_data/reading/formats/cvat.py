"""CVAT's format "for images": one XML file for many images."""

from __future__ import annotations

import math
import re
from xml.etree.ElementTree import Element

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.base import ReadContext
from yolo_data.reading.formats.file_per_split import AnnotationFile, FilePerSplit, ImageEntry
from yolo_data.reading.labels.fields import class_name, decimals, numbers
from yolo_data.reading.labels.image_labels import ShapeDigest
from yolo_data.reading.labels.masks import trace_run_lengths
from yolo_data.reading.labels.object_geometry import (
    BAD_OUTLINE,
    NO_GEOMETRY,
    VISIBLE,
    ObjectGeometry,
    enclosing_xywh,
    trace_ellipse,
)
from yolo_data.reading.labels.shapes import (
    ImageShapes,
    Shape,
    attach_keypoints,
    box_shape,
    polygon_shape,
)
from yolo_data.support import limits

_SPLIT_HINT = re.compile(r"""\ssubset=["']([^"']*)|\sname=["']([^"']*[/\\])""")
_MOST_RUN_DIGITS = 11


class Cvat(FilePerSplit):
    name, title = "cvat", "CVAT XML"
    suffixes = (".xml",)
    pattern = r"<annotations[\s>]"
    usual_name = "annotations.xml"

    def split_hints(self, context: ReadContext, path: str) -> list[tuple[str, str]]:
        return _SPLIT_HINT.findall(context.storage.read_text(path, limits.XML_BYTES))

    def read(self, context: ReadContext, path: str) -> AnnotationFile:
        root = context.storage.read_xml(path, limits.XML_BYTES)
        if root.tag != "annotations":
            raise DataError(f"{path} is not a CVAT file: its root is not <annotations>.")
        if root.find("track") is not None:
            raise DataError(f"{path} holds the tracks of a video. Export it as 'CVAT for images'.")
        names = [  # A label with a parent is a joint of a skeleton.
            class_name(label.findtext("name") or "")
            for label in root.iterfind("meta//labels/label")
            if label.findtext("type") != "tag" and not label.findtext("parent")
        ]
        entries = [_parse_image(image, path, context.task) for image in root.iterfind("image")]
        return AnnotationFile(entries, names)


def _parse_image(image: Element, path: str, task: str) -> ImageEntry:
    name = image.get("name")
    if not name:
        raise DataError(f"{path}: an <image> has no 'name'.")
    shapes = [_parse_shape(element, task) for element in image]
    if task == "pose":
        groups = [element.get("group_id") or element for element in image]
        shapes = list(map(_with_box_around_keypoints, attach_keypoints(shapes, groups)))
    size = (image.get("width"), image.get("height"))
    return ImageEntry(name, image.get("subset", ""), ImageShapes(size, shapes))


def _parse_shape(element: Element, task: str) -> Shape:
    name, rotation = class_name(element.get("label", "")), element.get("rotation", "0")
    if element.tag == "box":
        return box_shape(name, _attributes(element, "xtl", "ytl", "xbr", "ybr"), rotation, task)
    if element.tag == "polygon":
        return polygon_shape(name, re.split(r"[,;]", element.get("points", "")), task)
    detail = f"{element.tag} of {name}"
    if element.tag == "mask":
        xywh = decimals(_attributes(element, "left", "top", "width", "height"))
        text = element.get("rle", "")
        geometry = _trace_mask(text, xywh) if task and xywh else NO_GEOMETRY
        return Shape(name, detail, xywh, geometry=geometry, digest=ShapeDigest(hash(text)))
    if element.tag == "ellipse":
        ellipse = decimals([*_attributes(element, "cx", "cy", "rx", "ry"), rotation])
        return _ellipse_shape(name, detail, ellipse, task) if ellipse else Shape(name, detail)
    geometry = _parse_keypoints(element, name) if task else NO_GEOMETRY
    return Shape(name, detail, remark=Kind.NO_BOX, geometry=geometry)


def _attributes(element: Element, *keys: str) -> list[str]:
    return [element.get(key, "?") for key in keys]


def _trace_mask(text: str, xywh: list[float]) -> ObjectGeometry:
    """Trace the run lengths in `text`, which go along the rows of the mask's box."""
    x, y, width, _ = xywh
    lengths = text.replace(",", " ").split()
    are_numbers = all(each.isdecimal() and len(each) <= _MOST_RUN_DIGITS for each in lengths)
    if not are_numbers or width > limits.MASK_PIXELS:
        return BAD_OUTLINE
    return trace_run_lengths(list(map(int, lengths)), int(width), False, (x, y))


def _ellipse_shape(name: str, detail: str, ellipse: list[float], task: str) -> Shape:
    cx, cy, rx, ry, degrees = ellipse
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_w, half_h = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    xywh = [cx - half_w, cy - half_h, 2 * half_w, 2 * half_h]
    geometry = trace_ellipse(*ellipse) if task else NO_GEOMETRY
    slant = 0 if rx == ry else degrees % 180  # Two ellipses that cross may differ in nothing else.
    digest = ShapeDigest(hash((cx, cy, rx, ry, slant)))
    return Shape(name, detail, xywh, geometry=geometry, digest=digest)


def _parse_keypoints(element: Element, name: str) -> ObjectGeometry:
    if element.tag == "points":
        points = [[*pair.split(","), VISIBLE] for pair in element.get("points", "").split(";")]
        # The label of one point names a keypoint. That of several names their object.
        return NO_GEOMETRY.with_keypoints(points, [name] if len(points) == 1 else [])
    if element.tag == "skeleton":
        joints = element.findall("points")
        points = [[*joint.get("points", "").split(","), _visibility(joint)] for joint in joints]
        names = [class_name(joint.get("label", "")) for joint in joints]
        return NO_GEOMETRY.with_keypoints(points, names)
    return NO_GEOMETRY


def _visibility(joint: Element) -> int:
    if joint.get("outside") == "1":
        return 0
    return 1 if joint.get("occluded") == "1" else VISIBLE


def _with_box_around_keypoints(shape: Shape) -> Shape:
    """Give a box to a skeleton, since CVAT writes none for it."""
    outline = numbers(shape.geometry.labelled_points)
    if shape.xywh or not outline or len(shape.geometry.keypoint_names) < 2:
        return shape
    return shape._replace(xywh=enclosing_xywh(outline), outline=outline, remark=None)
