"""Collecting any detector's output over a split, and scoring it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from yolo_data.batch import Batch
from yolo_data.batch.spec import TaskSpec
from yolo_data.config import Config, loader_settings
from yolo_data.detect.evaluation.coco_scores import CocoScores, coco_scores, usual_sigmas
from yolo_data.detect.evaluation.geometry import touching_pairs
from yolo_data.detect.evaluation.merging import merge_tiles
from yolo_data.detect.evaluation.objects import NO_DETECTIONS, Detected, are_oriented, corners_from
from yolo_data.detect.evaluation.outputs import (
    Classes,
    Output,
    carried_names,
    listed_names,
    match_classes,
    read_output,
)
from yolo_data.detect.evaluation.shapes import keypoints_on_originals, masks_on_originals
from yolo_data.detect.evaluation.table import evaluation_table
from yolo_data.detect.evaluation.truth import read_truth
from yolo_data.errors import DataError, warn
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.order.ranks import has_process_group
from yolo_data.reading import Data, open_split
from yolo_data.storage.paths import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

_TASK_OF_KIND = {"segm": "segment", "keypoints": "pose", "obb": "obb"}
_MOST_CLASSES = 2**31
_SAME_CENTRE = 0.01  # As a fraction of the image.


class Evaluator:
    """Scores detections on the batches of `Loader(data, cfg, mode="val")`, or of test mode.

    The truth is the dataset's own, so `dataset.max_bbox_per_scale` cuts nothing from it. Only
    the images that were added are scored. Detections in tiles are merged, and an image is scored
    as a whole once all its tiles have been added.

    Args:
        data, cfg, verbose: As for the Loader.
        names: The detector's class names, if it numbers classes otherwise than the dataset, as a
            list or by number. They are matched by name, and other detections are left out.
            Ultralytics' Results bring their own.
    """

    def __init__(
        self,
        data: Data,
        cfg: Config | None = None,
        *,
        names: Sequence[str] | Mapping[int, str] | None = None,
        verbose: bool = True,
    ) -> None:
        settings = loader_settings(cfg)
        if settings.dataset.test.data_aug:
            raise DataError(
                "Detections on augmented images cannot be mapped back to the originals. "
                "Set dataset.test.data_aug to false."
            )
        index = open_split(data, "val", settings, verbose)
        self._index, self._tiling = index, index.tiling
        self._truth = read_truth(index.whole, settings)
        self._takes_carried_names = names is None and index.has_names
        self._classes = Classes(self._truth.names, None)
        if names is not None:
            self._classes = match_classes(listed_names(names), self._truth.names)
        self._classes_by_names: dict[tuple[str, ...], Classes] = {}
        self._added: dict[int, Detected] = {}  # By the position of each image or tile.
        self._merged: dict[int, Detected] | None = None  # By whole image, until more are added.
        self._task = TaskSpec.from_settings(settings, index)

    @property
    def origin(self) -> str:
        """Where the truth was read from."""
        return self._truth.origin

    def add(
        self,
        batch: Batch,
        detections: Any,
        *,
        source: str | None = None,
        masks: Tensor | Sequence[Tensor] | None = None,
        keypoints: Tensor | None = None,
    ) -> None:
        """Take a model's output for a batch. It skips fillers, and a repeat replaces the first.

        Args:
            detections: What a detector of torchvision, Ultralytics or Hugging Face returns. Or
                (n, 6) rows for each image, or `Detections`: x0, y0, x1, y1 in pixels of the batch's
                images, a score, and a class from 0. For the task `obb`, (n, 7) rows have cx, cy, w,
                h and angle, as in `batch.oriented`, in place of the corners.
            source: `"transformers"` for the dicts of its `post_process_object_detection`, in pixels
                of the original images. Dicts are otherwise taken for torchvision's. For raw
                logits of a model that is not known, the type that it works like, such as `"detr"`.
            masks: For each sample, (n, h, w) booleans or probabilities that span its whole image.
            keypoints: (B, n, K, 2 or 3), in pixels of the batch's images.
        """
        self._check_origin(batch)
        classes = self._classes_of(detections)
        output = read_output(batch, detections, classes, source)
        if masks is None and self._task.task == "segment":
            masks = output.masks
        if keypoints is None and self._task.task == "pose":
            keypoints = output.keypoints
        output = output._replace(masks=masks, keypoints=keypoints)
        self._added.update(self._on_originals(batch, output, classes))
        self._merged = None

    def gather(self) -> None:
        """Take what the other ranks of `torch.distributed` have added. Every rank must call it."""
        if not has_process_group():
            return
        parts: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(parts, (self._index.fingerprint, self._added))
        if any(fingerprint != self._index.fingerprint for fingerprint, _ in parts):
            raise DataError(f"Some rank's Evaluator has other images or labels than {self.origin}.")
        for _, added in parts:
            self._added.update(added)
        self._merged = None

    def __repr__(self) -> str:
        kind = "tiles" if self._tiling else "images"
        return f"<Evaluator with {len(self._added)} of {len(self._index)} {kind}: {self.origin}>"

    def detections(self) -> dict[int, np.ndarray]:
        """Return (n, 6) rows of x0, y0, x1, y1, score and class for each original image.

        Oriented detections come as (n, 7) rows of cx, cy, w, h, angle, score and class. An image's
        key is its position in the index, before that was cut into any tiles.
        """
        by_image, rows = self._by_image(), {}
        is_oriented = are_oriented(by_image)
        for image, detected in sorted(by_image.items()):
            if detected.oriented is not None:
                boxes = detected.oriented
            elif is_oriented and not len(detected.scores):
                boxes = np.empty((0, 5))
            else:
                boxes = corners_from(detected.xywh)
            rows[image] = np.column_stack([boxes, detected.scores, detected.classes])
        return rows

    def coco_scores(
        self,
        kind: str | None = None,
        max_detections: int | None = None,
        *,
        sigmas: Sequence[float] | None = None,
    ) -> CocoScores:
        """Return mAP by the rules of the dataset's benchmark. It needs the `eval` extra.

        Args:
            kind: `"bbox"`, `"segm"`, `"keypoints"` or `"obb"`. The default is `"obb"` for that
                task, and otherwise `"bbox"`.
            max_detections: How many count for each image and class. The default is COCO's 100, or
                20 for keypoints, unless an image has more objects. LVIS has 300 for each image.
            sigmas: Each keypoint's tolerance. The default is COCO's for 17, and else 1 / K.
        """
        if kind is None:
            kind = "obb" if self._task.task == "obb" else "bbox"
        if kind not in ("bbox", *_TASK_OF_KIND):
            raise DataError(
                f"kind must be 'bbox', 'segm', 'keypoints' or 'obb', not {quoted(kind)}."
            )
        if kind != "bbox" and _TASK_OF_KIND[kind] != self._task.task:
            raise DataError(
                f"To score {kind!r}, give Evaluator dataset.task: {_TASK_OF_KIND[kind]}."
            )
        if max_detections is not None:
            max_detections = whole_number("max_detections", max_detections, 1)
        self._check_scorable()
        tolerances, count = None, self._task.keypoints
        if kind == "keypoints":
            tolerances = usual_sigmas(count) if sigmas is None else np.asarray(sigmas, float)
            if tolerances.shape != (count,) or not (tolerances > 0).all():
                raise DataError(f"sigmas must be {count} numbers above 0, not {quoted(sigmas)}.")
        return coco_scores(self._truth, self._by_image(), kind, tolerances, max_detections)

    def table(self, by_class: bool = False) -> str:
        """Return Graphcore's table of precision, recall and mAP."""
        self._check_scorable()
        return evaluation_table(self._truth, self._by_image(), by_class)

    def save_results(self, path: StrPath) -> None:
        """Write the detections as a COCO results file."""
        Path(path).write_text(json.dumps(list(self._results())), encoding="utf-8")

    def _by_image(self) -> dict[int, Detected]:
        """Return the detections in each whole image that can be scored."""
        if not self._tiling:
            return self._added
        if self._merged is None:
            self._merged = merge_tiles(self._added, self._tiling)
        return self._merged

    def _on_originals(self, batch: Batch, output: Output, classes: Classes) -> dict[int, Detected]:
        """Map a batch's detections to the pixels of its original images, and to their classes."""
        oriented = masks = keypoints = None
        if output.oriented is not None:
            if self._task.task != "obb" or "oriented" not in batch._fields:
                raise DataError(
                    "Rows of seven numbers are oriented detections. To score them, give the Loader "
                    "and the Evaluator dataset.task: obb."
                )
            oriented = batch.oriented_to_original(output.oriented).double().numpy()
        width = output.rows.shape[1]
        counts = output.counts.clamp(0, width).long().tolist()
        if output.masks is not None:
            masks = masks_on_originals(batch, output.masks, counts)
        if output.keypoints is not None:
            keypoints = keypoints_on_originals(batch, output.keypoints, counts)
        xywh = box_convert(batch.to_original(output.rows[..., :4]).double(), "xyxy", "xywh").numpy()
        scores, labels = np.moveaxis(output.rows[..., 4:].double().numpy(), -1, 0)
        images = batch.indices.cpu().numpy()
        is_real = (np.arange(width) < np.c_[counts]) & (images[:, None] >= 0)
        self._check_values(xywh[is_real], scores[is_real], labels[is_real], classes)
        class_ids = np.full(labels.shape, -1)  # It stays -1 for a detection that is left out.
        class_ids[is_real] = classes.to_dataset(labels[is_real].astype(np.int64))

        by_image = {}
        for sample, image in enumerate(images.tolist()):
            if image < 0:
                continue
            kept = np.flatnonzero(class_ids[sample] >= 0)
            if not len(kept):
                by_image[image] = NO_DETECTIONS
                continue
            kept = kept[np.argsort(-scores[sample, kept], kind="stable")]
            by_image[image] = Detected(
                images=np.full(len(kept), image),
                classes=class_ids[sample, kept],
                xywh=xywh[sample, kept],
                scores=scores[sample, kept],
                oriented=None if oriented is None else oriented[sample, kept],
                masks=None if masks is None else masks[sample][kept],
                keypoints=None if keypoints is None else keypoints[sample, kept],
            )
        return by_image

    def _check_origin(self, batch: Batch) -> None:
        """Refuse a batch of other data. Image sizes may coincide, so compare the labels too."""
        problem = f"The batch is not from a test-mode loader of {self.origin}"
        if batch.first_class:
            raise DataError(f"{problem}.")
        parts = (batch.indices, batch.sizes, batch.mask(), batch.to_original())
        is_image = batch.indices.cpu().numpy() >= 0
        images, wh, is_real, corners = (part.cpu().numpy()[is_image] for part in parts)
        if (images >= len(self._index)).any() or (self._index.image_wh[images] != wh).any():
            raise DataError(f"{problem}.")
        rows = positions_in_ragged(self._index.box_offsets, images)
        centres, sides = np.hsplit(self._index.box_rows[rows, 1:], 2)
        # A task's boxes follow its outlines, which may fill only a part of the dataset's box.
        has_task = len(batch) > len(Batch._fields)
        slack = _SAME_CENTRE + sides / 2 if has_task else _SAME_CENTRE
        samples = np.nonzero(is_real)[0]
        batch_centres = (corners[is_real, :2] + corners[is_real, 2:]) / 2 / wh[samples]
        with_twin, _ = touching_pairs(
            np.tile(batch_centres, 2),
            images[samples],
            np.hstack([centres - slack, centres + slack]),
            self._index.images_of(rows),
        )
        if len(unknown := np.delete(images[samples], with_twin)):
            raise DataError(
                f"{problem}: its labels are not those of {self._index.path(unknown[0])}. "
                "Give both the same data and config."
            )

    def _classes_of(self, detections: Any) -> Classes:
        """Return the detector's classes: those that its output names, or else the usual ones."""
        names = carried_names(detections, self._truth.names) if self._takes_carried_names else None
        if names is None:
            return self._classes
        if names not in self._classes_by_names:
            self._classes_by_names[names] = match_classes(names, self._truth.names)
        return self._classes_by_names[names]

    def _check_values(
        self, xywh: np.ndarray, scores: np.ndarray, labels: np.ndarray, classes: Classes
    ) -> None:
        limit = _MOST_CLASSES if classes.in_dataset is None else len(classes.in_dataset)
        are_finite = all(np.isfinite(values).all() for values in (xywh, scores, labels))
        if not are_finite or ((labels < 0) | (labels >= limit) | (labels % 1 > 0)).any():
            raise DataError(
                "A detection must be six finite numbers: x0, y0, x1, y1, a score, and then "
                "one of the detector's classes, from 0."
            )
        is_by_number = classes.in_dataset is None and self._index.has_names
        if is_by_number and (labels >= len(classes.names)).any():
            warn(
                f"Some detections have a class beyond the dataset's {len(classes.names)}, which "
                "count from 0. If the detector numbers them otherwise, pass Evaluator its names."
            )

    def _results(self) -> Iterator[dict[str, Any]]:
        """Yield the entries of a COCO results file. A class without a category is left out."""
        ids = self._truth.category_ids
        id_of_class = None if ids is None else dict(enumerate(ids))
        for image, detected in sorted(self._by_image().items()):
            columns = detected.classes.tolist(), detected.xywh.tolist(), detected.scores.tolist()
            for row, (class_id, xywh, score) in enumerate(zip(*columns)):
                category = class_id if id_of_class is None else id_of_class.get(class_id)
                if category is not None:
                    yield {
                        "image_id": self._truth.image_ids[image],
                        "category_id": category,
                        "bbox": [round(value, 3) for value in xywh],
                        "score": round(score, 6),
                        **_shape_keys(detected, row),
                    }

    def _check_scorable(self) -> None:
        if not self._added:
            raise DataError("There is nothing to score, since no batch has been added.")
        if not self._by_image():
            raise DataError("There is nothing to score, since every image still lacks some tiles.")
        objects, images = self._truth.objects, list(self._by_image())
        if not np.isin(objects.images[objects.is_scored], images).any():
            lack = "no box"
            if np.isin(objects.images[objects.is_difficult], images).any():
                lack = "only objects that are marked as difficult, which are not scored"
            raise DataError(f"There is no accuracy, since {self.origin} gives these images {lack}.")


def _shape_keys(detected: Detected, row: int) -> dict[str, Any]:
    """Return what a results file holds of one detection besides its upright box."""
    if detected.oriented is not None:
        return {"oriented": detected.oriented[row].round(6).tolist()}
    keys = {}
    if detected.masks is not None:
        keys["segmentation"] = detected.masks[row]
    if detected.keypoints is not None:
        points = detected.keypoints[row].tolist()
        keys["keypoints"] = [value for x, y in points for value in (x, y, 1)]
    return keys
