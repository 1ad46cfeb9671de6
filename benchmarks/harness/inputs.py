"""Datasets of many distinct files, made from a small one."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from yolo_data import mix, open_index
from yolo_data.export.contents import named_task
from yolo_data.export.yolo import YoloRows, skeleton_keys


class Copy(NamedTuple):
    """A dataset in the YOLO format, with the folders `images` and `labels`."""

    folder: Path
    files: int
    classes: int
    keys: dict  # Those of its `data.yaml` that describe its shapes.

    @property
    def images(self) -> list[Path]:
        return sorted((self.folder / "images").iterdir())


def copied_dataset(source, folder: Path, count: int, task="detect", rewrite=None) -> Copy:
    """Copy a dataset's images to `count` files.

    `rewrite` takes an image in BGR, and returns the suffix and the bytes to store in its place.
    """
    if task == "detect":
        index = open_index(source, verbose=False)
    else:  # Samples with shapes are few, so take both splits.
        cfg, splits = {"dataset.task": task}, ("train", "val")
        index = mix([open_index(source, s, cfg, verbose=False) for s in splits])
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    task = named_task([index])
    rows, keys = YoloRows(index, task, is_named=True), {"task": task} if task else {}
    if task == "pose":
        keys.update(skeleton_keys(index.geometry.skeleton, len(index.names), has_pose_rows=True))
        keys.pop("kpt_names", None)
    for original in range(min(len(index), count)):
        path = Path(index.path(original))
        if rewrite:
            suffix, content = rewrite(cv2.imread(str(path)))
        else:
            suffix, content = path.suffix, path.read_bytes()
        labels = rows.text(original) if task else box_rows(index.boxes(original))
        for number in range(original, count, len(index)):
            (folder / "images" / f"{number:07}{suffix}").write_bytes(content)
            (folder / "labels" / f"{number:07}.txt").write_text(labels)
    if keys:
        (folder / "data.yaml").write_text(json.dumps({"nc": len(index.names), **keys}))
    return Copy(folder, count, len(index.names), keys)


def box_rows(boxes) -> str:
    """Write (N, 5) classes and boxes as the text of a YOLO label file."""
    return "".join(" ".join(f"{value:g}" for value in box) + "\n" for box in boxes)


def encoded(image: np.ndarray, suffix: str = ".jpg", *flags: int) -> tuple[str, bytes]:
    """`flags` are OpenCV's. By default its JPEGs are 4:2:0, at a quality of 95."""
    return suffix, cv2.imencode(suffix, image, flags)[1].tobytes()


def resized_to(width: int, height: int):
    """Return a `rewrite` for `copied_dataset`."""
    return lambda image: encoded(cv2.resize(image, (width, height)))


def linked(copy: Copy, folder: Path, count: int, kinds=("images", "labels")) -> Copy:
    """Multiply a copied dataset by hard links, for benchmarks that decode little of it."""
    for kind in kinds:
        (folder / kind).mkdir(parents=True)
        files = sorted((copy.folder / kind).iterdir())
        for number in range(count):
            file = files[number % len(files)]
            os.link(file, folder / kind / f"{number:07}{file.suffix}")
    if copy.keys:
        shutil.copy(copy.folder / "data.yaml", folder)
    return copy._replace(folder=folder, files=count)


def distinct_jpeg(jpeg: bytes, number: int) -> bytes:
    """Put a number in a comment, so that copies of one picture are different files."""
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8, "big") + jpeg[2:]


def collages(source, folder: Path, count: int, width: int, height: int, suffix=".jpg") -> Copy:
    """Write large images with as much detail in each pixel as photographs, and as many bytes."""
    index = open_index(source, verbose=False)
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    for number in range(count):
        image, boxes = _collage(index, width, height, first=7 * number)
        content = encoded(image, suffix)[1]
        if suffix == ".jpg":
            content = distinct_jpeg(content, number)
        (folder / "images" / f"{number:07}{suffix}").write_bytes(content)
        (folder / "labels" / f"{number:07}.txt").write_text(box_rows(boxes))
    return Copy(folder, count, len(index.names), {})


def _collage(index, width: int, height: int, first: int) -> tuple[np.ndarray, list]:
    """Fill an image with rows of photographs at their own resolution."""
    image, boxes, x, y = np.empty((height, width, 3), np.uint8), [], 0, 0
    row_height = int(np.percentile(index.image_wh[:, 1], 25))
    for number in itertools.cycle(np.roll(np.arange(len(index)), -first).tolist()):
        if y >= height:
            break
        if index.image_wh[number, 1] < row_height:
            continue
        cell = image[y : y + row_height, x : x + index.image_wh[number, 0]]
        cell[...] = cv2.imread(index.path(number))[: len(cell), : cell.shape[1]]
        for name, *box in index.boxes(number) * [1, *np.tile(index.image_wh[number], 2)]:
            if box[0] + box[2] / 2 <= cell.shape[1] and box[1] + box[3] / 2 <= len(cell):
                boxes.append([name, *np.add(box, [x, y, 0, 0]) / ([width, height] * 2)])
        x += cell.shape[1]
        if x >= width:
            x, y = 0, y + row_height
    return image, boxes
