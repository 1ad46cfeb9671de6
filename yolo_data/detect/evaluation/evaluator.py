"""Collecting any detector's output over a split, and scoring it."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from yolo_data.batch import Batch
from yolo_data.batch.spec import TaskSpec
from yolo_data.config import Config, loader_settings
from yolo_data.detect.evaluation.coco_scores import CocoScores, coco_scores, usual_sigmas
from yolo_data.detect.evaluation.geometry import touching_pairs
from yolo_data.detect.evaluation.merging import Found, stitched
from yolo_data.detect.evaluation.objects import corners_from
from yolo_data.detect.evaluation.outputs import (
    Classes,
    carried_names,
    listed_names,
    matched,
    output_of,
)
from yolo_data.detect.evaluation.shapes import found_shapes
from yolo_data.detect.evaluation.table import evaluation_table
from yolo_data.detect.evaluation.truth import read_truth
from yolo_data.errors import DataError, warn
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.order.ranks import has_process_group
from yolo_data.reading import Data, open_split
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

_TASKS = {"segm": "segment", "keypoints": "pose", "obb": "obb"}
_MOST_CLASSES = 2**31
_SAME_CENTRE = 0.01  # As a fraction of the image.
_NO_SHAPES: dict[str, Any] = {}  # One for all plain detections, of which there may be millions.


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
            self._classes = matched(listed_names(names), self._truth.names)
        self._classes_by_names: dict[tuple[str, ...], Classes] = {}
        self._added = Found({}, {}, {})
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
        output, size = output_of(batch, detections, classes, source), len(batch.indices)
        rows, counts = output.rows, output.counts
        if masks is None and self._task.task == "segment":
            masks = output.masks
        if keypoints is None and self._task.task == "pose":
            keypoints = output.keypoints
        if rows.ndim != 3 or rows.shape[::2] != (size, 6) or counts.shape != (size,):
            raise DataError(
                f"Detections must be ({size}, n, 6) rows and ({size},) counts, "
                f"not {list(rows.shape)} and {list(counts.shape)}."
            )
        oriented = self._oriented_on_originals(batch, output.oriented)
        corners = batch.to_original(rows[..., :4]).double()
        columns = [corners[..., :2], corners[..., 2:] - corners[..., :2], rows[..., 4:].double()]
        lengths = counts.clamp(0, rows.shape[1]).long().tolist()
        is_plain = masks is None and keypoints is None
        shapes = [[]] * size if is_plain else found_shapes(batch, lengths, masks, keypoints)
        images = zip(torch.cat(columns, -1).numpy(), batch.indices.tolist(), lengths, shapes)
        for sample, (image_rows, image, count, image_shapes) in enumerate(images):
            if image < 0:
                continue
            vars(self).pop("_found", None)
            self._added.rows[image], places = self._in_dataset_classes(image_rows[:count], classes)
            self._added.shapes[image] = (
                [_NO_SHAPES] * len(places) if is_plain else [image_shapes[p] for p in places]
            )
            self._added.oriented.pop(image, None)
            if oriented is not None and len(places):
                self._added.oriented[image] = oriented[sample, places]

    def gather(self) -> None:
        """Take what the other ranks of `torch.distributed` have added. Every rank must call it."""
        if not has_process_group():
            return
        parts: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(parts, (self._index.fingerprint, self._added))
        if any(fingerprint != self._index.fingerprint for fingerprint, _ in parts):
            raise DataError(f"Some rank's Evaluator has other images or labels than {self.origin}.")
        vars(self).pop("_found", None)
        for _, added in parts:
            self._added.rows.update(added.rows)
            self._added.shapes.update(added.shapes)
            for image in added.rows:
                self._added.oriented.pop(image, None)
            self._added.oriented.update(added.oriented)

    def __repr__(self) -> str:
        kind = "tiles" if self._tiling else "images"
        return (
            f"<Evaluator with {len(self._added.rows)} of {len(self._index)} {kind}: {self.origin}>"
        )

    def detections(self) -> dict[int, np.ndarray]:
        """Return (n, 6) rows of x0, y0, x1, y1, score and class for each original image.

        Oriented detections come as (n, 7) rows of cx, cy, w, h, angle, score and class. An image's
        key is its position in the index, before that was cut into any tiles.
        """
        found, by_image = self._found, {}
        for image, rows in sorted(found.rows.items()):
            if image in found.oriented or (found.oriented and not len(rows)):
                boxes = found.oriented.get(image, np.empty((0, 5)))
            else:
                boxes = corners_from(rows)
            by_image[image] = np.hstack([boxes, rows[:, 4:]])
        return by_image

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
        if kind not in ("bbox", *_TASKS):
            raise DataError(
                f"kind must be 'bbox', 'segm', 'keypoints' or 'obb', not {quoted(kind)}."
            )
        if _TASKS.get(kind, self._task.task) != self._task.task:
            raise DataError(f"To score {kind!r}, give Evaluator dataset.task: {_TASKS[kind]}.")
        if max_detections is not None:
            max_detections = whole_number("max_detections", max_detections, 1)
        self._check_scorable()
        tolerances, count = None, self._task.keypoints
        if kind == "keypoints":
            tolerances = usual_sigmas(count) if sigmas is None else np.asarray(sigmas, float)
            if tolerances.shape != (count,) or not (tolerances > 0).all():
                raise DataError(f"sigmas must be {count} numbers above 0, not {quoted(sigmas)}.")
        return coco_scores(self._truth, self._found, kind, tolerances, max_detections)

    def table(self, by_class: bool = False) -> str:
        """Return Graphcore's table of precision, recall and mAP."""
        self._check_scorable()
        return evaluation_table(self._truth, self._found, by_class)

    def save_results(self, path: StrPath) -> None:
        """Write the detections as a COCO results file."""
        Path(path).write_text(json.dumps(list(self._records())), encoding="utf-8")

    @cached_property
    def _found(self) -> Found:
        return stitched(self._added, self._tiling) if self._tiling else self._added

    def _oriented_on_originals(self, batch: Any, oriented: Tensor | None) -> np.ndarray | None:
        if oriented is None:
            return None
        if self._task.task != "obb" or "oriented" not in batch._fields:
            raise DataError(
                "Rows of seven numbers are oriented detections. To score them, give the Loader "
                "and the Evaluator dataset.task: obb."
            )
        return np.asarray(batch.oriented_to_original(oriented).double())

    def _check_origin(self, batch: Batch) -> None:
        """Another split may have images of the very same sizes, so compare the labels too."""
        if batch.first_class:
            raise DataError(f"The batch is not from a test-mode loader of {self.origin}.")
        parts = (batch.indices, batch.sizes, batch.mask(), batch.to_original())
        images, wh, is_real, corners = (part.cpu().numpy() for part in parts)
        images, wh, is_real, corners = (
            part[images >= 0] for part in (images, wh, is_real, corners)
        )
        if (images >= len(self._index)).any() or (self._index.image_wh[images] != wh).any():
            raise DataError(f"The batch is not from a test-mode loader of {self.origin}.")
        rows = positions_in_ragged(self._index.box_offsets, images)
        centres, sides = np.hsplit(self._index.box_rows[rows, 1:], 2)
        # A task's boxes follow its outlines, which may fill only a part of the dataset's box.
        has_task = len(batch) > len(Batch._fields)
        slack = _SAME_CENTRE + sides / 2 if has_task else _SAME_CENTRE
        samples = np.nonzero(is_real)[0]
        found = (corners[is_real, :2] + corners[is_real, 2:]) / 2 / wh[samples]
        known, _ = touching_pairs(
            np.tile(found, 2),
            images[samples],
            np.hstack([centres - slack, centres + slack]),
            self._index.images_of(rows),
        )
        if len(strangers := np.delete(images[samples], known)):
            raise DataError(
                f"The batch is not from a test-mode loader of {self.origin}: its labels are not "
                f"those of {self._index.path(strangers[0])}. Give both the same data and config."
            )

    def _classes_of(self, detections: Any) -> Classes:
        names = carried_names(detections, self._truth.names) if self._takes_carried_names else None
        if names is None:
            return self._classes
        if names not in self._classes_by_names:
            self._classes_by_names[names] = matched(names, self._truth.names)
        return self._classes_by_names[names]

    def _in_dataset_classes(
        self, rows: np.ndarray, detector: Classes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that count, with the best first, and their earlier places."""
        classes, (names, class_of) = rows[:, 5], detector
        limit = _MOST_CLASSES if class_of is None else len(class_of)
        if (
            not np.isfinite(rows).all()
            or ((classes < 0) | (classes >= limit) | (classes % 1 > 0)).any()
        ):
            raise DataError(
                "A detection must be six finite numbers: x0, y0, x1, y1, a score, and then "
                "one of the detector's classes, from 0."
            )
        if class_of is None and self._index.has_names and (classes >= len(names)).any():
            warn(
                f"Some detections have a class beyond the dataset's {len(names)}, which "
                "count from 0. If the detector numbers them otherwise, pass Evaluator its names."
            )
        places = np.argsort(-rows[:, 4], kind="stable")
        rows = rows[places]
        if class_of is not None:
            rows[:, 5] = class_of[rows[:, 5].astype(np.int64)]
        return rows[rows[:, 5] >= 0], places[rows[:, 5] >= 0]

    def _records(self) -> Iterator[dict[str, Any]]:
        ids = self._truth.category_ids
        id_of_class = None if ids is None else dict(enumerate(ids))
        for image, rows in sorted(self._found.rows.items()):
            all_shapes = self._found.shapes[image]
            if image in self._found.oriented:
                boxes = self._found.oriented[image].round(6).tolist()
                all_shapes = [{"oriented": box} for box in boxes]
            for (*xywh, score, class_id), shapes in zip(rows.tolist(), all_shapes):
                category = int(class_id) if id_of_class is None else id_of_class.get(class_id)
                if category is not None:
                    yield {
                        "image_id": self._truth.image_ids[image],
                        "category_id": category,
                        "bbox": [round(value, 3) for value in xywh],
                        "score": round(score, 6),
                        **shapes,
                    }

    def _check_scorable(self) -> None:
        if not self._added.rows:
            raise DataError("There is nothing to score, since no batch has been added.")
        if not self._found.rows:
            raise DataError("There is nothing to score, since every image still lacks some tiles.")
        objects, images = self._truth.boxes, list(self._found.rows)
        if not np.isin(objects.images[objects.counts], images).any():
            lack = "no box"
            if np.isin(objects.images[objects.is_difficult], images).any():
                lack = "only objects that are marked as difficult, which are not scored"
            raise DataError(f"There is no accuracy, since {self.origin} gives these images {lack}.")
