"""A batch in the forms that other libraries' models take. No such library is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad

from yolo_data.batch.float_images import fractions_of, in_top_left_corner
from yolo_data.batch.masks import enlarged
from yolo_data.batch.task_methods import keypoints_in_pixels, letterboxes, real_masks
from yolo_data.batching.conversion import as_levels
from yolo_data.batching.letterbox import centred_xy, fitted_wh

if TYPE_CHECKING:
    from yolo_data.batch import Batch
    from yolo_data.index import Index


def for_torchvision(batch: Batch) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    batch = _without_fillers(batch)
    images = fractions_of(batch)  # The models normalise by themselves.
    corners = batch.corners()
    # The models refuse a box without area, which is what float32 makes of a thin enough one.
    kept = batch.mask() & (corners[..., 2:] > corners[..., :2]).all(-1)
    counts = kept.sum(1).tolist()
    boxes = corners[kept].split(counts)
    labels = (batch.classes()[kept] + 1).split(counts)  # Their class 0 is the background.
    targets = [
        {"boxes": boxes[place], "labels": labels[place], "image_id": batch.indices[place].clone()}
        for place in range(len(counts))
    ]
    if "masks" in batch._fields:
        small = [masks[rows[: len(masks)]] for masks, rows in zip(real_masks(batch), kept)]
        for target, masks in zip(targets, small):
            target["masks"] = enlarged(masks, images.shape[-1] // masks.shape[-1])
    if "keypoints" in batch._fields:
        for target, keypoints in zip(targets, keypoints_in_pixels(batch)[kept].split(counts)):
            target["keypoints"] = keypoints
    return list(images), targets


def for_transformers(batch: Batch) -> dict[str, Any]:
    batch = _without_fillers(batch)
    (height, width), device, kept = batch.images.shape[-2:], batch.images.device, batch.mask()
    near, fitted, _ = letterboxes(batch, device)
    if batch.first_class:  # An augmented sample has no border that is known.
        near, fitted = torch.zeros_like(near), near.new_tensor([width, height]).expand_as(near)
    # The models take padding to lie below and to the right, and boxes to be fractions of the rest.
    moved, is_inside = in_top_left_corner(batch.images, torch.cat([near, fitted], -1)[:, 0].long())
    low, high = ((batch.corners() - near.repeat(1, 1, 2)) / fitted.repeat(1, 1, 2)).chunk(2, -1)
    boxes = torch.cat([(low + high) / 2, high - low], -1).clamp(0, 1)
    counts = kept.sum(1).tolist()
    columns = {
        "class_labels": batch.classes()[kept].split(counts),
        "boxes": boxes[kept].split(counts),
        "size": fitted[:, 0].flip(-1).long(),
        "orig_size": batch.sizes.flip(-1),
        "image_id": batch.indices[:, None].clone(),
    }
    labels = [{name: own[place] for name, own in columns.items()} for place in range(len(counts))]
    return {"pixel_values": moved, "pixel_mask": is_inside, "labels": labels}


def for_ultralytics(batch: Batch, index: Index | None) -> dict[str, Any]:
    batch = _without_fillers(batch)
    images = as_levels(batch)  # Its trainer and validator divide by 255, whatever the dtype.
    samples, rows = batch.mask().nonzero(as_tuple=True)
    labels = batch.labels[samples, rows]
    original, size = batch.sizes.cpu(), (images.shape[-1], images.shape[-2])
    fitted = fitted_wh(original, size, batch.fit)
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
        **_task_for_ultralytics(batch, samples, rows),
    }


def _task_for_ultralytics(
    batch: Any, samples: torch.Tensor, rows: torch.Tensor
) -> dict[str, torch.Tensor]:
    if "keypoints" in batch._fields:
        return {"keypoints": batch.keypoints[samples, rows]}
    if "oriented" in batch._fields:
        (height, width), boxes = batch.images.shape[-2:], batch.oriented[samples, rows]
        return {"bboxes": boxes / boxes.new_tensor([width, height, width, height, 1])}
    if "masks" not in batch._fields:
        return {}
    maps = batch.masks.long() if batch.masks.ndim == 3 else _smallest_on_top(batch)
    classes = pad(batch.classes().clamp(min=0), (1, 0)).gather(1, maps.flatten(1)).view_as(maps)
    masks = batch.masks if batch.masks.ndim == 3 else batch.masks[samples, rows]
    return {"masks": masks, "sem_masks": classes.float()}


def _smallest_on_top(batch: Any) -> torch.Tensor:
    """Turn planes into the layout `overlap`."""
    maps = torch.zeros_like(batch.masks[:, 0], dtype=torch.int64)
    for own, planes in zip(maps, real_masks(batch)):
        for row in planes.sum((1, 2)).argsort(descending=True).tolist():
            own.masked_fill_(planes[row], row + 1)
    return maps


def _without_fillers(batch: Batch) -> Batch:
    is_real = batch.indices >= 0
    return batch if is_real.all() else type(batch)(*(tensor[is_real] for tensor in batch))
