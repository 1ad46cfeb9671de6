"""Masks, keypoints and outlines, in the forms in which they are scored."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, NamedTuple, Sequence

import numpy as np
from torch import Tensor

from yolo_data.batch import Batch
from yolo_data.batch.fields import map_tensors
from yolo_data.detect.evaluation.geometry import tightest_box, within_image
from yolo_data.errors import DataError
from yolo_data.plan.labels.polygons import tightest_angle
from yolo_data.reading.formats.coco.ground_truth import polygons_of
from yolo_data.reading.labels.object_geometry import NO_GEOMETRY, rotated_outline
from yolo_data.support.imports import import_extra

_PIXELS_AT_A_TIME = 2**23
_COLUMN_STEP = 2**32  # More than any image's height.


def masks_on_originals(
    batch: Batch, masks: Tensor | Sequence[Tensor], counts: Sequence[int]
) -> list[np.ndarray]:
    """Return each sample's first `count` masks on its original image, as `encode_mask` does."""
    _check_shapes(batch, "masks", "segment", masks, counts)
    all_encoded = []
    for sample, count in enumerate(counts):
        single = map_tensors(batch, itemgetter(slice(sample, sample + 1)))
        # A few at a time, so that the same memory serves them all.
        at_a_time = max(_PIXELS_AT_A_TIME // max(int(single.sizes.prod()), 1), 1)
        encoded: list[dict[str, Any]] = []
        if count:
            for some in masks[sample][:count].detach().split(at_a_time):
                encoded += map(encode_mask, single.masks_to_original([some])[0].cpu().numpy())
        all_encoded.append(np.array(encoded, object))
    return all_encoded


def keypoints_on_originals(batch: Batch, keypoints: Tensor, counts: Sequence[int]) -> np.ndarray:
    """Return (B, n, K, 2) pixels of the original images, rounded as in a results file."""
    _check_shapes(batch, "keypoints", "pose", keypoints, counts)
    if keypoints.shape[2:3] != batch.keypoints.shape[2:3] or not keypoints.isfinite().all():
        raise DataError(f"A detection needs {batch.keypoints.shape[2]} finite keypoints.")
    points = batch.keypoints_to_original(keypoints.detach())[..., :2]
    return points.double().cpu().numpy().round(3)


def _check_shapes(
    batch: Batch, field: str, task: str, shapes: Tensor | Sequence[Tensor], counts: Sequence[int]
) -> None:
    if field not in batch._fields:
        raise DataError(f"To score {field}, set dataset.task to {task}.")
    if len(shapes) != len(counts) or any(len(some) < n for some, n in zip(shapes, counts)):
        raise DataError(f"{field} must have an entry for each detection of each sample.")


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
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
    runs = _coded(edges, width, height)
    return {**runs, "counts": runs["counts"].decode()}


def _coded(edges: np.ndarray, width: int, height: int) -> Any:
    """Return COCO's coding of a mask that changes at `edges`, counted down each column in turn."""
    counts = np.diff(np.concatenate([[0], edges, [width * height]])).tolist()
    return mask_tools().frPyObjects({"size": [height, width], "counts": counts}, height, width)


def true_keypoints(shapes: dict[str, Any] | None, count: int) -> Sequence[float]:
    """Return x, y and visibility for each keypoint, or zeros if the object has none."""
    values = NO_GEOMETRY.with_keypoints(shapes["keypoints"]).keypoints if shapes else ()
    return values if len(values) == 3 * count else [0.0] * 3 * count


def true_mask(shapes: dict[str, Any] | None, region: np.ndarray | None, wh: Sequence[int]) -> Any:
    """Return an object's runs, or None. A crowd without an outline fills the box `region`."""
    runs = _rasterise(shapes["segmentation"], *wh) if shapes else None
    if runs is None and region is not None:
        return _rasterise([list(rotated_outline(region.tolist(), 0))], *wh)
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
    return tightest_box(np.concatenate(visible), np.array([angle]))


def _rasterise(segmentation: Any, width: int, height: int) -> Any:
    """Return an outline's run-length coding, or None if it has no polygon.

    pycocotools trusts its input, so it gets only polygons that our reader has accepted.
    """
    tools, polygons = mask_tools(), polygons_of(segmentation)
    if not polygons:
        return None
    reach = 2 * max(width, height)
    # Rounding undoes float32, which would move a coordinate such as 10.3 across one of its ties.
    flat = [polygon.round(3).clip(-reach, reach).ravel().tolist() for polygon in polygons]
    return tools.merge(tools.frPyObjects(flat, height, width))


def mask_tools() -> Any:
    return import_extra("pycocotools.mask", "eval")


class MaskRuns(NamedTuple):
    """A mask as runs of pixels, so that a mask in a large image is never drawn at that size.

    Each run goes down one column. The runs are sorted by column, and then from the top.
    """

    columns: np.ndarray  # (R,) int64
    tops: np.ndarray  # (R,) int64
    bottoms: np.ndarray  # (R,) int64, one past the last pixel

    @classmethod
    def of_tile(cls, segmentation: dict[str, Any], left: int, top: int) -> MaskRuns:
        """Move a mask in COCO's form from a tile into its image."""
        pixels = mask_tools().decode(segmentation).T
        columns = np.flatnonzero(pixels.any(axis=1))
        padded = np.zeros((len(columns), pixels.shape[1] + 2), bool)
        padded[:, 1:-1] = pixels[columns]
        rows_of_edges, edges = np.nonzero(padded[:, 1:] != padded[:, :-1])
        return cls(columns[rows_of_edges[::2]] + left, edges[::2] + top, edges[1::2] + top)

    @property
    def area(self) -> int:
        return int((self.bottoms - self.tops).sum())

    def within(self, window: Sequence[int]) -> MaskRuns:
        x0, y0, x1, y1 = window
        tops, bottoms = np.maximum(self.tops, y0), np.minimum(self.bottoms, y1)
        kept = (self.columns >= x0) & (self.columns < x1) & (tops < bottoms)
        return MaskRuns(self.columns[kept], tops[kept], bottoms[kept])

    def shared_area(self, other: MaskRuns) -> int:
        # With the starts and the ends each sorted, runs overlap from a start to the end before it.
        edges = np.concatenate([self._edges(_COLUMN_STEP), other._edges(_COLUMN_STEP)])
        starts, ends = np.sort(edges, axis=0).T
        return int(np.maximum(ends[:-1] - starts[1:], 0).sum())

    def encoded(self, width: int, height: int) -> dict[str, Any]:
        """Return COCO's form, for an image of this size."""
        return dict(_coded(self._edges(height).ravel(), width, height))

    def _edges(self, height: int) -> np.ndarray:
        """Return the (R, 2) starts and ends, counted down one column after another."""
        column_starts = self.columns[:, None] * height
        return np.asarray(np.column_stack([self.tops, self.bottoms]) + column_starts)
