"""Writing labels in COCO's format, with the ids and the scoring rules of their source."""

from __future__ import annotations

import json
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError, warn
from yolo_data.export.contents import (
    BOXES_ONLY,
    FORMAT_VERSION,
    ExportedSplit,
    distinct_boxes,
    rounded,
    stated_channels,
)
from yolo_data.index import Index, difficult_rows, marks_of
from yolo_data.index.geometry import Geometry, Skeleton
from yolo_data.index.parts import ANY_CLASS
from yolo_data.reading import WHOLE
from yolo_data.reading.formats.coco.document import in_order_of_ids, key_of
from yolo_data.reading.formats.coco.ground_truth import (
    ABSENT,
    INCOMPLETE,
    LvisRules,
    Original,
    Originals,
    Region,
    coco_parts,
    originals_of,
    polygons_of,
)
from yolo_data.support import limits
from yolo_data.support.log import inform
from yolo_data.support.wording import listed, quoted

_NO_ORIGINAL = Original(None, None, None)
_KEYS_FOR_SCORES = {ABSENT, INCOMPLETE, "frequency", "difficult"}


class CocoFiles:
    """Writes the annotation file of each split, with categories that all splits share."""

    def __init__(self, splits: Sequence[ExportedSplit], boxes_only: bool) -> None:
        if unreadable := [name for name in splits[0].index.names if "\0" in name]:
            raise DataError(
                f"The class name {quoted(unreadable[0])} could not be read back from a COCO file. "
                "Rename it with dataset.classes."
            )
        self._boxes_only = boxes_only
        self._originals = {split.name: originals_of(split.index) for split in splits}
        self.category_ids = _category_ids(self._originals, len(splits[0].index.names))
        self.image_ids = {}
        for split in splits:
            originals = self._originals[split.name]
            originals.regions.update(_regions_from_other_formats(split.index))
            ids = [originals.image_ids.get(image) for image in range(len(split.index))]
            self.image_ids[split.name] = _distinct_ids(ids, "images")

    def say_which_keys_are_left_out(self) -> None:
        unread = {key for found in self._originals.values() for key in found.other_keys}
        if keys := sorted(unread - _KEYS_FOR_SCORES):
            inform(f"These keys of the COCO source are not exported: {listed(keys, 10)}.")

    def write(self, split: ExportedSplit, file: Path, image_wh: np.ndarray) -> None:
        """Write one split. `image_wh` has the sizes of its exported images, which may be shrunk."""
        originals, image_ids = self._originals[split.name], self.image_ids[split.name]
        class_ids = self.category_ids[split.name]
        annotations = list(self._annotations(split, image_wh))
        ids = _distinct_ids([item["id"] for item in annotations], "annotations")
        for item, identifier in zip(annotations, ids):
            item["id"], item["category_id"] = identifier, class_ids[item["category_id"]]
        sizes = zip(image_ids, split.file_names, image_wh.tolist())
        content: dict[str, Any] = {
            "info": {"description": "Exported by yolo_data", "version": str(FORMAT_VERSION)},
            "licenses": [],
            "images": [
                {"id": identifier, "file_name": name, "width": width, "height": height}
                for identifier, name, (width, height) in sizes
            ],
            "annotations": annotations,
            "categories": _categories(split.index, originals, class_ids),
        }
        if lvis := LvisRules.joined(part.lvis_rules() for part in coco_parts(split.index)):
            for image, entry in enumerate(content["images"]):
                entry.update(_lvis_lists(lvis, split.index, image, class_ids))
            for class_id, category in enumerate(content["categories"]):
                if class_id in lvis.frequencies:
                    category["frequency"] = lvis.frequencies[class_id]
        text = json.dumps(content)
        if len(text) > limits.JSON_BYTES:
            raise DataError(
                f"{file.name} would have {len(text)} bytes, and a COCO file may have "
                f"{limits.JSON_BYTES}. Export to the format yolo, or in parts. {BOXES_ONLY}"
            )
        file.write_text(text)

    def _annotations(self, split: ExportedSplit, image_wh: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield a split's annotations, in which `category_id` is still the class's number."""
        index, originals = split.index, self._originals[split.name]
        are_difficult = difficult_rows(index)
        for image, (image_id, wh) in enumerate(zip(self.image_ids[split.name], image_wh)):
            start, stop = index.box_offsets[image : image + 2].tolist()
            rows = index.box_rows[start:stop] * np.array([1, *wh, *wh], np.float64)
            rows[:, 1:3] = (rows[:, 1:3] - rows[:, 3:] / 2).clip(min=0)
            scale = wh / index.image_wh[image]
            for row, (class_id, xywh) in enumerate(distinct_boxes(rows, decimals=4), start):
                original = originals.objects.get(row, _NO_ORIGINAL)
                item = _annotation(original, class_id, xywh, scale)
                if are_difficult[row]:
                    item["difficult"] = 1
                if index.geometry:
                    item.update(_shapes(index.geometry, row, wh, original.area is not None))
                if original.runs and not self._boxes_only and (scale == 1).all():
                    item["segmentation"] = original.runs
                yield {**item, "image_id": image_id}
            for region in originals.regions.get(image, ()):
                yield {**self._region(region, scale, _skeleton_of(index)), "image_id": image_id}

    def _region(self, region: Region, scale: np.ndarray, skeleton: Skeleton) -> dict[str, Any]:
        xywh = rounded(np.multiply(region.xywh, np.tile(scale, 2)), 4)
        item = _annotation(region.original, region.class_id, xywh, scale)
        item["iscrowd" if region.is_crowd else "ignore"] = 1
        if self._boxes_only:
            return item
        if region.original.runs and (scale == 1).all():
            item["segmentation"] = region.original.runs
        elif polygons := polygons_of(region.segmentation, region.turned):
            item["segmentation"] = [rounded(polygon * scale, 3) for polygon in polygons]
        if skeleton.names:  # pycocotools needs them in every annotation.
            item.update(keypoints=[0] * 3 * len(skeleton.names), num_keypoints=0)
        return item


def write_coco(
    splits: Sequence[ExportedSplit], poses: Sequence[ExportedSplit], folder: Path, boxes_only: bool
) -> None:
    """Write the annotations. `poses` are the splits that also have a file of keypoints."""
    _say_what_is_lost(splits)
    (folder / "annotations").mkdir()
    for kind, of_kind in (("instances", splits), ("person_keypoints", poses)):
        if not of_kind:
            continue
        files = CocoFiles(of_kind, boxes_only)
        if kind == "instances":
            files.say_which_keys_are_left_out()
        for split in of_kind:
            stem = kind if split.name == WHOLE else f"{kind}_{split.name}"
            files.write(split, folder / "annotations" / f"{stem}.json", split.index.image_wh)


def _say_what_is_lost(splits: Sequence[ExportedSplit]) -> None:
    names, skeleton = splits[0].index.names, _skeleton_of(splits[0].index)
    if padded := [name for name in names if name != name.strip()]:
        inform(f"The class name {quoted(padded[0])} will be read back without the space around it.")
    if skeleton.flip_idx not in ((), Skeleton.of_lists([skeleton.names]).flip_idx):
        warn(f"COCO has no place for flip_idx. Set dataset.flip_idx to {list(skeleton.flip_idx)}.")
    if (channels := stated_channels(splits)) not in (0, 3):
        warn(f"COCO has no place for 'channels'. Set model.input_channels to {channels}.")


def _skeleton_of(index: Index) -> Skeleton:
    return index.geometry.skeleton if index.geometry else Skeleton()


def _annotation(
    original: Original, class_id: int, xywh: Sequence[float], scale: np.ndarray
) -> dict[str, Any]:
    if original.area is None:
        area = round(xywh[2] * xywh[3], 4)
    else:
        area = original.area * scale.item(0) * scale.item(1)
    return {
        "id": original.id,
        "image_id": None,
        "category_id": class_id,
        "bbox": xywh,
        "area": area,
        "iscrowd": 0,
    }


def _shapes(geometry: Geometry, row: int, wh: np.ndarray, has_area: bool) -> dict[str, Any]:
    """Return the keys for an object's outline and keypoints, in an image of size `wh`."""
    keys: dict[str, Any] = {}
    if polygons := geometry.polygons(row):
        keys["segmentation"] = [rounded(polygon * wh, 3) for polygon in polygons]
        if not has_area:
            from yolo_data.export.outlines import area_in_pixels

            keys["area"] = round(area_in_pixels(geometry.points_of(row), wh), 1)
    if geometry.skeleton.names:
        keys["keypoints"] = rounded(geometry.keypoints[row] * [*wh, 1], 3)
        keys["num_keypoints"] = int(np.count_nonzero(geometry.keypoints[row, :, 2]))
    return keys


def _categories(index: Index, originals: Originals, ids: Sequence[Any]) -> list[dict[str, Any]]:
    keypoint_names = list(_skeleton_of(index).names)
    name_of_zero = dict(zip(map(key_of, ids), index.names)).get("0")
    categories = []
    for class_id, (identifier, name) in enumerate(zip(ids, index.names)):
        category, stated = {"id": identifier, "name": name}, originals.categories.get(class_id, {})
        parent = stated.get("supercategory")
        # A category 0 that only stands above others would be read as Roboflow's, and be no class.
        if isinstance(parent, str) and (parent != name_of_zero or parent == name):
            category["supercategory"] = parent
        if keypoint_names:
            category["keypoints"] = keypoint_names
            if stated.get("keypoints") == keypoint_names and "skeleton" in stated:
                category["skeleton"] = stated["skeleton"]
        categories.append(category)
    return categories


def _distinct_ids(ids: Sequence[Any], what: str) -> list[Any]:
    """Keep the source's ids if they all differ, and give a new id for each None."""
    if _has_repeats(ids):
        inform(f"Some {what} have the same id, so all get new ones.")
        return _numbered(len(ids))
    return _with_new_ids(ids)


def _category_ids(originals: Mapping[str, Originals], class_count: int) -> dict[str, list[Any]]:
    """Return each split's category ids: those of its source, unless they would reorder the classes.

    A reader orders the classes by the ids in train, if there is that split.
    """
    stated = {
        split: [found.categories.get(class_id, {}).get("id") for class_id in range(class_count)]
        for split, found in originals.items()
    }
    first_stated = [next((i for i in ids if i is not None), None) for ids in zip(*stated.values())]
    usual = _with_new_ids(first_stated)
    chosen = {
        split: [other if given is None else given for given, other in zip(ids, usual)]
        for split, ids in stated.items()
    }
    leading = [chosen["train"]] if "train" in chosen else chosen.values()
    keys = [list(map(key_of, ids)) for ids in leading]
    if any(map(_has_repeats, chosen.values())) or any(k != in_order_of_ids(k) for k in keys):
        inform(
            "The categories get new ids, since their own would put the classes in another order."
        )
        return dict.fromkeys(originals, _numbered(class_count))
    return chosen


def _numbered(length: int) -> list[Any]:
    return list(range(1, length + 1))  # pycocotools takes 0 for no match.


def _with_new_ids(ids: Sequence[Any]) -> list[Any]:
    """Replace each None by a number above all the others."""
    keys = (key_of(given) for given in ids if given is not None)
    new_ids = count(max((int(key) for key in keys if key.isdecimal()), default=0) + 1)
    return [next(new_ids) if given is None else given for given in ids]


def _has_repeats(ids: Sequence[Any]) -> bool:
    keys = [key_of(given) for given in ids if given is not None]
    return len(set(keys)) < len(keys)


def _regions_from_other_formats(index: Index) -> dict[int, list[Region]]:
    """Return by image the ignored regions that come from no COCO file.

    COCO has no region for all classes, so such a region is repeated for each class.
    """
    regions = defaultdict(list)
    for image, class_id, cx, cy, w, h in marks_of(index).regions.tolist():
        xywh = (np.tile(index.image_wh[int(image)], 2) * [cx - w / 2, cy - h / 2, w, h]).tolist()
        classes = range(len(index.names)) if class_id == ANY_CLASS else [int(class_id)]
        for each in classes:
            regions[int(image)].append(Region(_NO_ORIGINAL, each, xywh, True, None, None))
    return regions


def _lvis_lists(rules: LvisRules, index: Index, image: int, ids: Sequence[Any]) -> dict[str, Any]:
    """Return LVIS's keys for an image. An image of another dataset is complete in every class."""
    present = set(index.boxes(image)[:, 0].astype(int).tolist())
    complete = rules.complete[image] if image in rules.complete else set(range(len(ids)))
    return {
        ABSENT: [ids[class_id] for class_id in sorted(complete - present)],
        INCOMPLETE: [ids[class_id] for class_id in sorted(present - complete)],
    }
