"""The methods of `Batch`, and the `Evaluator`."""

from __future__ import annotations

from functools import partial

import cv2
import numpy as np
import torch
from harness.contenders import config
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

from cases.bench import Bench
from cases.files import KINDS
from yolo_data.detect import Evaluator

DETECTIONS = 100  # For each image.
_ROOMY = {"dataset.max_bbox_per_scale": 500}


def first_batch(bench: Bench, kind: str, keys=None, **arguments):
    with bench.loader(kind, keys, mode="test", **arguments) as loader:
        return next(iter(loader))


def detections(batch_size: int) -> torch.Tensor:
    """Return (B, n, 6) rows of corners in the middle of the image, a score and a class."""
    rng = np.random.default_rng(0)
    near = rng.uniform(150, 400, (batch_size, DETECTIONS, 2))
    far, scores = near + rng.uniform(10, 90, near.shape), rng.random((batch_size, DETECTIONS, 1))
    return torch.from_numpy(np.dstack([near, far, scores, rng.integers(4, size=scores.shape)]))


def mask_probabilities() -> np.ndarray:
    """Return (n, 160, 160) soft discs, as a model's mask head does."""
    x, y = np.random.default_rng(0).uniform(40, 120, (2, DETECTIONS, 1, 1))
    rows, columns = np.ogrid[:160, :160]
    return (1 - np.hypot(columns - x, rows - y) / 40).clip(0, 1).astype(np.float32)


def size_of(batch) -> str:
    return "x".join(map(str, batch.sizes[0].tolist()))


def enlarged(masks: np.ndarray, batch) -> list[np.ndarray]:
    width, height = batch.sizes[0].tolist()
    return [cv2.resize(mask, (width, height)) > 0.5 for mask in masks]


def compared_with_rows(batch) -> list[np.ndarray]:
    counts = batch.mask().sum(1).tolist()
    rows = [np.arange(1, count + 1, dtype=np.int16)[:, None, None] for count in counts]
    return [overlaid == numbers for overlaid, numbers in zip(batch.masks.numpy(), rows)]


def to_ultralytics(kind, bench: Bench):
    batch = first_batch(bench, kind, _ROOMY)
    work = f"`to_ultralytics()`, {KINDS[kind].title}"
    return bench.per_call(work, batch.to_ultralytics, "A copy of the images", batch.images.clone)


def to_original(bench: Bench):
    batch = first_batch(bench, "photos")
    corners = detections(len(batch.images))[..., :4]
    return bench.per_call(
        f"`to_original()`, {DETECTIONS} boxes an image",
        partial(batch.to_original, corners),
        "numpy",
        lambda: ((corners.numpy() - 80) * 1.5).clip(0, 640),
    )


def masks_to_original(kind, bench: Bench):
    batch, masks = first_batch(bench, kind, batch_size=1), mask_probabilities()
    return bench.per_call(
        f"`masks_to_original()`, {DETECTIONS} masks at {size_of(batch)}",
        partial(batch.masks_to_original, [torch.from_numpy(masks)]),
        "OpenCV",
        partial(enlarged, masks, batch),
    )


def instance_masks(bench: Bench):
    """The floor fills the same shape, and compares only the rows that are real."""

    def plain():
        planes = np.zeros((*batch.labels.shape[:2], *batch.masks.shape[1:]), bool)
        for sample, masks in zip(planes, compared_with_rows(batch)):
            sample[: len(masks)] = masks

    batch = first_batch(bench, "segment")
    return bench.per_call("`instance_masks()`", batch.instance_masks, "numpy", plain)


def masks_to_torchvision(bench: Bench):
    def plain():
        resize = partial(cv2.resize, dsize=(640, 640), interpolation=cv2.INTER_NEAREST)
        masks = [list(map(resize, each.view(np.uint8))) for each in compared_with_rows(batch)]
        return batch.images.float().div_(255), masks

    batch = first_batch(bench, "segment")
    return bench.per_call("`to_torchvision()` with masks", batch.to_torchvision, "OpenCV", plain)


def draw(kind, bench: Bench):
    def plain():
        pixels = batch.images[0].permute(1, 2, 0).contiguous().numpy()
        if KINDS[kind].task == "segment":
            numbers = cv2.resize(batch.masks[0].byte().numpy(), pixels.shape[1::-1])
            pixels = cv2.addWeighted(
                pixels, 0.5, cv2.applyColorMap(numbers, cv2.COLORMAP_HSV), 0.5, 0
            )
        picture = Image.fromarray(pixels)
        pen = ImageDraw.Draw(picture)
        for corners in batch.corners()[batch.mask()].tolist():
            pen.rectangle(corners, outline="red", width=2)

    batch = first_batch(bench, kind, _ROOMY, batch_size=1)
    return bench.per_call(
        f"`draw()`, {KINDS[kind].title}", batch.draw, "Shapes without text", plain
    )


def evaluator_for(bench: Bench, kind: str) -> Evaluator:
    cfg = config({"dataset.task": KINDS[kind].task})
    return Evaluator(bench.dataset(kind).folder, cfg, verbose=False)


def add_boxes(bench: Bench):
    batch = first_batch(bench, "photos")
    rows = detections(len(batch.images))
    return bench.per_call(
        f"`Evaluator.add`, {DETECTIONS} boxes of one image",
        partial(evaluator_for(bench, "photos").add, batch, list(rows)),
        "A dict for each box",
        lambda: [{"bbox": row[:4], "score": row[4]} for row in rows.flatten(0, 1).tolist()],
        items=len(rows),
    )


def add_masks(kind, bench: Bench):
    batch, masks = first_batch(bench, kind, batch_size=1), mask_probabilities()
    add = evaluator_for(bench, kind).add
    return bench.per_call(
        f"`Evaluator.add`, {DETECTIONS} masks at {size_of(batch)}",
        partial(add, batch, list(detections(1)), masks=[torch.from_numpy(masks)]),
        "OpenCV and pycocotools",
        lambda: [coco_masks.encode(mask.view(np.uint8).T) for mask in enlarged(masks, batch)],
    )


CASES = {
    "batch/to-ultralytics": partial(to_ultralytics, "photos"),
    "batch/to-ultralytics-masks": partial(to_ultralytics, "segment-crowded"),
    "batch/to-original": to_original,
    "batch/masks-to-original": partial(masks_to_original, "segment"),
    "batch/masks-to-original-1080p": partial(masks_to_original, "segment-1080p"),
    "batch/instance-masks": instance_masks,
    "batch/masks-to-torchvision": masks_to_torchvision,
    "batch/draw-boxes": partial(draw, "busy"),
    "batch/draw-masks": partial(draw, "segment-crowded"),
    "evaluator/add-boxes": add_boxes,
    "evaluator/add-masks": partial(add_masks, "segment"),
    "evaluator/add-masks-1080p": partial(add_masks, "segment-1080p"),
}
