"""What a split is scored against: the labels that were opened, with their crowds and rules."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import cv2
import numpy as np

from yolo_data.config import Settings
from yolo_data.detect.evaluation.geometry import touching_pairs
from yolo_data.detect.evaluation.objects import (
    Objects,
    annotated_objects,
    corners_from,
    labelled_objects,
    pair_keys,
)
from yolo_data.errors import DataError, StorageError, warn
from yolo_data.graphcore.class_names import class_names, read_class_file
from yolo_data.index import Index
from yolo_data.index.parts import NO_CLASS, Part
from yolo_data.reading.formats.coco.document import Document, key_of, read_document
from yolo_data.reading.formats.coco.ground_truth import CocoPart, LvisRules, polygons_of
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.object_geometry import rotated_outline
from yolo_data.storage.files import Storage
from yolo_data.support.wording import counted

# How far a converter's rounding moves a corner: COCO has two decimals, and fractions have five.
_CORNER_SLACK_PIXELS, _CORNER_SLACK_SHARE = 0.02, 2e-5
# The least area that an object can have is this times the length of its box. A line of one pixel
# has 1, and an object that is partly hidden has less.
_LEAST_THICKNESS = 0.1
# Masks and boxes are rounded, and may be drawn apart.
_AREA_SLACK_PIXELS, _AREA_SLACK_FACTOR = 2, 1.5


@dataclass(frozen=True, eq=False)
class Truth:
    """The true objects of a split, and the ids and the rules with which it is scored."""

    origin: str  # What was read, for messages.
    names: Sequence[str]
    image_ids: Sequence[Any]  # What a results file calls each image of the index.
    category_ids: Sequence[Any] | None  # And each class. Without them, a class is its number.
    objects: Objects
    image_wh: np.ndarray
    lvis: LvisRules | None

    @property
    def rules(self) -> str:
        if self.lvis:
            return "lvis"
        return "coco+difficult" if self.objects.is_difficult.any() else "coco"

    def name_of(self, class_id: int) -> str:
        return self.names[class_id] if class_id < len(self.names) else str(class_id)

    def in_order_of_ids(self, images: list[int]) -> list[int]:
        """Sort images by their ids, as pycocotools does."""
        ids = {image: self.image_ids[image] for image in images}
        are_numbers = all(isinstance(image_id, (int, float)) for image_id in ids.values())
        return sorted(sorted(ids), key=lambda image: ids[image] if are_numbers else str(ids[image]))


class _PartTruth(NamedTuple):
    """The truth of one dataset of a mix. Only an annotation file sets the other fields."""

    objects: Objects
    origin: str = ""
    image_ids: Sequence[Any] = ()
    category_ids: Sequence[Any] | None = None
    lvis: LvisRules | None = None


def read_truth(index: Index, settings: Settings) -> Truth:
    names = class_names(index, settings)
    parts = [_truth_of(index, part_id, names, settings) for part_id in range(len(index.parts))]
    objects = Objects.joined([part.objects for part in parts])
    lvis = LvisRules.joined(part.lvis for part in parts)
    _, origin, image_ids, category_ids, _ = parts[0]
    if len(parts) > 1 or category_ids is None:
        origin, image_ids = index.origin, _ids_from_paths(index.paths())
        category_ids = _usual_ids(names, settings)
    elif not index.parts[0].has_classes_of(index.names):
        category_ids = index.parts[0].ids_by_class(category_ids, len(names))
    return Truth(origin, names, image_ids, category_ids, objects, index.image_wh, lvis)


def _truth_of(index: Index, part_id: int, names: Sequence[str], settings: Settings) -> _PartTruth:
    """Return the truth of one part: from its labels, from a COCO file, or from both."""
    part, images = index.parts[part_id], np.flatnonzero(index.part_ids == part_id)
    coco = None
    if len(images) and part.coco_ids:
        coco = CocoPart.read(index, part_id)
    elif len(images):
        coco = _file_beside_labels(part, index, images, names, settings)
    if coco is None:
        return _PartTruth(labelled_objects(index, images))
    in_file, lvis = annotated_objects(index, coco), coco.lvis_rules()
    if settings.dataset.task == "segment" and settings.dataset.missing_outlines == "box":
        in_file = _with_boxes_as_outlines(in_file)
    origin = coco.document.path
    if not (part.coco_ids or settings.dataset.given("test.annotation")):
        # The file only lies beside the labels, which may have been corrected since.
        labelled = labelled_objects(index, images)
        in_file, differing = _reconcile(labelled, in_file, index.image_wh)
        if len(differing) == len(images):
            return _PartTruth(labelled)
        if len(differing):
            agreeing = counted(len(images) - len(differing), "image")
            origin = f"{part.origin}, and {origin} for the {agreeing} where it agrees"
        if lvis:
            agreed = np.setdiff1d(images, differing).tolist()
            lvis = lvis._replace(complete={image: lvis.complete[image] for image in agreed})
    elif part.coco_ids and (settings.dataset.task == "obb" or len(part.marks.objects)):
        # Only the index has read the file's rotations and difficult objects.
        crowds = in_file.taken(in_file.is_crowd)
        in_file, differing = _reconcile(labelled_objects(index, images), in_file, index.image_wh)
        in_file = Objects.joined([in_file, crowds.taken(np.isin(crowds.images, differing))])
    objects = _with_possible_areas(in_file, coco.document.path)
    return _PartTruth(objects, origin, list(coco.image_ids.values()), coco.category_ids, lvis)


def _with_boxes_as_outlines(objects: Objects) -> Objects:
    """Give a file's objects that have no outline the rectangles that the index gives them."""
    shapes = objects.shapes.copy()
    for row, given in enumerate(objects.shapes):
        if given and not outline_of(given["segmentation"]).outline:
            rectangle = list(rotated_outline(objects.xywh[row].tolist(), 0))
            shapes[row] = {**given, "segmentation": [rectangle]}
    return objects._replace(shapes=shapes)


