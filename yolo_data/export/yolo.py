"""Writing labels in YOLO's format, whose rows hold one kind of shape, and its `data.yaml`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import cv2
import numpy as np
import yaml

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
from yolo_data.index.geometry import Skeleton, boxes_fit_outlines
from yolo_data.reading import WHOLE
from yolo_data.reading.formats.coco.document import are_regions
from yolo_data.reading.formats.coco.ground_truth import coco_parts
from yolo_data.support import limits
from yolo_data.support.log import inform
from yolo_data.support.wording import counted

_DECIMALS = 9
_STRAY_SHARE = 0.01  # Up to this share of the objects may be rectangles in place of outlines.
_LARGEST_FRACTION = 2.0  # A reader takes any larger number for pixels.
_QUADRILATERAL_ROWS = 5  # Four points, and the row that ends them.
_RIGHT_ANGLE_SLACK = 0.02  # As a cosine. It is about one degree.
_ULTRALYTICS_SLACK = 0.01  # How far a fraction may lie outside 0 to 1.
_OTHER_FORMATS = "The formats coco and shards keep them."
_MOST_KEYPOINT_NAMES = 100_000  # Ultralytics repeats them for each class. We need only one list.


class YoloRows:
    """The label files of one split."""

    def __init__(self, index: Index, task: str, is_named: bool) -> None:
        """`is_named` says whether the user named the task.

        If not, every object is written, and an outline is written only if it fits its box.
        """
        self._index, self._task, self._is_named = index, task, is_named
        # These three have an entry for each box.
        self.has_usable_outline = np.zeros(len(index.box_rows), bool)
        if index.geometry and task in ("segment", "obb"):
            self.has_usable_outline = (
                index.geometry.has_outline if is_named else _fit_their_boxes(index)
            )
        self.is_outlined = self.has_usable_outline  # Its row holds its outline.
        self.is_rectangle = np.zeros(len(index.box_rows), bool)  # Its row holds its box's corners.
        if task == "segment" and not is_named:
            # Ultralytics skips an image whose file has both polygons and boxes. A stray few boxes
            # become rectangles. More would be false masks, so their images get only boxes.
            images = index.box_images()
            is_stray = ~self.is_outlined & np.isin(images, images[self.is_outlined])
            if is_stray.sum() <= max(_STRAY_SHARE * len(images), 1):
                self.is_rectangle = is_stray
            else:
                self.is_outlined = self.is_outlined & ~np.isin(images, images[is_stray])

    def text(self, image: int) -> str:
        rows = self.values(image)
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        if len(text) > limits.LABEL_FILE_BYTES or len(rows) > limits.LABEL_FILE_LINES:
            raise DataError(
                f"The labels of {self._index.path(image)} are too long for a YOLO file to be read. "
                f"Export to the format coco. {BOXES_ONLY}"
            )
        return text

    def values(self, image: int) -> list[list[float]]:
        """Return the numbers in each row of an image's label file."""
        start, stop = self._index.box_offsets[image : image + 2].tolist()
        boxes = distinct_boxes(self._index.box_rows[start:stop], _DECIMALS)
        rows = []
        for row, (class_id, box) in enumerate(boxes, start):
            if values := self._shape_values(image, row, box):
                rows.append([class_id, *values])
        return rows

    def _shape_values(self, image: int, row: int, box: list[float]) -> list[float]:
        """Return the numbers that follow an object's class, or none if the object is left out."""
        geometry = self._index.geometry
        if not geometry or not self._task:
            return box
        wh = self._index.image_wh[image]
        if self._task == "pose":
            keypoints = geometry.keypoints[row]
            return box + rounded(keypoints * _are_inside(keypoints)[:, None], _DECIMALS)
        polygons = geometry.polygons(row) if self.is_outlined[row] else []
        if self._task == "obb":
            corners = _oriented(polygons, wh) if polygons else _corners(box)
            if corners.max() > _LARGEST_FRACTION:
                raise DataError(
                    f"An oriented box in {self._index.path(image)} reaches so far outside that its "
                    f"YOLO row would be taken for pixels. Correct it. {BOXES_ONLY}"
                )
            return rounded(corners, _DECIMALS)
        if len(polygons) == 1 and _are_inside(polygons[0]).all():
            return rounded(polygons[0], _DECIMALS)
        if polygons:
            from yolo_data.export.outlines import polygon_in_image

            if len(polygon := polygon_in_image(geometry.points_of(row), wh)):
                return rounded(polygon, _DECIMALS)
        if self._is_named:
            return []
        return rounded(_corners(box), _DECIMALS) if polygons or self.is_rectangle[row] else box


