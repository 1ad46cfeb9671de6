"""A batch in the forms that other libraries' models take. No such library is imported."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from yolo_data.batch.conversion import as_fractions, as_levels, in_top_left_corner
from yolo_data.batch.fields import BatchFields, map_tensors, size_of
from yolo_data.batch.framing import CANNOT_MAP_BACK, keypoints_in_pixels, letterboxes
from yolo_data.batch.masks import enlarged, real_masks
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.support.wording import quoted


class QueryModel(NamedTuple):
    """What one of Hugging Face's detectors means by its logits and its boxes."""

    prefix: str  # Of the names of its classes.
    has_softmax: bool  # Then its last logit stands for no object. The others use sigmoids.
    obeys_mask: bool  # Then its boxes are fractions of the image without the border.


# By `config.model_type`.
QUERY_MODELS = {
    "conditional_detr": QueryModel("ConditionalDetr", has_softmax=False, obeys_mask=True),
    "d_fine": QueryModel("DFine", has_softmax=False, obeys_mask=False),
    "dab-detr": QueryModel("DabDetr", has_softmax=False, obeys_mask=True),
    "deformable_detr": QueryModel("DeformableDetr", has_softmax=False, obeys_mask=True),
    "deimv2": QueryModel("Deimv2", has_softmax=False, obeys_mask=False),
    "detr": QueryModel("Detr", has_softmax=True, obeys_mask=True),
    "lw_detr": QueryModel("LwDetr", has_softmax=False, obeys_mask=True),
    "rf_detr": QueryModel("RfDetr", has_softmax=False, obeys_mask=True),
    "rt_detr": QueryModel("RTDetr", has_softmax=False, obeys_mask=False),
    "rt_detr_v2": QueryModel("RTDetrV2", has_softmax=False, obeys_mask=False),
    "table-transformer": QueryModel("TableTransformer", has_softmax=True, obeys_mask=True),
    "yolos": QueryModel("Yolos", has_softmax=True, obeys_mask=False),
}
_BY_OUTPUT = {
    f"{model.prefix}{task}Output": model
    for model in QUERY_MODELS.values()
    for task in ("ObjectDetection", "Segmentation", "InstanceSegmentation")
}


def model_of_type(model_type: str) -> QueryModel:
    if not isinstance(model_type, str) or model_type not in QUERY_MODELS:
        raise DataError(
            f"The model type {quoted(model_type)} is not known. Pass model.config.model_type, or "
            f"the type that your model works like: {', '.join(QUERY_MODELS)}."
        )
    return QUERY_MODELS[model_type]


def model_of_output(output: Any) -> QueryModel:
    for base in type(output).__mro__:
        if base.__name__ in _BY_OUTPUT:
            return _BY_OUTPUT[base.__name__]
    raise DataError(
        f"It is not known which model gave this {type(output).__name__}, and so whether its logits "
        "need a softmax or sigmoids. Pass as source the type that your model works like: "
        f"{', '.join(QUERY_MODELS)}."
    )


