"""A batch in the forms that other libraries' models take. No such library is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad

from yolo_data.batch.conversion import as_levels
from yolo_data.batch.float_images import fractions_of, in_top_left_corner
from yolo_data.batch.framing import NO_WAY_BACK, letterboxes, size_of
from yolo_data.batch.masks import enlarged
from yolo_data.batch.query_models import model_of_type
from yolo_data.batch.task_methods import keypoints_in_pixels, real_masks
from yolo_data.errors import DataError

if TYPE_CHECKING:
    from yolo_data.batch import Batch
    from yolo_data.index import Index


def for_torchvision(batch: Any) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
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
    if "oriented" in batch._fields:
        for target, oriented in zip(targets, batch.oriented[kept].split(counts)):
            target["oriented"] = oriented
    return list(images), targets


def for_transformers(batch: Batch, model_type: str) -> dict[str, Any]:
    model = model_of_type(model_type)
    batch = _without_fillers(batch)
    kept, windows = batch.mask(), _windows(batch)
    near, fitted = windows[:, None].chunk(2, -1)
    # The models take padding to lie below and to the right. `frame` is what boxes are fractions of.
    frame = fitted if model.obeys_mask else fitted.new_tensor(size_of(batch)).expand_as(fitted)
    moved, is_inside = in_top_left_corner(batch.images, windows)
    low, high = ((batch.corners() - near.repeat(1, 1, 2)) / frame.repeat(1, 1, 2)).chunk(2, -1)
    boxes = torch.cat([(low + high) / 2, high - low], -1).clamp(0, 1)
    counts = kept.sum(1).tolist()
    original_wh = fitted[:, 0] if batch.is_warped else batch.sizes  # It shows no one original.
    if not model.obeys_mask:  # So that fractions of this size are still pixels of the original.
        original_wh = (original_wh * frame[:, 0] / fitted[:, 0]).round().long()
    columns = {
        "class_labels": batch.classes()[kept].split(counts),
        "boxes": boxes[kept].split(counts),
        "size": frame[:, 0].flip(-1),
        "orig_size": original_wh.flip(-1),
        "image_id": batch.indices[:, None].clone(),
        **_task_for_transformers(batch, windows, frame, counts),
    }
    labels = [
        {name: column[place] for name, column in columns.items()} for place in range(len(counts))
    ]
    return {"pixel_values": moved, "pixel_mask": is_inside, "labels": labels}


def _windows(batch: Batch) -> torch.Tensor:
    """Return (B, 4) int64 x, y, width and height of the part of each image that is no border."""
    if batch.first_class or batch.is_warped:  # An augmented sample has no border that is known.
        whole = torch.tensor([0, 0, *size_of(batch)], device=batch.images.device)
        return whole.repeat(len(batch.images), 1)
    near, fitted, _ = letterboxes(batch, batch.images.device)
    near, far = (corner[:, 0].float().round().long() for corner in (near, near + fitted))
    return torch.cat([near, (far - near).clamp(min=1)], -1)


def _task_for_transformers(
    batch: Any, windows: torch.Tensor, frame: torch.Tensor, counts: list[int]
) -> dict[str, Any]:
    kept, near = batch.mask(), windows[:, None, :2]
    if "keypoints" in batch._fields:
        points, visibility = keypoints_in_pixels(batch).split([2, 1], -1)
        points = torch.where(visibility > 0, (points - near[:, None]) / frame[:, None], 0.0)
        return {"keypoints": torch.cat([points, visibility], -1)[kept].split(counts)}
    if "oriented" in batch._fields:
        return {"oriented": (batch.oriented - pad(near, (0, 3)))[kept].split(counts)}
    if "masks" not in batch._fields:
        return {}
    (width, height), all_masks = size_of(batch), []
    for small, (x, y, w, h) in zip(real_masks(batch), windows.tolist()):
        masks = enlarged(small, width // small.shape[-1])
        if (w, h) != (width, height):
            masks = pad(masks[:, y : y + h, x : x + w], (0, width - w, 0, height - h))
        all_masks.append(masks)
    return {"masks": all_masks}


class _NoWayBackError(DataError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


class _WarpedInputs(dict):
    """What `for_ultralytics` gives for a warped batch. It says why two keys are missing."""

    def __missing__(self, key: str) -> Any:
        if key in ("ori_shape", "ratio_pad"):
            raise _NoWayBackError(f"There is no {key}. {NO_WAY_BACK}")
        raise KeyError(key)


def for_ultralytics(batch: Batch, index: Index | None) -> dict[str, Any]:
    batch = _without_fillers(batch)
    samples, rows = batch.mask().nonzero(as_tuple=True)
    labels = batch.labels[samples, rows]
    inputs = {
        "img": as_levels(batch),  # Its trainer and validator divide by 255, whatever the dtype.
        "cls": labels[:, :1] - batch.first_class,
        "bboxes": labels[:, 1:].contiguous(),
        "batch_idx": samples.float(),
        "im_file": [str(i) if index is None else index.path(i) for i in batch.indices.tolist()],
        **_task_for_ultralytics(batch, samples, rows),
    }
    if batch.is_warped:
        return _WarpedInputs(inputs)
    near, fitted, original = (pair[:, 0] for pair in letterboxes(batch, torch.device("cpu")))
    gains_hw = (fitted.double() / original).flip(-1).tolist()
    return {
        **inputs,
        "ori_shape": [(height, width) for width, height in original.tolist()],
        "ratio_pad": [(tuple(gain), tuple(xy)) for gain, xy in zip(gains_hw, near.tolist())],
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
    for object_map, planes in zip(maps, real_masks(batch)):
        for row in planes.sum((1, 2)).argsort(descending=True).tolist():
            object_map.masked_fill_(planes[row], row + 1)
    return maps


def _without_fillers(batch: Batch) -> Batch:
    is_real = batch.indices >= 0
    return batch if is_real.all() else type(batch)._make(tensor[is_real] for tensor in batch)