def _file_beside_labels(
    part: Part, index: Index, images: np.ndarray, names: Sequence[str], settings: Settings
) -> CocoPart | None:
    """Read the COCO file that Graphcore's layout has beside labels in YOLO's format, if any."""
    file = os.path.join(part.root, "annotations", settings.dataset.test.annotation)
    if not (part.root and Storage().is_file(file)) or settings.dataset.val_fraction:
        return None
    if settings.dataset.task == "pose" and not settings.dataset.given("test.annotation"):
        return None
    try:
        document, is_as_read = read_document(file), part.has_classes_of(index.names)
        present = index.box_rows[np.isin(index.box_images(), images), 0]
        used = np.flatnonzero(np.isin(part.class_of, present)).tolist()
        categories = _category_ids_in(document, used, names if is_as_read else part.names, settings)
        image_ids = _image_ids_in(document, [index.path(image) for image in images])
    except StorageError:
        raise
    except DataError as error:
        warn(f"{error} The split's own labels are the truth instead.")
        return None
    # The file may know of more classes than the labels do.
    class_of = [*part.class_of, *[NO_CLASS] * len(categories)]
    if is_as_read:
        class_of = list(range(len(categories)))
    return CocoPart(document, dict(zip(images.tolist(), image_ids)), categories, class_of)


def _usual_ids(names: Sequence[str], settings: Settings) -> list[Any] | None:
    """Return COCO's category ids if the classes are COCO's, so that results can be submitted."""
    class_file = read_class_file(settings)
    if not names or class_file.names != tuple(names) or len(class_file.category_ids) != len(names):
        return None
    return list(map(_number_or_text, class_file.category_ids))


def _image_ids_in(document: Document, paths: list[str]) -> list[Any]:
    """Find each image by its file's name, or else by that name as a number."""
    by_stem = {_stem(image["file_name"]): image for image in document.images.values()}
    found = [
        by_stem.get(stem) or document.images.get(key_of(_number_or_text(stem)))
        for stem in map(_stem, paths)
    ]
    if None in found:
        raise DataError(f"{document.path} does not list {paths[found.index(None)]}.")
    ids = [image["id"] for image in filter(None, found)]
    if len(set(map(key_of, ids))) < len(ids):
        raise DataError(f"Images that share a name cannot be told apart in {document.path}.")
    return ids


def _category_ids_in(
    document: Document, used: list[int], names: Sequence[str], settings: Settings
) -> list[Any]:
    """Find each class by its name, or else by `coco_91_class`."""
    by_name = {category.name: category.id for category in document.categories.values()}
    if names and all(name in by_name for name in names):
        return [by_name[name] for name in names]
    keys = read_class_file(settings).category_ids
    for class_id in used or [0]:  # Even a split without boxes needs some category.
        if class_id >= len(keys) or keys[class_id] not in document.categories:
            raise DataError(
                f"'coco_91_class' in {settings.model.class_name_path} does not give class "
                f"{class_id} a category of {document.path}."
            )
    return [document.categories[key].id if key in document.categories else None for key in keys]


def _ids_from_paths(paths: list[str]) -> Sequence[Any]:
    """Use the shortest form that tells the images apart: numbers as in COCO, stems, or paths."""
    stems = list(map(_stem, paths))
    ids = list(map(int, stems)) if all(map(str.isdecimal, stems)) else stems
    if len(set(ids)) == len(paths):
        return ids
    if len(set(paths)) < len(paths):  # A mix may hold an image twice.
        return range(len(paths))
    top = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  They may be URLs.
    return [path[top:] for path in paths]


