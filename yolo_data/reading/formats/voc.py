"""Pascal VOC's format: an XML file for each image."""

from __future__ import annotations

from typing import Iterator
from xml.etree.ElementTree import Element

from yolo_data.reading.discovery.image_lists import is_image_set
from yolo_data.reading.discovery.view import Survey
from yolo_data.reading.formats.base import LabelFile, Rank, ReadContext
from yolo_data.reading.formats.file_per_image import FilePerImage
from yolo_data.reading.labels.object_geometry import ObjectGeometry
from yolo_data.reading.labels.shapes import ImageShapes, Shape, box_shape, polygon_shape
from yolo_data.storage.textfiles import parse_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_TRUE_VALUES = ("1", "true")


class Voc(FilePerImage):
    name, title = "voc", "Pascal VOC"
    suffixes = (".xml",)
    pattern = r"<annotation[\s>]"
    rank = Rank.COMMON_LABELS
    label_folders = ("Annotations", "annotations", "labels")
    mismatch = "is not a Pascal VOC file: its root is not <annotation>"

    def takes_by_name(self, path: str) -> bool:
        return is_image_set(path) or self.has_suffix(path)

    def paired_files(self, context: ReadContext, survey: Survey) -> list[str]:
        """Files with their images' names are labels even if they are damaged, and then say so."""
        groups = survey.groups_with(self.suffixes)
        return next((group.paired for group in groups if group.paired), [])

    def parse(self, file: LabelFile, task: str) -> ImageShapes | None:
        root = parse_xml(file.content, file.path)
        if root.tag != "annotation":
            return None
        shapes = []
        for element in _objects_in(root):
            if (element.findtext("difficult") or "").strip().lower() in _TRUE_VALUES:
                shapes += [shape._replace(is_difficult=True) for shape in _shapes_of(element, task)]
            else:
                shapes += _shapes_of(element, task)
        return ImageShapes((root.findtext("size/width"), root.findtext("size/height")), shapes)


def _objects_in(parent: Element) -> Iterator[Element]:
    """Tools wrap objects in `objects`, or nest them. A `part` has a box too, but is no object."""
    for element in parent:
        if element.tag == "object":
            yield element
        if len(element) and element.tag not in ("part", "parts", "bndbox"):
            yield from _objects_in(element)


def _shapes_of(element: Element, task: str) -> list[Shape]:
    """Return a shape for each box of an object, or else for each of its polygons."""
    name = (element.findtext("name") or "").strip()
    boxes = element.findall("bndbox")
    if not boxes and (polygons := element.findall("polygon")):
        return [polygon_shape(name, _coordinates(polygon), task) for polygon in polygons]
    rotation = _rotation_of(element)
    shapes = []
    for box in boxes or [element]:
        corners = [(box.findtext(tag) or box.get(tag) or "?").strip() for tag in _CORNERS]
        shapes.append(box_shape(name, corners, rotation, task))
    if task and len(shapes) == 1 and (polygons := element.findall("polygon")):
        geometry = ObjectGeometry.of_polygons(map(_coordinates, polygons))
        return [shapes[0]._replace(geometry=geometry)]
    return shapes


def _rotation_of(element: Element) -> str:
    if element.find("attributes") is None:  # A search by a path takes longer than all else here.
        return "0"
    return element.findtext("attributes/attribute[name='rotation']/value") or "0"


def _coordinates(polygon: Element) -> list[str]:
    """Read `x1`, `y1`, `x2` and so on, or points that each hold an `x` and a `y`."""
    leaves = [(leaf.tag.rstrip("0123456789"), (leaf.text or "").strip()) for leaf in polygon.iter()]
    xs = [text for axis, text in leaves if axis == "x"]
    ys = [text for axis, text in leaves if axis == "y"]
    if len(xs) != len(ys):
        return []
    return [value for point in zip(xs, ys) for value in point]
