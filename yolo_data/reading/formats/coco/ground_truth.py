"""What a COCO file says beyond an Index, which scores and exports need.

That is its uncleaned boxes, its ids, areas, run-length masks and crowds, and the rules of LVIS.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index import Index
from yolo_data.index.geometry import Skeleton, points_in, polygons_in
from yolo_data.index.parts import NO_CLASS, CocoIds
from yolo_data.reading.formats.coco.document import (
    CATEGORY,
    CROWD,
    IGNORED,
    IMAGE,
    STATUS,
    XYWH,
    Document,
    are_regions,
    is_annotation,
    key_of,
    read_document,
    repeated_objects,
)
from yolo_data.reading.labels.fields import number_or_zero
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.object_geometry import (
    NO_GEOMETRY,
    is_stored_size,
    upright_points,
    upright_xywh,
)
from yolo_data.storage.files import Storage
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}  # Of LVIS's categories.
ABSENT, INCOMPLETE = "neg_category_ids", "not_exhaustive_category_ids"  # Keys of LVIS's images.

_KNOWN_KEYS = {
    "images": {"id", "file_name", "width", "height"},
    "categories": {"id", "name", "supercategory", "keypoints", "skeleton"},
    "annotations": {
        *("id", "image_id", "category_id", "bbox", "bbox_mode", "area", "iscrowd", "ignore"),
        *("segmentation", "keypoints", "num_keypoints"),
    },
}
_SLACK_PIXELS, _SLACK_SHARE = 1e-3, 1e-6  # What rounding and float32 do to a corner.


class TrueBoxes(NamedTuple):
    images: np.ndarray  # (M,) int64, the position of each box's image among those asked for
    classes: np.ndarray  # (M,) int64, from 0
    xywh: np.ndarray  # (M, 4) float64, top left corner and size in original pixels
    areas: np.ndarray  # (M,) float64. An annotation file gives the mask's, which COCO sorts by.
    is_crowd: np.ndarray  # (M,) bool
    shapes: np.ndarray  # (M,) objects: None, or a dict of COCO's `segmentation` and `keypoints`


def true_boxes(
    document: Document, ids: CocoIds, turned: Mapping[int, Header], skeleton: Skeleton | None
) -> TrueBoxes:
    """Return the annotations of the images and categories in `ids`, numbered as they are there.

    `turned` has the headers of the images that EXIF turns, by those numbers. Without a
    `skeleton`, no shapes are read.
    """

    def area_and_shapes(item: dict[str, Any]) -> tuple[float, dict[str, Any] | None]:
        shapes = {key: item.get(key) for key in ("segmentation", "keypoints")} if skeleton else None
        return number_or_zero(item.get("area")), shapes

    matched = _match_annotations(document, ids)
    all_rows = _parse_again(document.path, area_and_shapes).get("annotations") or []
    rows = [all_rows[position] for position in matched.positions.tolist()]
    stated_areas = np.array([area for area, _ in rows], float)
    shapes = np.array([each for _, each in rows], object)
    if skeleton and skeleton.names:
        keys = list(document.annotations.category_codes)
        for each, code in zip(shapes, matched.table[:, CATEGORY].astype(int).tolist()):
            category = document.categories.get(keys[code])
            given = np.reshape(NO_GEOMETRY.with_keypoints(each["keypoints"]).keypoints, (-1, 3))
            arranged = skeleton.arrange(given, category.keypoints if category else ())
            each["keypoints"] = [] if arranged is None else arranged.ravel().tolist()
    images, xywh = matched.images, matched.table[:, XYWH].copy()
    for row in np.flatnonzero(np.isin(images, list(turned))):
        header = turned[images[row]]
        if _is_in_stored_frame(document, ids.image_ids[images[row]], header):
            xywh[row] = upright_xywh(xywh[row], header)
            if skeleton:
                shapes[row] = _upright_shapes(shapes[row], header)
    has_area = stated_areas > 0
    areas = np.where(has_area, stated_areas, np.abs(xywh[:, 2] * xywh[:, 3]))
    if skeleton:
        for each in shapes[~has_area]:
            each["lacks_area"] = True
    return TrueBoxes(images, matched.classes, xywh, areas, are_regions(matched.table), shapes)


def _upright_shapes(shapes: dict[str, Any], image: Header) -> dict[str, Any]:
    geometry = outline_of(shapes["segmentation"]).with_keypoints(shapes["keypoints"])
    keypoints = np.reshape(geometry.keypoints, (-1, 3))
    keypoints[:, :2] = upright_points(keypoints[:, :2], image)
    points = upright_points(points_in(geometry.outline), image)
    polygons = [polygon.ravel().tolist() for polygon in polygons_in(points)]
    return {"segmentation": polygons, "keypoints": keypoints.ravel().tolist()}


class LvisRules(NamedTuple):
    """What an LVIS file says beyond COCO's: for which classes each image was searched."""

    # By image, the classes whose objects all have a label there. A mix may have other images too.
    complete: dict[int, set[int]]
    frequencies: dict[int, str]  # By class, a key of FREQUENCIES.

    @classmethod
    def joined(cls, parts: Sequence[LvisRules]) -> LvisRules:
        return cls(
            {image: classes for part in parts for image, classes in part.complete.items()},
            {key: letter for part in reversed(parts) for key, letter in part.frequencies.items()},
        )

    def may_be_unlabelled(self, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Say of each detection whether it may be right although no true object matches it."""
        pairs = [(image, c) for image, found in self.complete.items() for c in found]
        known = np.reshape(np.array(pairs, np.int64), (-1, 2))
        is_complete = np.isin(images * 2**32 + classes, known[:, 0] * 2**32 + known[:, 1])
        return np.asarray(np.isin(images, list(self.complete)) & ~is_complete)


def is_lvis(document: Document) -> bool:
    return any(ABSENT in entry or INCOMPLETE in entry for entry in document.images.values())


def lvis_rules(
    document: Document, ids: CocoIds, images: Sequence[int], class_of: Sequence[int]
) -> LvisRules:
    """`images` and `class_of` give the index's number for each image and category in `ids`."""
    names = {key: category.name for key, category in document.categories.items()}
    positions = _positions_of(names, ids.category_ids, names).tolist()
    position_of = {key: position for key, position in zip(names, positions) if position >= 0}

    def positions_in(category_ids: Any) -> set[int]:
        keys = map(key_of, category_ids) if isinstance(category_ids, list) else ()
        return {position_of[key] for key in keys if key in position_of}

    annotations, present = document.annotations, defaultdict(list)
    image_keys, category_keys = list(annotations.image_codes), list(annotations.category_codes)
    codes = annotations.table()[document.rows][:, [IMAGE, CATEGORY]].astype(int)
    for image_code, category_code in codes.tolist():
        present[image_keys[image_code]].append(category_keys[category_code])
    # Classes that were merged are complete only where each of them is.
    members = Counter(class_of[position] for position in set(position_of.values()))
    complete = {}
    for image, key in zip(images, map(key_of, ids.image_ids)):
        entry = document.images.get(key, {})
        searched = positions_in(present[key]) | positions_in(entry.get(ABSENT))
        exhausted = searched - positions_in(entry.get(INCOMPLETE))
        found = Counter(class_of[position] for position in exhausted)
        complete[image] = {c for c in found if c != NO_CLASS and found[c] == members[c]}

    categories = _categories_in(_parse_again(document.path, lambda item: None))
    frequencies = {}
    for letter in FREQUENCIES:  # A merged class is as frequent as its most frequent member.
        for key, position in position_of.items():
            if categories[key].get("frequency") == letter:
                frequencies[class_of[position]] = letter
    return LvisRules(complete, frequencies)


class Original(NamedTuple):
    """What a file says of an object, and an Index does not keep."""

    id: Any
    area: float | None
    runs: dict[str, Any] | None  # Its run-length mask, if that is one of the upright image.


class Region(NamedTuple):
    """A crowd, or a region that is marked to be ignored. It is in pixels of the upright image."""

    original: Original
    class_id: int
    xywh: Sequence[float]
    is_crowd: bool
    segmentation: Any  # As the file has it.
    turned: Header | None  # Only if `segmentation` was made before EXIF turned the image.

    def polygons(self) -> list[np.ndarray]:
        points = points_in(outline_of(self.segmentation).outline)
        return polygons_in(upright_points(points, self.turned) if self.turned else points)


@dataclass(frozen=True)
class Originals:
    """What an index's COCO files say. Images and classes from other formats have no entries."""

    image_ids: dict[int, Any] = field(default_factory=dict)  # By image.
    categories: dict[int, dict[str, Any]] = field(default_factory=dict)  # By class, as in the file.
    objects: dict[int, Original] = field(default_factory=dict)  # By row of `box_rows`.
    regions: dict[int, list[Region]] = field(default_factory=dict)  # By image.
    other_keys: set[str] = field(default_factory=set)  # The keys in the files that are not read.


def region_count(index: Index) -> int:
    """Count the crowds and ignored regions that an index's COCO files have for it."""
    return sum(int(are_regions(matched.table).sum()) for _, _, matched in _match_parts(index))


def originals_of(index: Index) -> Originals:
    originals = Originals()

    def id_area_and_mask(item: dict[str, Any]) -> tuple[Any, Any, Any]:
        originals.other_keys.update(item.keys() - _KNOWN_KEYS["annotations"])
        segmentation = item.get("segmentation")
        may_be_needed = type(segmentation) is dict or item.get("iscrowd") or item.get("ignore")
        return item.get("id"), item.get("area"), segmentation if may_be_needed else None

    for image_ids, category_ids, matched in _match_parts(index):
        content = _parse_again(matched.document.path, id_area_and_mask)
        for section in ("images", "categories"):
            for item in content.get(section) or []:
                originals.other_keys.update(item.keys() - _KNOWN_KEYS[section])
        originals.image_ids.update(image_ids)
        categories = _categories_in(content)
        for class_id, category_id in category_ids:
            if class_id != NO_CLASS and key_of(category_id) in categories:
                originals.categories.setdefault(class_id, categories[key_of(category_id)])
        rows_by_image = defaultdict(list)
        for row, image in enumerate(matched.images.tolist()):
            rows_by_image[image].append(row)
        for image, rows in rows_by_image.items():
            _add_originals(originals, index, image, matched.take(rows), content["annotations"])
    return originals


class _Candidate(NamedTuple):
    """An annotation that may have become one of its image's boxes."""

    class_id: int
    xyxy: Sequence[float]  # In pixels, clipped to the image.
    original: Original


def _add_originals(
    originals: Originals, index: Index, image: int, matched: _Matched, annotations: Sequence[Any]
) -> None:
    """Add one image's regions and objects. `annotations` has each one's id, area and mask."""
    width, height = index.image_wh[image].tolist()
    header = Header(width, height, index.orientations.item(image))
    is_turned = _is_in_stored_frame(matched.document, originals.image_ids[image], header)
    candidates, seen = [], set()
    columns = matched.positions.tolist(), matched.classes.tolist(), matched.table.tolist()
    for position, class_id, values in zip(*columns):
        identifier, stated_area, segmentation = annotations[position]
        xywh = upright_xywh(values[XYWH], header) if is_turned else values[XYWH]
        area = number_or_zero(stated_area)
        runs = None if is_turned else _run_length_mask(segmentation, header)
        original = Original(identifier, area if area > 0 else None, runs)
        content = tuple(values[CATEGORY:])
        if values[STATUS] in (CROWD, IGNORED):
            is_crowd, turned = values[STATUS] == CROWD, header if is_turned else None
            region = Region(original, class_id, xywh, is_crowd, segmentation, turned)
            originals.regions.setdefault(image, []).append(region)
        elif content not in seen:  # The index has no row for a repeat.
            seen.add(content)
            x, y, w, h = xywh
            xyxy = (max(x, 0), max(y, 0), min(x + w, width), min(y + h, height))
            candidates.append(_Candidate(class_id, xyxy, original))
    originals.objects.update(_originals_by_row(index, image, candidates))


def _originals_by_row(
    index: Index, image: int, candidates: Sequence[_Candidate]
) -> dict[int, Original]:
    """Find each of an image's boxes among its annotations, which are in the same order."""
    width, height = index.image_wh[image].tolist()
    slack = _SLACK_PIXELS + _SLACK_SHARE * max(width, height)
    found, start = {}, 0
    boxes = enumerate(index.boxes(image).tolist(), index.box_offsets.item(image))
    for row, (class_id, cx, cy, w, h) in boxes:
        left, top = (cx - w / 2) * width, (cy - h / 2) * height
        xyxy = (left, top, left + w * width, top + h * height)
        for position in range(start, len(candidates)):
            candidate = candidates[position]
            gaps = (abs(a - b) for a, b in zip(candidate.xyxy, xyxy))
            if candidate.class_id == class_id and max(gaps) <= slack:
                found[row], start = candidate.original, position + 1
                break
    return found


def _run_length_mask(segmentation: Any, image: Header) -> dict[str, Any] | None:
    """Return `segmentation` if it is a well-formed run-length mask of the image's size."""
    size = [image.height, image.width]
    if not isinstance(segmentation, dict) or segmentation.get("size") != size:
        return None
    counts = segmentation.get("counts")
    is_list = isinstance(counts, list) and all(type(count) is int for count in counts)
    if is_list or type(counts) is str:
        return {"size": segmentation["size"], "counts": counts}
    return None


class _Matched(NamedTuple):
    """Some annotations of a document, each with the number of its image and of its class."""

    document: Document
    positions: np.ndarray  # (M,) int64, in the file's list
    images: np.ndarray  # (M,) int64
    classes: np.ndarray  # (M,) int64
    table: np.ndarray  # (M, 8), their rows of `Annotations.table()`

    def take(self, rows: Any) -> _Matched:
        columns = self.positions, self.images, self.classes, self.table
        return _Matched(self.document, *(column[rows] for column in columns))


def _match_annotations(document: Document, ids: CocoIds) -> _Matched:
    """Return the annotations that have a box, and an image and a category in `ids`, each once."""
    annotations = document.annotations
    table = annotations.table()[document.rows]
    file_names = {key: image["file_name"] for key, image in document.images.items()}
    class_names = {key: category.name for key, category in document.categories.items()}
    image_of_code = _positions_of(annotations.image_codes, ids.image_ids, file_names)
    class_of_code = _positions_of(annotations.category_codes, ids.category_ids, class_names)
    images = image_of_code[table[:, IMAGE].astype(np.int64)]
    classes = class_of_code[table[:, CATEGORY].astype(np.int64)]
    is_used = (images >= 0) & (classes >= 0) & ~np.isnan(table[:, XYWH.start])
    if len(set(file_names.values())) < len(file_names):
        is_used &= ~repeated_objects(table, images, classes)
    return _Matched(document, np.arange(len(table)), images, classes, table).take(is_used)


class _MatchedPart(NamedTuple):
    image_ids: dict[int, Any]  # By image of the index.
    category_ids: list[tuple[int, Any]]  # Each with its class in the index, or NO_CLASS.
    annotations: _Matched  # Numbered as in the index.


def _match_parts(index: Index) -> Iterable[_MatchedPart]:
    """Read again the file of each part of an index that comes from COCO."""
    for number, part in enumerate(index.parts):
        if not part.coco_ids:
            continue
        images = np.flatnonzero(index.part_ids == number)
        image_ids = [part.coco_ids.image_ids[row] for row in index.part_rows[images].tolist()]
        document = read_document(part.coco_ids.annotation_file)
        matched = _match_annotations(document, part.coco_ids._replace(image_ids=image_ids))
        classes = np.array([*part.class_of, NO_CLASS])[matched.classes]
        matched = matched._replace(images=images[matched.images], classes=classes)
        yield _MatchedPart(
            dict(zip(images.tolist(), image_ids)),
            list(zip(part.class_of, part.coco_ids.category_ids)),
            matched.take(classes != NO_CLASS),
        )


def _positions_of(
    keys: Iterable[str], ids: Sequence[Any], name_of_key: dict[str, str]
) -> np.ndarray:
    """Find each key in `ids`, or give -1. As in the index, keys of one name share a position."""
    by_key = {key_of(item): position for position, item in enumerate(ids) if item is not None}
    by_name = {name_of_key[key]: position for key, position in by_key.items() if key in name_of_key}
    found = {key: by_name.get(name, -1) for key, name in name_of_key.items()}
    found.update(by_key)
    return np.array([found.get(key, -1) for key in keys], np.int64)


def _parse_again(path: str, reduce: Callable[[dict[str, Any]], Any]) -> Any:
    """Return the JSON of a file, in which each annotation is replaced by what `reduce` keeps."""
    text = Storage().read_text(path, limits.JSON_BYTES)
    return parse_json(text, path, lambda item: reduce(item) if is_annotation(item) else item)


def _categories_in(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key_of(item["id"]): item for item in content.get("categories") or []}


def _is_in_stored_frame(document: Document, image_id: Any, header: Header) -> bool:
    """Tell whether an image was labelled before EXIF turned it upright."""
    entry = document.images.get(key_of(image_id), {})
    return is_stored_size((entry.get("width"), entry.get("height")), header)
