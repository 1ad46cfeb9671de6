"""CVAT's format "for images": one XML file for many images."""

from __future__ import annotations

import math
import re
from xml.etree.ElementTree import Element

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind
from yolo_data.reading.formats.shapes import (
    ImageEntry,
    ImageShapes,
    Shape,
    ShapeFile,
    box_shape,
    class_name,
    decimals,
    polygon_shape,
    with_poses,
)
from yolo_data.reading.labels import tracing
from yolo_data.reading.labels.coordinates import enclosing_xywh, numbers
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry
from yolo_data.storage.files import read_xml
from yolo_data.support import limits

SPLIT_HINT = re.compile(r"""\ssubset=["']([^"']*)|\sname=["']([^"']*[/\\])""")


def read_file(path: str, task: str) -> ShapeFile:
    root = read_xml(path, limits.XML_BYTES)
    if root.tag != "annotations":
        raise DataError(f"{path} is not a CVAT file: its root is not <annotations>.")
    if root.find("track") is not None:
        raise DataError(f"{path} holds the tracks of a video. Export it as 'CVAT for images'.")
    names = [
        class_name(label.findtext("name") or "")
        for label in root.iterfind("meta//labels/label")
        if label.findtext("type") != "tag" and not label.findtext("parent")  # A skeleton's joint.
    ]
    return ShapeFile([_entry(image, path, task) for image in root.iterfind("image")], names)


def _entry(image: Element, path: str, task: str) -> ImageEntry:
    if not (name := image.get("name")):
        raise DataError(f"{path}: an <image> has no 'name'.")
    size = (image.get("width"), image.get("height"))
    shapes = [_shape(element, task) for element in image]
    if task:
        shapes = list(map(_with_drawing, shapes, image))
    if task == "pose":
        groups = [element.get("group_id") or element for element in image]
        shapes = with_poses(shapes, groups)
        shapes = list(map(_around_its_keypoints, shapes))
    return ImageEntry(name, image.get("subset", ""), ImageShapes(size, shapes))


def _shape(element: Element, task: str) -> Shape:
    def values(*keys: str) -> list[str]:
        return [element.get(key, "?") for key in keys]

    name, rotation = class_name(element.get("label", "")), element.get("rotation", "0")
    if element.tag == "box":
        return box_shape(name, values("xtl", "ytl", "xbr", "ybr"), rotation, task)
    if element.tag == "polygon":
        return polygon_shape(name, re.split(r"[,;]", element.get("points", "")), task)
    detail = f"{element.tag} of {name}"
    if element.tag == "mask":
        digest = [hash(element.get("rle"))] * 2  # It tells two masks with one box apart.
        return Shape(name, detail, decimals(values("left", "top", "width", "height")), digest)
    if element.tag == "ellipse":
        ellipse = decimals([*values("cx", "cy", "rx", "ry"), rotation])
        return Shape(name, detail, ellipse and _around_ellipse(*ellipse), ellipse or ())
    return Shape(name, detail, remark=Kind.NO_BOX)


def _with_drawing(shape: Shape, element: Element) -> Shape:
    if element.tag == "ellipse" and shape.xywh:
        return shape._replace(drawn=tracing.ellipse(*shape.outline))
    if element.tag == "mask" and shape.xywh:
        runs, (x, y, width, _) = element.get("rle", "").replace(",", " ").split(), shape.xywh
        if not all(run.isdecimal() and len(run) < 12 for run in runs) or width > limits.MASK_PIXELS:
            return shape._replace(drawn=ObjectGeometry(faults=(Kind.BAD_OUTLINE,)))
        return shape._replace(drawn=tracing.from_runs([*map(int, runs)], int(width), False, (x, y)))
    if element.tag == "points":
        points = [pair.split(",") for pair in element.get("points", "").split(";")]
        names = [shape.name] * (len(points) == 1)  # The label of several is their object's.
        return shape._replace(drawn=NO_GEOMETRY.with_keypoints([(*xy, 2) for xy in points], names))
    if element.tag == "skeleton":
        joints = element.findall("points")
        points = [[*joint.get("points", "").split(","), _visibility(joint)] for joint in joints]
        names = [class_name(joint.get("label", "")) for joint in joints]
        return shape._replace(drawn=NO_GEOMETRY.with_keypoints(points, names))
    return shape


def _visibility(joint: Element) -> str:
    return "0" if joint.get("outside") == "1" else "1" if joint.get("occluded") == "1" else "2"


def _around_its_keypoints(shape: Shape) -> Shape:
    """A skeleton has no box of its own."""
    outline = numbers(shape.drawn.labelled_points)
    if shape.xywh or not outline or len(shape.drawn.keypoint_names) < 2:
        return shape
    return shape._replace(xywh=enclosing_xywh(outline), outline=outline, remark=None)


def _around_ellipse(cx: float, cy: float, rx: float, ry: float, degrees: float) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_w, half_h = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return [cx - half_w, cy - half_h, 2 * half_w, 2 * half_h]
