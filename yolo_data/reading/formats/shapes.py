"""Named shapes in pixels, which is what most labelling tools write."""

from __future__ import annotations

import unicodedata
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.index.notes import Kind
from yolo_data.index.parts import ANY_CLASS
from yolo_data.reading.labels.boxes import ImageLabels
from yolo_data.reading.labels.coordinates import Outline, enclosing_xywh, numbers, rotated_outline
from yolo_data.reading.labels.drawn import NO_GEOMETRY, ObjectGeometry, outlined
from yolo_data.reading.labels.png_masks import PngMask, with_masks

_NOT_OBJECTS = (Kind.NO_BOX, Kind.IGNORED_REGION, Kind.NOT_A_ROW)  # Their names are not classes.
_UPRIGHT = ObjectGeometry(is_oriented=True)


class Shape(NamedTuple):
    name: str
    detail: str  # How a note describes it.
    xywh: Sequence[float] | None = None  # Its enclosing box, if it has one.
    outline: Outline = ()
    remark: Kind | None = None  # What to note. Without a box, it is the reason why.
    line: int = 0
    drawn: ObjectGeometry = NO_GEOMETRY  # Only if a task needs it.
    masks: tuple[PngMask, ...] = ()  # They join `drawn` once the size of their image is known.
    is_difficult: bool = False
    region: Sequence[float] | None = None  # The x, y, w, h of a crowd, or of a region to ignore.


class ImageShapes(NamedTuple):
    size: Sequence[Any]  # The width and height that the file states, or None for each.
    shapes: Sequence[Shape]
    has_class_ids: bool = False  # Whether the shapes' names are numbers that count from 0.


class ImageEntry(NamedTuple):
    """One image of a file that describes many."""

    written_path: str
    subset: str  # The tool's own name for its split, if any.
    labelled: ImageShapes


class ShapeFile(NamedTuple):
    entries: Sequence[ImageEntry]
    names: Sequence[str] = ()  # The classes that it declares, in their order.

    @property
    def has_class_ids(self) -> bool:
        return all(entry.labelled.has_class_ids for entry in self.entries)


def box_shape(name: str, corners: Sequence[Any], rotation: Any, task: str) -> Shape:
    """Take x0, y0, x1, y1 as they are written, and CVAT's angle in degrees."""
    detail, values = f"{name} at {' '.join(map(str, corners))}", decimals([*corners, rotation])
    if values is None:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS)
    x0, y0, x1, y1, degrees = values
    xywh = (x0, y0, x1 - x0, y1 - y0)
    if not degrees or min(xywh[2:]) <= 0:
        return Shape(name, detail, xywh, drawn=_UPRIGHT)
    outline = rotated_outline(xywh, degrees)
    if task:
        return Shape(name, detail, enclosing_xywh(outline), outline, drawn=outlined([outline]))
    return Shape(name, detail, enclosing_xywh(outline), outline, Kind.ROTATED)


def polygon_shape(name: str, coordinates: Sequence[Any], task: str, line: int = 0) -> Shape:
    detail, outline = f"{name} at {' '.join(map(str, coordinates[:8]))}", decimals(coordinates)
    if not outline or len(outline) % 2:
        return Shape(name, detail, remark=Kind.NOT_NUMBERS, line=line)
    drawn = outlined([outline]) if task else NO_GEOMETRY
    return Shape(name, detail, enclosing_xywh(outline), outline, line=line, drawn=drawn)


def with_poses(shapes: Sequence[Shape], groups: Sequence[Any]) -> list[Shape]:
    """Give loose keypoints to the object of their group, or to the only object that there is."""
    objects = [place for place, shape in enumerate(shapes) if shape.xywh]
    owner_of = {groups[place]: place for place in objects if groups[place] is not None}
    if len(objects) == 1:
        owner_of[None] = objects[0]
    result = dict(enumerate(shapes))
    for place, shape in enumerate(shapes):
        owner = owner_of.get(groups[place])
        if shape.drawn.keypoints and not shape.xywh and owner is not None:
            own, more = result[owner].drawn, shape.drawn
            if set(own.keypoint_names).isdisjoint(more.keypoint_names):
                names = (*own.keypoint_names, *more.keypoint_names)
                drawn = own.with_keypoints([*own.keypoints, *more.keypoints], names)
                result[owner] = result[owner]._replace(drawn=drawn)
                del result[place]
    return list(result.values())


def skeleton_of(images: Iterable[ImageShapes], task: str) -> Skeleton | None:
    if not task:
        return None
    lists = {tuple(s.drawn.keypoint_names) for image in images for s in image.shapes if s.xywh}
    return Skeleton.of_lists(sorted(lists, key=lambda names: (-len(names), names)))


def class_name(text: str) -> str:
    """Make names that look the same one class, however their spaces and accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def decimals(fields: Sequence[Any]) -> list[float] | None:
    return numbers(fields) or numbers([str(field).replace(",", ".") for field in fields])


def names_of(images: Iterable[ImageShapes]) -> set[str]:
    shapes = (shape for image in images for shape in image.shapes)
    return {shape.name for shape in shapes if shape.remark not in _NOT_OBJECTS} - {""}


def labels_from(
    path: str,
    labelled: ImageShapes,
    class_ids: Mapping[str, int],
    header: Header,
    what: str,
    task: str,
) -> ImageLabels:
    """`path` is the file that holds the shapes, and `what` is how it calls the image."""
    labels = ImageLabels(path)
    labels.take_stated_size(labelled.size, header, what)
    for shape in labelled.shapes:
        name, detail, xywh, outline, remark, line, drawn, masks, is_difficult, region = shape
        if region and (name in class_ids or not name):
            labels.add_region(class_ids[name] if name else ANY_CLASS, region, header)
        if name not in class_ids and remark not in _NOT_OBJECTS:
            labels.note(Kind.BAD_CLASS, line, detail if name else f"no name{detail}")
        elif xywh is None:
            labels.note(remark or Kind.NOT_NUMBERS, line, detail)
        elif labels.add_pixels(class_ids[name], xywh, header, detail, line, outline):
            if is_difficult:
                labels.call_last_difficult()
            if remark:
                labels.note_last(remark, line, detail)
            if task:
                labels.mark_last(with_masks(drawn, masks, header), line, detail)
    return labels