def task_of_shapes(indexes: Sequence[Index]) -> str:
    """Choose the kind of row that keeps the most, where no task was named."""
    geometries = [index.geometry for index in indexes if index.geometry]
    if any(geometry.has_keypoints.any() for geometry in geometries):
        return "pose"
    if not any(_fit_their_boxes(index).any() for index in indexes if index.geometry):
        return ""
    lengths = np.concatenate([np.diff(geometry.point_offsets) for geometry in geometries])
    if not np.isin(lengths, (0, _QUADRILATERAL_ROWS)).all():
        return "segment"
    # Beside turned rectangles, a plain box is an oriented box too.
    corners = np.concatenate(list(map(_quadrilaterals, indexes)))
    sides = corners - np.roll(corners, 1, axis=1)
    sides /= np.linalg.norm(sides, axis=2, keepdims=True).clip(min=1e-9)
    are_rectangles = np.abs((sides * np.roll(sides, 1, axis=1)).sum(axis=2)) < _RIGHT_ANGLE_SLACK
    is_turned = np.abs(sides).min(axis=2) > _RIGHT_ANGLE_SLACK
    is_near = not any((each.points > _LARGEST_FRACTION).any() for each in geometries)
    if is_near and is_turned.any() and (lengths.all() or are_rectangles.all()):
        return "obb"
    return "segment"


def write_yolo(splits: Sequence[ExportedSplit], folder: Path, named_task: str) -> None:
    task = named_task or task_of_shapes([split.index for split in splits])
    split_folders = {split.name: f"images/{split.name}" for split in splits if split.name != WHOLE}
    write_data_yaml(splits, folder, split_folders, task, with_skeleton=task == "pose")
    for split in splits:
        rows, labels = YoloRows(split.index, task, bool(named_task)), folder / "labels" / split.name
        _say_what_is_lost(split, rows, task, bool(named_task))
        split.make_folders(labels)
        for image, name in enumerate(split.file_names):
            (labels / f"{name.rpartition('.')[0]}.txt").write_text(rows.text(image))
    if any(part.coco_ids for split in splits for part in split.index.parts):
        inform(f"YOLO's format has no place for COCO's ids and areas. {_OTHER_FORMATS}")


def _say_what_is_lost(split: ExportedSplit, rows: YoloRows, task: str, is_named: bool) -> None:
    index, geometry = split.index, split.index.geometry
    where = f" of {split.name}" if split.name else ""

    def say(lost: str, remedy: str = _OTHER_FORMATS) -> None:
        warn(f"YOLO's format cannot hold {lost}. {remedy}")

    def objects(are_counted: np.ndarray) -> str:
        return counted(int(are_counted.sum()), "object") + where

    count, has_lvis_rules = len(marks_of(index).regions), False
    for part in coco_parts(index):
        count += int(are_regions(part.annotations().table).sum())
        has_lvis_rules |= part.lvis_rules() is not None
    if count:
        say(f"the crowds and ignored regions{where} ({count}), so scores count them as background")
    if (are_difficult := difficult_rows(index)).any():
        say(f"the difficult flag of {objects(are_difficult)}, so scores count every object")
    if has_lvis_rules:
        say(f"LVIS's lists of classes{where}, so scores take every image as fully labelled")
    if not geometry:
        return
    unwritten = geometry.has_outline & ~rows.has_usable_outline
    if task == "pose":
        if unwritten.any() and not is_named:
            remedy = f"To write those instead, set dataset.task to segment. {_OTHER_FORMATS}"
            say(f"the outlines of {objects(unwritten)} beside keypoints", remedy)
        are_outside = ~_are_inside(geometry.keypoints) & (geometry.keypoints[..., 2] > 0)
        if are_outside.any():
            say(f"the keypoints of {objects(are_outside.any(axis=1))} that lie outside the image")
    elif unwritten.any():
        remedy = f"To write the outlines instead, set dataset.task to segment. {_OTHER_FORMATS}"
        say(f"the outlines of {objects(unwritten)}, which do not fit their boxes", remedy)
    if task == "segment" and is_named and not rows.is_outlined.all():
        warn(f"The export leaves out {objects(~rows.is_outlined)} without an outline.")
    mixed, kept_apart = "boxes and outlines in one file", "The formats coco and shards can."
    if rows.is_rectangle.any():
        say(f"{mixed}, so a rectangle stands for {objects(rows.is_rectangle)}", kept_apart)
    if (are_boxed := rows.has_usable_outline & ~rows.is_outlined).any():
        remedy = "To keep the outlines, set dataset.task to segment and dataset.missing_outlines."
        say(f"{mixed}, so only the box is left of {objects(are_boxed)}", f"{kept_apart} {remedy}")
    if task == "obb":
        images = [image for image in range(len(index)) if _reaches_outside(rows.values(image))]
        if images:
            warn(
                f"In {counted(len(images), 'image')}, such as {index.path(images[0])}, an "
                "oriented box is larger than the image, or has its centre outside it. Ultralytics "
                f"skips such images. {BOXES_ONLY}"
            )


