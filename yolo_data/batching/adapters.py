"""A batch in the forms that other libraries' models take. Neither library is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from yolo_data.batching.letterbox import centred_xy, fitted_wh

if TYPE_CHECKING:
    from yolo_data.batch import Batch
    from yolo_data.index import Index


def for_torchvision(batch: Batch) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    batch = _without_fillers(batch)
    images = batch.images.float()
    if not batch.images.is_floating_point():
        images /= 255
    corners = batch.corners()
    # The models refuse a box without area, which is what float32 makes of a thin enough one.
    kept = batch.mask() & (corners[..., 2:] > corners[..., :2]).all(-1)
    counts = kept.sum(1).tolist()
    boxes = corners[kept].split(counts)
    labels = (batch.classes()[kept] + 1).split(counts)  # Their class 0 is the background.
    return list(images), [
        {"boxes": boxes[place], "labels": labels[place], "image_id": batch.indices[place].clone()}
        for place in range(len(counts))
    ]


def for_ultralytics(batch: Batch, index: Index | None) -> dict[str, Any]:
    batch = _without_fillers(batch)
    images = batch.images
    if images.is_floating_point():  # Its trainer and validator divide by 255, whatever the dtype.
        images = (images.float() * 255).round().clamp(0, 255).to(torch.uint8)
    samples, rows = batch.mask().nonzero(as_tuple=True)
    labels = batch.labels[samples, rows]
    original, size = batch.sizes.cpu(), (images.shape[-1], images.shape[-2])
    fitted = fitted_wh(original, size)
    gains_hw = (fitted.double() / original).flip(-1).tolist()
    offsets_xy = centred_xy(fitted, torch.tensor(size)).tolist()
    return {
        "img": images,
        "cls": labels[:, :1] - batch.first_class,
        "bboxes": labels[:, 1:].contiguous(),
        "batch_idx": samples.float(),
        "im_file": [str(i) if index is None else index.path(i) for i in batch.indices.tolist()],
        "ori_shape": [(height, width) for width, height in original.tolist()],
        "ratio_pad": [(tuple(gain), tuple(xy)) for gain, xy in zip(gains_hw, offsets_xy)],
    }


def _without_fillers(batch: Batch) -> Batch:
    is_real = batch.indices >= 0
    return batch if is_real.all() else type(batch)(*(tensor[is_real] for tensor in batch))
