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
_PIXELS_AT_A_TIME = 2**23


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
        for sample, sample_shapes in enumerate(shapes):
            lone = type(batch)(*(tensor[sample : sample + 1] for tensor in batch))
            kept_masks = masks[sample][: len(sample_shapes)].detach()
            for shape, mask in zip(sample_shapes, _on_original(lone, kept_masks)):
                shape["segmentation"] = encoded(mask)
    if keypoints is not None:
        if keypoints.shape[2:3] != batch.keypoints.shape[2:3] or not keypoints.isfinite().all():
            raise DataError(f"A detection needs {batch.keypoints.shape[2]} finite keypoints.")
        points = batch.keypoints_to_original(keypoints.detach())[..., :2].double().cpu().numpy()
        marked = np.concatenate([points.round(3), np.ones_like(points[..., :1])], axis=-1)
        for sample_shapes, poses in zip(shapes, marked):
            for shape, pose in zip(sample_shapes, poses):
                shape["keypoints"] = pose.ravel().tolist()
                shape["keypoints"][2::3] = [1] * len(pose)  # COCO's files have a whole number here.
    return shapes


def _on_original(sample: Any, masks: torch.Tensor) -> Iterator[np.ndarray]:
    """Map a few masks at a time, so that the same memory serves them all."""
    for part in masks.split(max(_PIXELS_AT_A_TIME // max(int(sample.sizes.prod()), 1), 1)):
        yield from sample.masks_to_original([part])[0].cpu().numpy()


def encoded(mask: np.ndarray) -> dict[str, Any]:
    """Return (H, W) booleans as COCO's compressed runs, which go down the columns.

    pycocotools would need a transposed copy of the whole mask. This looks only for its edges.
    """
    height, width = mask.shape
    rows = np.flatnonzero(mask.any(axis=1))
    top, bottom = (max(rows[0] - 1, 0), rows[-1] + 2) if len(rows) else (0, 0)
    band = mask[top:bottom]
    ys, xs = np.divmod(np.flatnonzero(band[1:] != band[:-1]), width)
    # A column goes on from the end of the one before it, and the first from the background.
    # A filler's mask has no row at all.
    at_top = np.flatnonzero(mask[:1] != np.append(False, mask[-1:, :-1]))
    edges = np.sort(np.concatenate([xs * height + ys + top + 1, at_top * height]))
    lengths = np.diff(np.concatenate([[0], edges, [mask.size]]))
    plain = {"size": [height, width], "counts": lengths.tolist()}
    runs = mask_tools().frPyObjects(plain, height, width)
    return {**runs, "counts": runs["counts"].decode()}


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
