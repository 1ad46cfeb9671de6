"""An object's outline or keypoints, in the forms that YOLO and COCO have for them."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from yolo_data.errors import warn
from yolo_data.index import Index
from yolo_data.index.geometry.record import Geometry
from yolo_data.plan.corners import pixel_corners
from yolo_data.support.wording import counted


def yolo_values(index: Index, image: int, row: int, box: list[float]) -> list[float]:
    """Return all that follows the class in a row, or nothing for an object that is left out."""
    geometry, wh = index.geometry, index.image_wh[image]
    if not geometry:
        return box
    if geometry.task == "pose":
        keypoints = geometry.keypoints[row]
        is_inside = (np.abs(keypoints[:, :2] - 0.5) <= 0.5).all(axis=1, keepdims=True)
        return box + _rounded(keypoints * is_inside, 9)
    if geometry.task == "obb":
        return _rounded(_corners(geometry.polygons(row), box, wh), 9)
    from yolo_data.export.outlines import polygon_in_image

    return _rounded(polygon_in_image(geometry.points_of(row), wh), 9)


def coco_keys(index: Index, image: int, row: int) -> dict[str, Any]:
    geometry, wh = index.geometry, index.image_wh[image]
    keys: dict[str, Any] = {}
    if geometry and (polygons := geometry.polygons(row)):
        from yolo_data.export.outlines import area_in_pixels

        keys["segmentation"] = [_rounded(polygon * wh, 3) for polygon in polygons]
        keys["area"] = round(area_in_pixels(geometry.points_of(row), wh), 1)
    if geometry and geometry.skeleton.names:
        keys["keypoints"] = _rounded(geometry.keypoints[row] * [*wh, 1], 3)
        keys["num_keypoints"] = int(np.count_nonzero(geometry.keypoints[row, :, 2]))
    return keys


def manifest_keys(geometry: Geometry | None) -> dict[str, Any]:
    if not geometry or geometry.task != "pose":
        return {"task": geometry.task} if geometry else {}
    names, flip_idx = geometry.skeleton
    flips = {"flip_idx": list(flip_idx)} if flip_idx else {}
    return {"task": "pose", "kpt_shape": [len(names), 3], **flips}


def warn_of_yolos_limits(index: Index) -> None:
    geometry = index.geometry
    if geometry and geometry.task == "segment" and not geometry.has_outline.all():
        lacking = counted(int((~geometry.has_outline).sum()), "object")
        warn(f"The export leaves out {lacking} without an outline, as segmentation does.")
    if geometry and geometry.task == "obb":
        owners = index.box_images().tolist()
        rows = enumerate(zip(owners, index.box_rows[:, 1:].tolist()))
        corners = {row: yolo_values(index, image, row, box) for row, (image, box) in rows}
        images = {
            owners[row] for row, own in corners.items() if min(own) < -0.01 or max(own) > 1.01
        }
        if images:
            warn(
                f"In {counted(len(images), 'image')}, such as {index.path(min(images))}, an "
                "oriented box has a corner outside the image. Ultralytics skips such images."
            )


def _corners(polygons: list[np.ndarray], box: list[float], wh: np.ndarray) -> np.ndarray:
    if not polygons:
        return np.asarray(pixel_corners(np.array([box]), (1, 1))[0, [0, 1, 2, 1, 2, 3, 0, 3]])
    points = np.concatenate(polygons)
    if len(points) == 4:
        return points
    return np.asarray(cv2.boxPoints(cv2.minAreaRect((points * wh).astype(np.float32))) / wh)


def _rounded(values: np.ndarray, decimals: int) -> list[float]:
    numbers = values.astype(np.float64).round(decimals).ravel().tolist()
    return [int(number) if number.is_integer() else number for number in numbers]