def for_torchvision(batch: BatchFields) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    batch = _without_fillers(batch)
    images = as_fractions(batch)  # The models normalise by themselves.
    corners = batch.corners()
    # The models refuse a box without area, which is what float32 makes of a thin enough one.
    kept = batch.mask() & (corners[..., 2:] > corners[..., :2]).all(-1)
    counts = kept.sum(1).tolist()
    columns: dict[str, Any] = {
        "boxes": corners[kept].split(counts),
        "labels": (batch.classes()[kept] + 1).split(counts),  # Their class 0 is the background.
        "image_id": [image_id.clone() for image_id in batch.indices],
    }
    if "masks" in batch._fields:
        small = [masks[rows[: len(masks)]] for masks, rows in zip(real_masks(batch), kept)]
        columns["masks"] = [enlarged(masks, images.shape[-1] // masks.shape[-1]) for masks in small]
    if "keypoints" in batch._fields:
        columns["keypoints"] = keypoints_in_pixels(batch)[kept].split(counts)
    if "oriented" in batch._fields:
        columns["oriented"] = batch.oriented[kept].split(counts)
    return list(images), _by_sample(columns)


def for_transformers(batch: BatchFields, model_type: str) -> dict[str, Any]:
    model = model_of_type(model_type)
    batch = _without_fillers(batch)
    kept, windows = batch.mask(), _windows(batch)
    corner, fitted = windows[:, None].chunk(2, -1)
    # The models take padding to lie below and to the right. `frame` is what boxes are fractions of.
    frame = fitted if model.obeys_mask else fitted.new_tensor(size_of(batch)).expand_as(fitted)
    moved, is_inside = in_top_left_corner(batch.images, windows)
    low, high = ((batch.corners() - corner.repeat(1, 1, 2)) / frame.repeat(1, 1, 2)).chunk(2, -1)
    boxes = torch.cat([(low + high) / 2, high - low], -1).clamp(0, 1)
    counts = kept.sum(1).tolist()
    original_wh = fitted[:, 0] if batch.is_warped else batch.sizes  # A mosaic has no such size.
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
    return {"pixel_values": moved, "pixel_mask": is_inside, "labels": _by_sample(columns)}


def _by_sample(columns: dict[str, Any]) -> list[dict[str, torch.Tensor]]:
    """Turn columns, which each have a tensor for every sample, into a dictionary per sample."""
    return [dict(zip(columns, tensors)) for tensors in zip(*columns.values())]


def _windows(batch: BatchFields) -> torch.Tensor:
    """Return (B, 4) int64 x, y, width and height of the part of each image that is no border."""
    if batch.info.is_training or batch.is_warped:  # An augmented sample has no known border.
        whole = torch.tensor([0, 0, *size_of(batch)], device=batch.images.device)
        return whole.repeat(len(batch.images), 1)
    corner, fitted, _ = letterboxes(batch, batch.images.device)
    start = corner[:, 0].float().round().long()
    stop = (corner + fitted)[:, 0].float().round().long()
    return torch.cat([start, (stop - start).clamp(min=1)], -1)


def _task_for_transformers(
    batch: BatchFields, windows: torch.Tensor, frame: torch.Tensor, counts: list[int]
) -> dict[str, Any]:
    kept, corner = batch.mask(), windows[:, None, :2]
    if "keypoints" in batch._fields:
        points, visibility = keypoints_in_pixels(batch).split([2, 1], -1)
        points = torch.where(visibility > 0, (points - corner[:, None]) / frame[:, None], 0.0)
        return {"keypoints": torch.cat([points, visibility], -1)[kept].split(counts)}
    if "oriented" in batch._fields:
        return {"oriented": (batch.oriented - pad(corner, (0, 3)))[kept].split(counts)}
    if "masks" not in batch._fields:
        return {}
    width, height = size_of(batch)
    all_masks = []
    for small, (x, y, w, h) in zip(real_masks(batch), windows.tolist()):
        masks = enlarged(small, width // small.shape[-1])
        if (w, h) != (width, height):
            masks = pad(masks[:, y : y + h, x : x + w], (0, width - w, 0, height - h))
        all_masks.append(masks)
    return {"masks": all_masks}


class _WarpedKeyError(DataError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


class _WarpedInputs(dict):
    """What `for_ultralytics` gives for a warped batch. It says why two keys are missing."""

    def __missing__(self, key: str) -> Any:
        if key in ("ori_shape", "ratio_pad"):
            raise _WarpedKeyError(f"There is no {key}. {CANNOT_MAP_BACK}")
        raise KeyError(key)


def for_ultralytics(batch: BatchFields, index: Index | None) -> dict[str, Any]:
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
    corner, fitted, original = (pair[:, 0] for pair in letterboxes(batch, torch.device("cpu")))
    gains_hw = (fitted.double() / original).flip(-1).tolist()
    return {
        **inputs,
        "ori_shape": [(height, width) for width, height in original.tolist()],
        "ratio_pad": [(tuple(gain), tuple(xy)) for gain, xy in zip(gains_hw, corner.tolist())],
    }


def _task_for_ultralytics(
    batch: BatchFields, samples: torch.Tensor, rows: torch.Tensor
) -> dict[str, torch.Tensor]:
    if "keypoints" in batch._fields:
        return {"keypoints": batch.keypoints[samples, rows]}
    if "oriented" in batch._fields:
        width, height = size_of(batch)
        boxes = batch.oriented[samples, rows]
        return {"bboxes": boxes / boxes.new_tensor([width, height, width, height, 1])}
    if "masks" not in batch._fields:
        return {}
    if batch.masks.ndim == 3:
        masks, maps = batch.masks, batch.masks.long()
    else:
        masks, maps = batch.masks[samples, rows], _smallest_on_top(batch)
    classes = pad(batch.classes().clamp(min=0), (1, 0)).gather(1, maps.flatten(1)).view_as(maps)
    return {"masks": masks, "sem_masks": classes.float()}


def _smallest_on_top(batch: BatchFields) -> torch.Tensor:
    """Turn planes into the layout `overlap`."""
    maps = torch.zeros_like(batch.masks[:, 0], dtype=torch.int64)
    for object_map, planes in zip(maps, real_masks(batch)):
        for row in planes.sum((1, 2)).argsort(descending=True).tolist():
            object_map.masked_fill_(planes[row], row + 1)
    return maps


def _without_fillers(batch: BatchFields) -> BatchFields:
    is_real = batch.indices >= 0
    return batch if is_real.all() else map_tensors(batch, itemgetter(is_real))
