"""Writing labels in COCO's format."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from yolo_data.errors import DataError, warn
from yolo_data.export.coco_ids import category_ids, distinct_ids
from yolo_data.export.contents import BOXES_ONLY, FORMAT_VERSION, ExportedSplit
from yolo_data.export.manifest import stated_channels
from yolo_data.export.numbers import distinct_boxes, rounded
from yolo_data.export.scoring_rules import lvis_lists, lvis_rules_of, marked_regions
from yolo_data.index import Index, difficult_rows
from yolo_data.index.geometry import Skeleton
from yolo_data.reading import WHOLE
from yolo_data.reading.formats.coco import key_of
from yolo_data.reading.formats.coco.lvis import ABSENT, INCOMPLETE
from yolo_data.reading.formats.coco.originals import Original, Originals, Region, originals_of
from yolo_data.support import limits
from yolo_data.support.log import inform
from yolo_data.support.wording import listed, quoted

_NO_ORIGINAL = Original(None, None, None)
_KEYS_FOR_SCORES = {ABSENT, INCOMPLETE, "frequency", "difficult"}


class CocoFiles:
    """Makes the annotation file of each split. They share their categories."""

    def __init__(self, splits: Sequence[ExportedSplit], boxes_only: bool) -> None:
        if unreadable := [name for name in splits[0].index.names if "\0" in name]:
            raise DataError(
                f"The class name {quoted(unreadable[0])} could not be read back from a COCO file. "
                "Rename it with dataset.classes."
            )
        self._boxes_only = boxes_only
        self._originals = {split.name: originals_of(split.index) for split in splits}
        for split in splits:
            self._originals[split.name].regions.update(marked_regions(split.index))
        self.category_ids = category_ids(self._originals, len(splits[0].index.names))
        self.image_ids = {
            split.name: distinct_ids(
                list(map(self._originals[split.name].image_ids.get, range(len(split.index)))),
                "images",
            )
            for split in splits
        }

    def say_which_keys_are_left_out(self) -> None:
        unread = {key for found in self._originals.values() for key in found.other_keys}
        if keys := sorted(unread - _KEYS_FOR_SCORES):
            inform(f"These keys of the COCO source are not exported: {listed(keys, 10)}.")

    def write(self, split: ExportedSplit, file: Path, image_wh: np.ndarray) -> None:
        """`image_wh` has the sizes of the exported images, which may have been shrunk."""
        originals, image_ids = self._originals[split.name], self.image_ids[split.name]
        class_ids = self.category_ids[split.name]
        are_difficult = difficult_rows(split.index)
        annotations = [
            {**item, "image_id": image_ids[image], "category_id": class_ids[item["category_id"]]}
            for image, wh in enumerate(image_wh)
            for item in self._annotations(split.index, originals, are_difficult, image, wh)
        ]
        ids = distinct_ids([item["id"] for item in annotations], "annotations")
        for item, identifier in zip(annotations, ids):
            item["id"] = identifier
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
        if lvis := lvis_rules_of(split.index):
            for image, entry in enumerate(content["images"]):
                entry.update(lvis_lists(lvis, split.index, image, class_ids))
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

    def _annotations(
        self,
        index: Index,
        originals: Originals,
        are_difficult: np.ndarray,
        image: int,
        wh: np.ndarray,
    ) -> Iterator[dict[str, Any]]:
        """The `category_id` of each is still its class."""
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
                item.update(_shapes(index, row, wh, has_area=original.area is not None))
            if original.runs and not self._boxes_only and (scale == 1).all():
                item["segmentation"] = original.runs
            yield item
        for region in originals.regions.get(image, ()):
            yield self._region(region, scale, _skeleton_of(index))

    def _region(self, region: Region, scale: np.ndarray, skeleton: Skeleton) -> dict[str, Any]:
        xywh = rounded(np.multiply(region.xywh, np.tile(scale, 2)), 4)
        item = _annotation(region.original, region.class_id, xywh, scale)
        item["iscrowd" if region.is_crowd else "ignore"] = 1
        if self._boxes_only:
            return item
        if region.original.runs and (scale == 1).all():
            item["segmentation"] = region.original.runs
        elif polygons := region.polygons():
            item["segmentation"] = [rounded(polygon * scale, 3) for polygon in polygons]
        if skeleton.names:  # pycocotools needs them in every annotation.
            item.update(keypoints=[0] * 3 * len(skeleton.names), num_keypoints=0)
        return item


def write_coco(
    splits: Sequence[ExportedSplit], poses: Sequence[ExportedSplit], folder: Path, boxes_only: bool
) -> None:
    """`poses` are the splits that the source keeps in a file of keypoints as well."""
    _say_what_is_lost(splits)
    (folder / "annotations").mkdir()
    instances = CocoFiles(splits, boxes_only)
    instances.say_which_keys_are_left_out()
    for split in splits:
        instances.write(split, _file_of("instances", split, folder), split.index.image_wh)
    if poses:
        keypoints = CocoFiles(poses, boxes_only)
        for split in poses:
            keypoints.write(
                split, _file_of("person_keypoints", split, folder), split.index.image_wh
            )


def _file_of(kind: str, split: ExportedSplit, folder: Path) -> Path:
    stem = kind if split.name == WHOLE else f"{kind}_{split.name}"
    return folder / "annotations" / f"{stem}.json"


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


def _shapes(index: Index, row: int, wh: np.ndarray, has_area: bool) -> dict[str, Any]:
    geometry = index.geometry
    assert geometry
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