def _stem(path: str) -> str:
    return Path(path.replace("\\", "/")).stem


def _number_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _reconcile(
    labelled: Objects, in_file: Objects, image_wh: np.ndarray
) -> tuple[Objects, np.ndarray]:
    """Combine the index's labels with a COCO file, which must not override them.

    Returns the true objects, and the images in which the labels differ from the file. Those images
    keep their labels. The others take the file's crowds, areas and unrounded boxes, which labels in
    YOLO's format cannot hold. Outlines and keypoints always come from the labels.
    """
    wh = image_wh[in_file.images]
    label_corners = corners_from(labelled.xywh)
    file_corners = corners_from(in_file.xywh).clip(0, np.tile(wh, 2))
    slack = _CORNER_SLACK_PIXELS + _CORNER_SLACK_SHARE * wh.max(1)
    labels, rows = touching_pairs(
        label_corners,
        pair_keys(labelled.images, labelled.classes),
        file_corners,
        pair_keys(in_file.images, in_file.classes),
    )
    is_same = np.abs(label_corners[labels] - file_corners[rows]).max(1) <= slack[rows]
    is_same &= ~(labelled.is_crowd[labels] | in_file.is_crowd[rows])
    label_of = _label_of_each_row(labels[is_same], rows[is_same], len(in_file.images))
    is_not_in_file = ~np.isin(np.arange(len(label_corners)), label_of)
    is_unlabelled = (label_of < 0) & ~in_file.is_crowd
    differing = np.union1d(labelled.images[is_not_in_file], in_file.images[is_unlabelled])
    has_label = label_of >= 0
    shapes, is_difficult = in_file.shapes.copy(), in_file.is_difficult.copy()
    is_difficult[has_label] = labelled.is_difficult[label_of[has_label]]
    for row in np.flatnonzero(has_label).tolist():
        label_shapes = labelled.shapes[label_of[row]]
        lacks_area = bool(shapes[row] and shapes[row].get("lacks_area"))
        shapes[row] = {**label_shapes, "lacks_area": lacks_area} if label_shapes else None
    in_file = in_file._replace(shapes=shapes, is_difficult=is_difficult)
    kept = labelled.taken(np.isin(labelled.images, differing))
    return Objects.joined([in_file.taken(~np.isin(in_file.images, differing)), kept]), differing


def _label_of_each_row(labels: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Assign labels to a file's rows, from pairs that are equal. A row without one gets -1.

    Two rows share a label only if the file repeats an object.
    """
    label_of, used = np.full(row_count, -1), set()
    label_of[rows] = labels
    settled = set()
    for row, label in sorted(zip(rows.tolist(), labels.tolist())):
        if row not in settled and label not in used:
            label_of[row] = label
            settled.add(row)
            used.add(label)
    return label_of


def _with_possible_areas(objects: Objects, path: str) -> Objects:
    """Replace the areas that a converter has made up, with a warning.

    Areas matter, since they sort objects by size and set how far a keypoint may be off.
    """
    sides = np.abs(objects.xywh[:, 2:])
    box_areas = sides.prod(1)
    least = np.minimum(_LEAST_THICKNESS * sides.max(1), _LEAST_THICKNESS * box_areas)
    most = _AREA_SLACK_FACTOR * (sides + _AREA_SLACK_PIXELS).prod(1)
    is_impossible = ((objects.areas < least) | (objects.areas > most)) & ~objects.is_crowd
    if not is_impossible.any():
        return objects
    # A placeholder is no truer where it happens to fit the box.
    is_made_up = np.isin(objects.areas, objects.areas[is_impossible]) & (objects.areas != box_areas)
    first = is_impossible.argmax()
    warn(
        f"{path} gives {counted(int(is_made_up.sum()), 'object')} an area that cannot be true, "
        f"such as {objects.areas[first]:g} for a box of {sides[first, 0]:g}x{sides[first, 1]:g}. "
        "Scores use the area of the outline or the box instead. Correct or remove 'area'."
    )
    areas, shapes = objects.areas.copy(), objects.shapes.copy()
    for row in np.flatnonzero(is_made_up).tolist():
        polygons = polygons_of(shapes[row]["segmentation"]) if shapes[row] else []
        within_outline = sum(cv2.contourArea(polygon.astype(np.float32)) for polygon in polygons)
        areas[row] = within_outline or box_areas[row]
        if shapes[row] and not within_outline:
            shapes[row] = {**shapes[row], "lacks_area": True}
    return objects._replace(areas=areas, shapes=shapes)
