"""Masks, keypoints and outlines, in the forms in which they are scored."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.detect.evaluation.geometry import within_image
from yolo_data.errors import DataError
from yolo_data.index.geometry import points_in, polygons_in
from yolo_data.plan.labels.polygons import tightest_angle
from yolo_data.reading.labels.masks import outline_of
from yolo_data.reading.labels.object_geometry import NO_GEOMETRY, rotated_outline
from yolo_data.support.imports import import_extra

_PIXELS_AT_A_TIME = 2**23
_COLUMN_STEP = 2**32  # More than any image's height.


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


def true_keypoints(shapes: dict[str, Any] | None, count: int) -> Sequence[float]:
    """Return x, y and visibility for each keypoint, or zeros if the object has none."""
    values = NO_GEOMETRY.with_keypoints(shapes["keypoints"]).keypoints if shapes else ()
    return values if len(values) == 3 * count else [0.0] * 3 * count


def true_mask(shapes: dict[str, Any] | None, region: np.ndarray | None, wh: Sequence[int]) -> Any:
    """Return an object's runs, or None. A crowd without an outline fills the box `region`."""
    runs = _runs_of(shapes["segmentation"], *wh) if shapes else None
    if runs is None and region is not None:
        return _runs_of([list(rotated_outline(region.tolist(), 0))], *wh)
    return runs


def true_rectangle(shapes: dict[str, Any] | None, xywh: np.ndarray, wh: np.ndarray) -> np.ndarray:
    """Return the cx, cy, w, h and angle that a batch of the whole image would give an object.

    Its direction is that of the smallest rectangle around the outline, and its size is that of the
    part within the image. Without an outline, it is the upright box.
    """
    polygons = [np.reshape(flat, (-1, 2)) for flat in shapes["segmentation"]] if shapes else []
    visible = [part for part in (within_image(polygon, wh) for polygon in polygons) if len(part)]
    if not visible:
        return np.array([*(xywh[:2] + xywh[2:] / 2), *xywh[2:], 0])
    angle = tightest_angle(np.concatenate(polygons))
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    turned = np.concatenate(visible) @ axes.T
    near, far = turned.min(0), turned.max(0)
    return np.array([*((near + far) / 2 @ axes), *(far - near), angle])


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


class Runs(NamedTuple):
    """Each run goes down one column. They are sorted by column, and then from the top."""

    columns: np.ndarray  # (R,) int64
    tops: np.ndarray  # (R,) int64
    bottoms: np.ndarray  # (R,) int64, one past the last pixel

    @classmethod
    def of_tile(cls, segmentation: dict[str, Any], left: int, top: int) -> Runs:
        """Move a mask in COCO's form from a tile into its image."""
        pixels = mask_tools().decode(segmentation).T
        columns = np.flatnonzero(pixels.any(axis=1))
        padded = np.zeros((len(columns), pixels.shape[1] + 2), bool)
        padded[:, 1:-1] = pixels[columns]
        places, edges = np.nonzero(padded[:, 1:] != padded[:, :-1])
        return cls(columns[places[::2]] + left, edges[::2] + top, edges[1::2] + top)

    @property
    def area(self) -> int:
        return int((self.bottoms - self.tops).sum())

    def within(self, window: Sequence[int]) -> Runs:
        x0, y0, x1, y1 = window
        tops, bottoms = np.maximum(self.tops, y0), np.minimum(self.bottoms, y1)
        kept = (self.columns >= x0) & (self.columns < x1) & (tops < bottoms)
        return Runs(self.columns[kept], tops[kept], bottoms[kept])

    def shared_area(self, other: Runs) -> int:
        # With the starts and the ends each sorted, runs overlap from a start to the end before it.
        edges = np.concatenate([self._edges(_COLUMN_STEP), other._edges(_COLUMN_STEP)])
        starts, ends = np.sort(edges, axis=0).T
        return int(np.maximum(ends[:-1] - starts[1:], 0).sum())

    def encoded(self, width: int, height: int) -> dict[str, Any]:
        """Return COCO's form, for an image of this size."""
        counts = np.diff([0, *self._edges(height).ravel().tolist(), width * height]).tolist()
        plain = {"size": [height, width], "counts": counts}
        return dict(mask_tools().frPyObjects(plain, height, width))

    def _edges(self, height: int) -> np.ndarray:
        """Return the (R, 2) starts and ends, counted down one column after another."""
        return np.asarray(
            np.column_stack([self.tops, self.bottoms]) + self.columns[:, None] * height
        )
