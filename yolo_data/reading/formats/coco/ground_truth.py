"""What a COCO file says beyond an Index, which scores and exports need.

That is its uncleaned boxes, its ids, areas, run-length masks and crowds, and the rules of LVIS.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index import Index
from yolo_data.index.geometry import points_in, polygons_in
from yolo_data.index.parts import NO_CLASS
from yolo_data.reading.formats.coco.document import (
    CATEGORY,
    CROWD,
    IGNORED,
    IMAGE,
    STATUS,
    XYWH,
    Document,
    is_annotation,
    key_of,
    read_document,
    repeated_objects,
)
from yolo_data.reading.labels.fields import number_or_zero
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.object_geometry import (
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


class MatchedAnnotations(NamedTuple):
    """Some annotations of a file, each with its image and its class in an index."""

    positions: np.ndarray  # (M,) int64, in the file's list
    images: np.ndarray  # (M,) int64
    classes: np.ndarray  # (M,) int64
    table: np.ndarray  # (M, 8), their rows of `Annotations.table()`

    def taken(self, rows: Any) -> MatchedAnnotations:
        return MatchedAnnotations(*(column[rows] for column in self))


class CocoPart(NamedTuple):
    """The COCO file of one part of an index, and which of its images and categories that has."""

    document: Document
    image_ids: dict[int, Any]  # By image of the index.
    category_ids: Sequence[Any]
    class_of: Sequence[int]  # The index's class for each of `category_ids`, or NO_CLASS.

    @classmethod
    def read(cls, index: Index, part_id: int) -> CocoPart:
        """Read again the file that a part was opened from."""
        part, images = index.parts[part_id], np.flatnonzero(index.part_ids == part_id)
        assert part.coco_ids
        file, category_ids, all_ids = part.coco_ids
        image_ids = {image: all_ids[index.part_rows[image]] for image in images.tolist()}
        return cls(read_document(file), image_ids, category_ids, part.class_of)

    def annotations(self) -> MatchedAnnotations:
        """Return the annotations that have a box, an image and a class, each once."""
        document, annotations = self.document, self.document.annotations
        table = annotations.table()[document.rows]
        file_names = {key: image["file_name"] for key, image in document.images.items()}
        image_of_code = _positions_of(annotations.image_codes, self.image_ids.values(), file_names)
        images = image_of_code[table[:, IMAGE].astype(np.int64)]
        category_of_code = self._category_positions(annotations.category_codes)
        categories = category_of_code[table[:, CATEGORY].astype(np.int64)]
        is_used = (images >= 0) & (categories >= 0) & ~np.isnan(table[:, XYWH.start])
        if len(set(file_names.values())) < len(file_names):
            is_used &= ~repeated_objects(table, images, categories)
        classes = np.array([*self.class_of, NO_CLASS])[categories]
        rows = np.flatnonzero(is_used & (classes != NO_CLASS))
        in_index = np.array(list(self.image_ids), np.int64)[images[rows]]
        return MatchedAnnotations(rows, in_index, classes[rows], table[rows])

    def parse_again(self, reduce: Callable[[dict[str, Any]], Any]) -> Any:
        """Return the file's JSON, in which each annotation is replaced by what `reduce` keeps."""
        path = self.document.path
        text = Storage().read_text(path, limits.JSON_BYTES)
        return parse_json(text, path, lambda item: reduce(item) if is_annotation(item) else item)

    def header_if_turned(self, index: Index, image: int) -> Header | None:
        """Return an image's header, but only if it was labelled before EXIF turned it upright."""
        width, height = index.image_wh[image].tolist()
        header = Header(width, height, index.orientations.item(image))
        entry = self.document.images.get(key_of(self.image_ids[image]), {})
        return header if is_stored_size((entry.get("width"), entry.get("height")), header) else None

    def lvis_rules(self) -> LvisRules | None:
        """Return the rules of LVIS, if the file is one of that dataset's."""
        document, class_of = self.document, self.class_of
        if not any(ABSENT in entry or INCOMPLETE in entry for entry in document.images.values()):
            return None
        positions = zip(document.categories, self._category_positions(document.categories).tolist())
        position_of = {key: position for key, position in positions if position >= 0}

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
        for image, image_id in self.image_ids.items():
            entry = document.images.get(key_of(image_id), {})
            searched = positions_in(present[key_of(image_id)]) | positions_in(entry.get(ABSENT))
            exhausted = searched - positions_in(entry.get(INCOMPLETE))
            found = Counter(class_of[position] for position in exhausted)
            complete[image] = {c for c in found if c != NO_CLASS and found[c] == members[c]}

        categories, frequencies = _categories_in(self.parse_again(lambda item: None)), {}
        for letter in FREQUENCIES:  # A merged class is as frequent as its most frequent member.
            for key, position in position_of.items():
                if categories[key].get("frequency") == letter:
                    frequencies[class_of[position]] = letter
        return LvisRules(complete, frequencies)

    def _category_positions(self, keys: Iterable[str]) -> np.ndarray:
        names = {key: category.name for key, category in self.document.categories.items()}
        return _positions_of(keys, self.category_ids, names)


def coco_parts(index: Index) -> Iterator[CocoPart]:
    return (CocoPart.read(index, n) for n, part in enumerate(index.parts) if part.coco_ids)


def polygons_of(segmentation: Any, turned: Header | None = None) -> list[np.ndarray]:
    """Return the valid (n, 2) polygons of COCO's `segmentation`, in the upright image."""
    points = points_in(outline_of(segmentation).outline)
    return polygons_in(upright_points(points, turned) if turned else points)


