"""Writing labels in YOLO's format or in COCO's."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import yaml

from yolo_data.export.shapes import coco_keys, manifest_keys, warn_of_yolos_limits, yolo_values
from yolo_data.index import WHOLE, Index

FORMAT_VERSION = 1
_NUDGE = 1e-11  # Too little to show in a float32.


@dataclass(frozen=True)
class ExportedSplit:
    name: str
    index: Index
    file_names: Sequence[str]  # Of its images, in `images/<name>`.


def write_yolo(splits: Sequence[ExportedSplit], folder: Path) -> None:
    for split in splits:
        warn_of_yolos_limits(split.index)
        labels = folder / "labels" / split.name
        labels.mkdir(parents=True)
        for image, name in enumerate(split.file_names):
            (labels / f"{name.rpartition('.')[0]}.txt").write_text(yolo_rows(split.index, image))
    places = {split.name: f"images/{split.name}" for split in splits if split.name != WHOLE}
    write_yolo_manifest(splits, folder, places)


def yolo_rows(index: Index, image: int) -> str:
    boxes = enumerate(_distinct(index.boxes(image), decimals=9), index.box_offsets[image])
    rows = ([class_id, *yolo_values(index, image, row, box)] for row, (class_id, *box) in boxes)
    return "".join(" ".join(map(str, row)) + "\n" for row in rows if len(row) > 1)


def write_yolo_manifest(
    splits: Sequence[ExportedSplit], folder: Path, places: dict[str, str]
) -> None:
    names = splits[0].index.names
    has_names = any(split.index.has_names for split in splits)
    manifest = {
        **places,
        **({"names": dict(enumerate(names))} if has_names else {"nc": len(names)}),
        **manifest_keys(splits[0].index.geometry),
        "yolo_data_export": FORMAT_VERSION,
    }
    text = yaml.safe_dump(manifest, allow_unicode=True, sort_keys=False)
    (folder / "data.yaml").write_text(text, encoding="utf-8")


def write_coco(splits: Sequence[ExportedSplit], folder: Path) -> None:
    """Every id counts from 1, since pycocotools takes 0 for no match."""
    (folder / "annotations").mkdir()
    for split in splits:
        sizes = zip(split.file_names, split.index.image_wh.tolist())
        joints = split.index.geometry.skeleton.names if split.index.geometry else ()
        skeleton = {"keypoints": joints} if joints else {}
        content = {
            "info": {"description": "Exported by yolo_data", "version": str(FORMAT_VERSION)},
            "licenses": [],
            "images": [
                {"id": number, "file_name": name, "width": width, "height": height}
                for number, (name, (width, height)) in enumerate(sizes, 1)
            ],
            "annotations": [
                {"id": number, **item} for number, item in enumerate(_annotations(split.index), 1)
            ],
            "categories": [
                {"id": number, "name": name, **skeleton}
                for number, name in enumerate(split.index.names, 1)
            ],
        }
        stem = "instances" if split.name == WHOLE else f"instances_{split.name}"
        (folder / "annotations" / f"{stem}.json").write_text(json.dumps(content))


WRITERS = {"yolo": write_yolo, "coco": write_coco}


def _annotations(index: Index) -> Iterator[dict[str, Any]]:
    rows = index.box_rows.astype(np.float64)
    rows[:, 1:] *= np.tile(index.image_wh[index.box_images()], 2)
    rows[:, 1:3] = (rows[:, 1:3] - rows[:, 3:] / 2).clip(min=0)
    offsets = index.box_offsets.tolist()
    for image, (start, stop) in enumerate(zip(offsets, offsets[1:])):
        boxes = enumerate(_distinct(rows[start:stop], decimals=4), start)
        for row, (class_id, x, y, w, h) in boxes:
            yield {
                "image_id": image + 1,
                "category_id": class_id + 1,
                "bbox": [x, y, w, h],
                "area": round(w * h, 4),
                "iscrowd": 0,
                **coco_keys(index, image, row),
            }


def _distinct(rows: np.ndarray, decimals: int) -> Iterator[tuple[int, float, float, float, float]]:
    """Two objects may have one box. Nudge the second, or a reader would drop it as a repeat."""
    seen: defaultdict[tuple[float, ...], int] = defaultdict(int)
    for row in map(tuple, rows.astype(np.float64).round(decimals).tolist()):
        class_id, x, y, w, h = row
        yield int(class_id), x, y, w - seen[row] * _NUDGE, h
        seen[row] += 1
