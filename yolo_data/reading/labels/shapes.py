"""Named shapes in pixels, which most labelling tools write, and how they become labels.

A parser gives an `ImageShapes` for each image. Class ids come later, once all names are known.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind
from yolo_data.index.parts import ANY_CLASS
from yolo_data.reading.labels.fields import class_name, decimals
from yolo_data.reading.labels.image_labels import ImageLabels, ShapeDigest
from yolo_data.reading.labels.masks import PngMask, with_png_masks
from yolo_data.reading.labels.object_geometry import (
    NO_GEOMETRY,
    ObjectGeometry,
    Outline,
    enclosing_xywh,
    rotated_outline,
)
from yolo_data.support import limits

_NOT_OBJECTS = (Kind.NO_BOX, Kind.IGNORED_REGION, Kind.NOT_A_ROW)  # Their names are not classes.
_UPRIGHT = ObjectGeometry(is_oriented=True)


class Shape(NamedTuple):
    name: str  # Of its class.
    detail: str  # How a note describes it.
    xywh: Sequence[float] | None = None  # Its enclosing box, if it has one.
    outline: Outline = ()
    remark: Kind | None = None  # What to note. Without a box, it is the reason why.
    line: int = 0
    geometry: ObjectGeometry = NO_GEOMETRY  # Only if a task needs it.
    masks: tuple[PngMask, ...] = ()  # They join `geometry` once the size of their image is known.
    is_difficult: bool = False
    region: Sequence[float] | None = None  # The x, y, w, h of a crowd, or of a region to ignore.
    digest: ShapeDigest | None = None  # Only where there is no `outline` to tell it from others.


class ImageShapes(NamedTuple):
    size: Sequence[Any]  # The width and height that the file states, or None for each.
    shapes: Sequence[Shape]
    has_class_ids: bool = False  # Whether the shapes' names are numbers that count from 0.


def box_shape(name: str, corners: Sequence[Any], rotation: Any, task: str) -> Shape:
    """Take x0, y0, x1, y1 as they are written, and CVAT's angle in degrees."""
    detail = f"{name} at {' '.join(map(str, corners))}"
    values = decimals([*corners, rotation])
    if values is None:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS)
    x0, y0, x1, y1, degrees = values
    xywh = (x0, y0, x1 - x0, y1 - y0)
    if not degrees or min(xywh[2:]) <= 0:
        return Shape(name, detail, xywh, geometry=_UPRIGHT)
    outline = rotated_outline(xywh, degrees)
    if not task:
        return Shape(name, detail, enclosing_xywh(outline), outline, Kind.ROTATED)
    geometry = ObjectGeometry.of_polygons([outline])
    return Shape(name, detail, enclosing_xywh(outline), outline, geometry=geometry)


def polygon_shape(name: str, coordinates: Sequence[Any], task: str, line: int = 0) -> Shape:
    """Take x, y, x, y and so on as they are written."""
    detail = f"{name} at {' '.join(map(str, coordinates[:8]))}"
    outline = decimals(coordinates)
    if not outline or len(outline) % 2:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS, line=line)
    geometry = ObjectGeometry.of_polygons([outline]) if task else NO_GEOMETRY
    return Shape(name, detail, enclosing_xywh(outline), outline, line=line, geometry=geometry)


def attach_keypoints(shapes: Sequence[Shape], groups: Sequence[Any]) -> list[Shape]:
    """Give loose keypoints to the object of their group, or to the only object that there is.

    `groups` has each shape's group, or None.
    """
    objects = [number for number, shape in enumerate(shapes) if shape.xywh]
    owner_of = {groups[number]: number for number in objects if groups[number] is not None}
    if len(objects) == 1:
        owner_of[None] = objects[0]
    result = dict(enumerate(shapes))
    for number, shape in enumerate(shapes):
        owner = owner_of.get(groups[number])
        if shape.xywh or not shape.geometry.keypoints or owner is None:
            continue
        known, added = result[owner].geometry, shape.geometry
        if set(known.keypoint_names).isdisjoint(added.keypoint_names):
            names = (*known.keypoint_names, *added.keypoint_names)
            geometry = known.with_keypoints([*known.keypoints, *added.keypoints], names)
            result[owner] = result[owner]._replace(geometry=geometry)
            del result[number]
    return list(result.values())


def skeleton_of(images: Iterable[ImageShapes]) -> Skeleton:
    """Join the names that the objects give their keypoints, the longest list first."""
    shapes = (shape for image in images for shape in image.shapes)
    lists = {tuple(shape.geometry.keypoint_names) for shape in shapes if shape.xywh}
    return Skeleton.of_lists(sorted(lists, key=lambda names: (-len(names), names)))


def used_names(images: Iterable[ImageShapes]) -> set[str]:
    shapes = (shape for image in images for shape in image.shapes)
    return {shape.name for shape in shapes if shape.remark not in _NOT_OBJECTS} - {""}


def number_classes(
    images: Iterable[ImageShapes], declared: Iterable[str] = ()
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the names of the classes, and the class of each spelling.

    The declared names come first, in their order, and then the others that are used, sorted.
    Spellings that look alike are one class. It is named by the first, since another spelling could
    sort differently and change the ids.
    """
    names: list[str] = []
    by_look: dict[str, int] = {}
    class_ids = {}
    for spelling in (*declared, *sorted(used_names(images))):
        class_ids[spelling] = by_look.setdefault(class_name(spelling), len(names))
        if class_ids[spelling] == len(names):
            names.append(spelling)
    return tuple(names), class_ids


def count_class_ids(names: Iterable[str]) -> int:
    """Return how many classes it takes to include each of the names that is a class id."""
    ids = [int(name) for name in names if name.isdecimal() and float(name) < limits.CLASSES]
    return max(ids, default=-1) + 1


def labels_from(
    path: str,
    image_shapes: ImageShapes,
    class_ids: Mapping[str, int],
    header: Header,
    task: str,
    image_name: str = "its image",
) -> ImageLabels:
    """Apply the rules on boxes to an image's shapes, which are written in the file `path`."""
    labels = ImageLabels(path)
    labels.set_image(header, image_shapes.size, image_name)
    for shape in image_shapes.shapes:
        name, detail, line = shape.name, shape.detail, shape.line
        identity = shape.digest or shape.outline  # It tells apart objects that have one box.
        if shape.region and (name in class_ids or not name):
            labels.add_region(class_ids[name] if name else ANY_CLASS, shape.region)
        if name not in class_ids and shape.remark not in _NOT_OBJECTS:
            labels.note(Kind.BAD_CLASS, line, detail if name else f"no name{detail}")
        elif shape.xywh is None:
            labels.note(shape.remark or Kind.NOT_NUMBERS, line, detail)
        elif labels.add_pixels(class_ids[name], shape.xywh, line, detail, identity):
            if shape.is_difficult:
                labels.set_last_difficult()
            if shape.remark:
                labels.note_last(shape.remark, line, detail)
            if task:
                geometry = with_png_masks(shape.geometry, shape.masks, header)
                labels.set_last_geometry(geometry, line, detail)
    return labels
