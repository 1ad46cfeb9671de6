"""What a COCO file says beyond the rows of an index: ids, areas, run-length masks and crowds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import points_in, polygons_in
from yolo_data.index.parts import NO_CLASS
from yolo_data.reading.formats.coco.annotations import CROWD, IGNORED, is_annotation, key_of
from yolo_data.reading.formats.coco.document import Document, read_document
from yolo_data.reading.formats.coco.ground_truth import places_of
from yolo_data.reading.formats.coco.masks import outline_of
from yolo_data.reading.formats.coco.repeats import repeated_objects
from yolo_data.reading.labels.coordinates import (
    is_stored_size,
    numbers,
    upright_points,
    upright_xywh,
)
from yolo_data.storage.files import read_text
from yolo_data.storage.textfiles import parse_json
from yolo_data.support import limits

if TYPE_CHECKING:
    from yolo_data.index import Index

_KNOWN_KEYS = {
    "images": {"id", "file_name", "width", "height"},
    "categories": {"id", "name", "supercategory", "keypoints", "skeleton"},
    "annotations": {
        *("id", "image_id", "category_id", "bbox", "bbox_mode", "area", "iscrowd", "ignore"),
        *("segmentation", "keypoints", "num_keypoints"),
    },
}
_SLACK_PIXELS, _SLACK_SHARE = 1e-3, 1e-6  # What rounding and float32 do to a corner.


class Original(NamedTuple):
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
    turned: Header | None  # Only if `segmentation` was drawn before EXIF turned the image.

    def polygons(self) -> list[np.ndarray]:
        points = points_in(outline_of(self.segmentation).outline)
        return polygons_in(upright_points(points, self.turned) if self.turned else points)


@dataclass(frozen=True)
class Originals:
    """Each mapping lacks whatever does not come from a COCO file."""

    image_ids: dict[int, Any] = field(default_factory=dict)  # By image.
    categories: dict[int, dict[str, Any]] = field(default_factory=dict)  # By class, as in the file.
    objects: dict[int, Original] = field(default_factory=dict)  # By row of `box_rows`.
    regions: dict[int, list[Region]] = field(default_factory=dict)  # By image.
    other_keys: set[str] = field(default_factory=set)  # Those of the files that are not read.


class _Placed(NamedTuple):
    """The annotations of one part that belong to images and classes of the index."""

    document: Document
    image_ids: dict[int, Any]
    positions: np.ndarray  # (M,) int64, in the file's list
    images: np.ndarray  # (M,) int64
    classes: np.ndarray  # (M,) int64
    table: np.ndarray  # (M, 8), as in Annotations

    @property
    def are_regions(self) -> np.ndarray:
        return np.isin(self.table[:, 2], (CROWD, IGNORED))


def region_count(index: Index) -> int:
    parts = (number for number, part in enumerate(index.parts) if part.coco_ids)
    return sum(int(_placed(index, number).are_regions.sum()) for number in parts)


def originals_of(index: Index) -> Originals:
    originals = Originals()
    for number, part in enumerate(index.parts):
        if not part.coco_ids:
            continue
        placed = _placed(index, number)
        content = _content_of(placed.document.path, originals.other_keys)
        originals.image_ids.update(placed.image_ids)
        categories = {key_of(item["id"]): item for item in content.get("categories") or []}
        for class_id, category_id in zip(part.class_of, part.coco_ids.category_ids):
            if class_id != NO_CLASS and key_of(category_id) in categories:
                originals.categories.setdefault(class_id, categories[key_of(category_id)])
        places_by_image = defaultdict(list)
        for place, image in enumerate(placed.images.tolist()):
            places_by_image[image].append(place)
        for image, places in places_by_image.items():
            _add_image(originals, index, image, placed, places, content["annotations"])
    return originals


def _placed(index: Index, part_id: int) -> _Placed:
    part, part_images = index.parts[part_id], np.flatnonzero(index.part_ids == part_id)
    assert part.coco_ids
    document = read_document(part.coco_ids.annotation_file)
    image_ids = [part.coco_ids.image_ids[row] for row in index.part_rows[part_images].tolist()]
    file_names = {key: image["file_name"] for key, image in document.images.items()}
    class_names = {key: category.name for key, category in document.categories.items()}
    annotations = document.annotations
    table = annotations.table()[document.rows]
    image_codes, category_codes = table[:, :2].astype(np.int64).T
    # A place of -1 takes the value that is added at the end.
    image_places = places_of(annotations.image_codes, image_ids, file_names)
    images = np.append(part_images, -1)[image_places][image_codes]
    class_places = places_of(annotations.category_codes, part.coco_ids.category_ids, class_names)
    classes = np.array([*part.class_of, NO_CLASS])[class_places][category_codes]
    is_used = (images >= 0) & (classes != NO_CLASS) & ~np.isnan(table[:, 4])
    kept = np.flatnonzero(is_used & ~repeated_objects(table, images, class_places[category_codes]))
    ids_by_image = dict(zip(part_images.tolist(), image_ids))
    return _Placed(document, ids_by_image, kept, images[kept], classes[kept], table[kept])


def _content_of(path: str, other_keys: set[str]) -> Any:
    """Parse a file again, but keep of each annotation only its id, its area and any runs."""

    def reduced(item: dict[str, Any]) -> Any:
        if not is_annotation(item):
            return item
        other_keys.update(item.keys() - _KNOWN_KEYS["annotations"])
        segmentation = item.get("segmentation")
        may_be_needed = type(segmentation) is dict or item.get("iscrowd") or item.get("ignore")
        return item.get("id"), item.get("area"), segmentation if may_be_needed else None

    content = parse_json(read_text(path, limits.JSON_BYTES), path, reduced)
    for section in ("images", "categories"):
        for item in content.get(section) or []:
            other_keys.update(item.keys() - _KNOWN_KEYS[section])
    return content


def _add_image(
    originals: Originals,
    index: Index,
    image: int,
    placed: _Placed,
    places: list[int],
    annotations: Sequence[Any],
) -> None:
    width, height = index.image_wh[image].tolist()
    header = Header(width, height, index.orientations.item(image))
    entry = placed.document.images.get(key_of(placed.image_ids[image]), {})
    is_turned = is_stored_size((entry.get("width"), entry.get("height")), header)
    candidates, seen = [], set()
    rows = (column[places].tolist() for column in (placed.positions, placed.classes, placed.table))
    for position, class_id, (_, *facts) in zip(*rows):
        identifier, stated_area, segmentation = annotations[position]
        sort, xywh = facts[1], upright_xywh(facts[3:], header) if is_turned else facts[3:]
        (area,) = numbers([stated_area]) or [0.0]
        runs = None if is_turned else _runs_in(segmentation, header)
        original = Original(identifier, area if area > 0 else None, runs)
        if sort in (CROWD, IGNORED):
            turned = header if is_turned else None
            region = Region(original, class_id, xywh, sort == CROWD, segmentation, turned)
            originals.regions.setdefault(image, []).append(region)
        elif tuple(facts) not in seen:  # The index has no row for a repeat.
            seen.add(tuple(facts))
            x, y, w, h = xywh
            corners = (max(x, 0), max(y, 0), min(x + w, width), min(y + h, height))
            candidates.append((class_id, corners, original))
    _match_rows(originals, index, image, candidates)


def _match_rows(
    originals: Originals,
    index: Index,
    image: int,
    candidates: Sequence[tuple[int, Sequence[float], Original]],
) -> None:
    """An image's rows are some of its annotations, in their order."""
    width, height = index.image_wh[image].tolist()
    slack, start = _SLACK_PIXELS + _SLACK_SHARE * max(width, height), 0
    boxes = enumerate(index.boxes(image).tolist(), index.box_offsets.item(image))
    for row, (class_id, cx, cy, w, h) in boxes:
        left, top = (cx - w / 2) * width, (cy - h / 2) * height
        wanted = (left, top, left + w * width, top + h * height)
        for place in range(start, len(candidates)):
            its_class, corners, original = candidates[place]
            if its_class == class_id and all(abs(a - b) <= slack for a, b in zip(corners, wanted)):
                originals.objects[row], start = original, place + 1
                break


def _runs_in(segmentation: Any, image: Header) -> dict[str, Any] | None:
    if not isinstance(segmentation, dict) or segmentation.get("size") != [
        image.height,
        image.width,
    ]:
        return None
    counts = segmentation.get("counts")
    is_list = isinstance(counts, list) and all(type(count) is int for count in counts)
    return (
        {"size": segmentation["size"], "counts": counts} if is_list or type(counts) is str else None
    )
