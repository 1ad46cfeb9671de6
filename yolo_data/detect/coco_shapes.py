"""Masks and keypoints in the form that pycocotools scores."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.index.formats.coco.masks import outline_of
from yolo_data.index.geometry.drawn import NOTHING
from yolo_data.index.geometry.record import points_in, polygons_in
from yolo_data.support.extras import import_extra

_MASK_SHARE = 0.53  # Of a person's box, on average in COCO. Keypoints are scored by that area.


def found_shapes(
    batch: Any, counts: Sequence[int], masks: Any, keypoints: torch.Tensor | None
) -> list[list[dict[str, Any]]]:
    """Return for each sample the shapes of its first detections, on the original image."""
    shapes: list[list[dict[str, Any]]] = [[{} for _ in range(count)] for count in counts]
    for name, field, given in (("segment", "masks", masks), ("pose", "keypoints", keypoints)):
        if given is not None and field not in batch._fields:
            raise DataError(f"To score {field}, set dataset.task to {name}.")
        if given is not None and (
            len(given) != len(counts) or any(len(own) < n for own, n in zip(given, counts))
        ):
            raise DataError(f"{field} must have an entry for each detection of each sample.")
    if masks is not None:
        for sample, own in enumerate(shapes):  # One at a time, since they are large.
            lone = type(batch)(*(tensor[sample : sample + 1] for tensor in batch))
            (original,) = lone.masks_to_original([masks[sample][: len(own)].detach()])
            for shape, mask in zip(own, original.cpu().numpy()):
                runs = mask_tools().encode(np.asfortranarray(mask, np.uint8))
                shape["segmentation"] = {**runs, "counts": runs["counts"].decode()}
    if keypoints is not None:
        if keypoints.shape[2:3] != batch.keypoints.shape[2:3] or not keypoints.isfinite().all():
            raise DataError(f"A detection needs {batch.keypoints.shape[2]} finite keypoints.")
        points = batch.keypoints_to_original(keypoints.detach())[..., :2].double().cpu().numpy()
        for own, poses in zip(shapes, points):
            for shape, pose in zip(own, poses.round(3).tolist()):
                shape["keypoints"] = [value for x, y in pose for value in (x, y, 1)]
    return shapes


def as_found(box: dict[str, Any], shapes: dict[str, Any], kind: str) -> dict[str, Any]:
    """COCO sorts a detection by the area of the shape that is scored."""
    key = "segmentation" if kind == "segm" else "keypoints"
    if key not in shapes:
        raise DataError(f"Give add() the {'masks' if kind == 'segm' else key} of every batch.")
    if kind == "segm":
        return {**box, **shapes, "area": float(mask_tools().area(shapes[key]))}
    return {**box, **shapes, "area": np.ptp(np.reshape(shapes[key], (-1, 3)), axis=0)[:2].prod()}


def as_true(
    box: dict[str, Any], shapes: dict[str, Any], kind: str, wh: Sequence[int], keypoint_count: int
) -> Iterator[dict[str, Any]]:
    """An object without an outline is left out. COCO ignores one without keypoints by itself."""
    if kind == "keypoints":
        values = list(NOTHING.with_keypoints(shapes["keypoints"]).keypoints)
        values = values if len(values) == 3 * keypoint_count else [0.0] * 3 * keypoint_count
        area = box["area"] * (_MASK_SHARE if shapes.get("lacks_area") else 1)
        yield {
            **box,
            "keypoints": values,
            "num_keypoints": sum(map(bool, values[2::3])),
            "area": area,
        }
    elif runs := _runs_of(shapes["segmentation"], *wh):
        area = float(mask_tools().area(runs)) if shapes.get("lacks_area") else box["area"]
        yield {**box, "segmentation": runs, "area": area}


def _runs_of(segmentation: Any, width: int, height: int) -> Any:
    """pycocotools trusts its input, so it gets only what has been read and found sound."""
    tools, outline = mask_tools(), outline_of(segmentation).outline
    polygons = polygons_in(points_in(outline))
    if not polygons:
        return None
    reach = 2 * max(width, height)
    # Rounding undoes float32, which would move a coordinate such as 10.3 across one of its ties.
    flat = [polygon.round(3).clip(-reach, reach).ravel().tolist() for polygon in polygons]
    return tools.merge(tools.frPyObjects(flat, height, width))


def mask_tools() -> Any:
    return import_extra("pycocotools.mask", "eval")