def _fit_their_boxes(index: Index) -> np.ndarray:
    assert index.geometry
    image_wh = index.image_wh[index.box_images()]
    return boxes_fit_outlines(index.geometry, index.box_rows[:, 1:], image_wh)


def _quadrilaterals(index: Index) -> np.ndarray:
    """Return (n, 4, 2) pixels, for an index whose outlines all have four corners."""
    assert index.geometry
    image_wh = index.image_wh[index.box_images()[index.geometry.has_outline]]
    corners = index.geometry.points.reshape(-1, _QUADRILATERAL_ROWS, 2)[:, :4]
    return np.asarray(corners * image_wh[:, None].astype(np.float64))


def _are_inside(points: np.ndarray) -> np.ndarray:
    """Say which points, whose x and y are fractions of their image, lie within it."""
    return np.asarray((np.abs(points[..., :2] - 0.5) <= 0.5).all(axis=-1))


def _reaches_outside(rows: list[list[float]]) -> bool:
    """Say whether Ultralytics would refuse some oriented rows, for the upright box around one."""
    corners = np.array(rows).reshape(-1, 9)[:, 1:].reshape(-1, 4, 2)
    near, far = corners.min(axis=1), corners.max(axis=1)
    boxes = np.hstack([(near + far) / 2, far - near])
    return bool((np.abs(boxes - 0.5) > 0.5 + _ULTRALYTICS_SLACK).any())


def _corners(box: list[float]) -> np.ndarray:
    cx, cy, w, h = box
    left, top, right, bottom = cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).clip(0, 1)


def _oriented(polygons: list[np.ndarray], wh: np.ndarray) -> np.ndarray:
    """Return the four corners of an outline, or of the smallest rectangle around it."""
    points = np.concatenate(polygons)
    if len(points) == 4:
        return points
    return np.asarray(cv2.boxPoints(cv2.minAreaRect((points * wh).astype(np.float32))) / wh)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote odd strings, since PyYAML otherwise changes some line breaks."""
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def write_data_yaml(
    splits: Sequence[ExportedSplit],
    folder: Path,
    split_folders: dict[str, str],
    task: str,
    with_skeleton: bool,
) -> None:
    names, geometry = splits[0].index.names, splits[0].index.geometry
    manifest: dict[str, Any] = dict(split_folders)
    if any(split.index.has_names for split in splits):
        manifest["names"] = dict(enumerate(names))
    else:
        manifest["nc"] = len(names)
    if channels := stated_channels(splits):
        manifest["channels"] = channels
    if task:
        manifest["task"] = task
    if geometry and with_skeleton:
        manifest.update(skeleton_keys(geometry.skeleton, len(names), has_pose_rows=task == "pose"))
    manifest["yolo_data_export"] = FORMAT_VERSION
    content = yaml.dump(manifest, None, _Dumper, allow_unicode=True, sort_keys=False).encode()
    if len(names) >= limits.CLASSES or len(content) > limits.MANIFEST_BYTES:
        raise DataError(
            f"The names of {len(names)} classes are more than a data.yaml may hold. Keep fewer "
            "with dataset.classes, or export to the format coco."
        )
    (folder / "data.yaml").write_bytes(content)


def skeleton_keys(skeleton: Skeleton, class_count: int, has_pose_rows: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if has_pose_rows:
        keys["kpt_shape"] = [len(skeleton.names), 3]
    if skeleton.flip_idx:
        keys["flip_idx"] = list(skeleton.flip_idx)
    if skeleton.has_names:
        count = class_count if class_count * len(skeleton.names) <= _MOST_KEYPOINT_NAMES else 1
        keys["kpt_names"] = {class_id: list(skeleton.names) for class_id in range(count)}
    return keys