class LvisRules(NamedTuple):
    """What an LVIS file says beyond COCO's: for which classes each image was searched."""

    # By image, the classes whose objects all have a label there. A mix may have other images too.
    complete: dict[int, set[int]]
    frequencies: dict[int, str]  # By class, a key of FREQUENCIES.

    @classmethod
    def joined(cls, of_parts: Iterable[LvisRules | None]) -> LvisRules | None:
        """Combine the rules of those parts of a mix that have any."""
        parts = list(filter(None, of_parts))
        if not parts:
            return None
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


@dataclass(frozen=True)
class Originals:
    """What an index's COCO files say. Images and classes from other formats have no entries."""

    image_ids: dict[int, Any] = field(default_factory=dict)  # By image.
    categories: dict[int, dict[str, Any]] = field(default_factory=dict)  # By class, as in the file.
    objects: dict[int, Original] = field(default_factory=dict)  # By row of `box_rows`.
    regions: dict[int, list[Region]] = field(default_factory=dict)  # By image.
    other_keys: set[str] = field(default_factory=set)  # The keys in the files that are not read.


def originals_of(index: Index) -> Originals:
    originals = Originals()

    def id_area_and_mask(item: dict[str, Any]) -> tuple[Any, Any, Any]:
        originals.other_keys.update(item.keys() - _KNOWN_KEYS["annotations"])
        segmentation = item.get("segmentation")
        may_be_needed = type(segmentation) is dict or item.get("iscrowd") or item.get("ignore")
        return item.get("id"), item.get("area"), segmentation if may_be_needed else None

    for part in coco_parts(index):
        matched, content = part.annotations(), part.parse_again(id_area_and_mask)
        for section in ("images", "categories"):
            for item in content.get(section) or []:
                originals.other_keys.update(item.keys() - _KNOWN_KEYS[section])
        originals.image_ids.update(part.image_ids)
        categories = _categories_in(content)
        for class_id, category_id in zip(part.class_of, part.category_ids):
            if class_id != NO_CLASS and key_of(category_id) in categories:
                originals.categories.setdefault(class_id, categories[key_of(category_id)])
        rows_by_image = defaultdict(list)
        for row, image in enumerate(matched.images.tolist()):
            rows_by_image[image].append(row)
        for image, rows in rows_by_image.items():
            turned, parsed = part.header_if_turned(index, image), content["annotations"]
            _add_originals(originals, index, image, turned, matched.taken(rows), parsed)
    return originals


class _Candidate(NamedTuple):
    """An annotation that may have become one of its image's boxes."""

    class_id: int
    xyxy: Sequence[float]  # In pixels, clipped to the image.
    original: Original


def _add_originals(
    originals: Originals,
    index: Index,
    image: int,
    turned: Header | None,
    matched: MatchedAnnotations,
    annotations: Sequence[Any],
) -> None:
    """Add one image's regions and objects. `annotations` has each one's id, area and mask."""
    width, height = index.image_wh[image].tolist()
    candidates, seen = [], set()
    columns = matched.positions.tolist(), matched.classes.tolist(), matched.table.tolist()
    for position, class_id, values in zip(*columns):
        identifier, stated_area, segmentation = annotations[position]
        xywh = upright_xywh(values[XYWH], turned) if turned else values[XYWH]
        area = number_or_zero(stated_area)
        runs = None if turned else _run_length_mask(segmentation, [height, width])
        original = Original(identifier, area if area > 0 else None, runs)
        content = tuple(values[CATEGORY:])
        if values[STATUS] in (CROWD, IGNORED):
            region = Region(original, class_id, xywh, values[STATUS] == CROWD, segmentation, turned)
            originals.regions.setdefault(image, []).append(region)
        elif content not in seen:  # The index has no row for a repeat.
            seen.add(content)
            x, y, w, h = xywh
            xyxy = (max(x, 0), max(y, 0), min(x + w, width), min(y + h, height))
            candidates.append(_Candidate(class_id, xyxy, original))

    # The image's boxes are in the same order as the annotations that they were made from.
    slack = _SLACK_PIXELS + _SLACK_SHARE * max(width, height)
    start = 0
    boxes = enumerate(index.boxes(image).tolist(), index.box_offsets.item(image))
    for row, (class_id, cx, cy, w, h) in boxes:
        left, top = (cx - w / 2) * width, (cy - h / 2) * height
        xyxy = (left, top, left + w * width, top + h * height)
        for position in range(start, len(candidates)):
            candidate = candidates[position]
            gaps = (abs(a - b) for a, b in zip(candidate.xyxy, xyxy))
            if candidate.class_id == class_id and max(gaps) <= slack:
                originals.objects[row], start = candidate.original, position + 1
                break


def _run_length_mask(segmentation: Any, size: list[int]) -> dict[str, Any] | None:
    """Return `segmentation` if it is a well-formed run-length mask of this height and width."""
    if not isinstance(segmentation, dict) or segmentation.get("size") != size:
        return None
    counts = segmentation.get("counts")
    is_list = isinstance(counts, list) and all(type(count) is int for count in counts)
    if is_list or type(counts) is str:
        return {"size": segmentation["size"], "counts": counts}
    return None


def _positions_of(
    keys: Iterable[str], ids: Iterable[Any], name_of_key: dict[str, str]
) -> np.ndarray:
    """Find each key in `ids`, or give -1. As in the index, keys of one name share a position."""
    by_key = {key_of(item): position for position, item in enumerate(ids) if item is not None}
    by_name = {name_of_key[key]: position for key, position in by_key.items() if key in name_of_key}
    found = {key: by_name.get(name, -1) for key, name in name_of_key.items()}
    found.update(by_key)
    return np.array([found.get(key, -1) for key in keys], np.int64)


def _categories_in(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key_of(item["id"]): item for item in content.get("categories") or []}
