"""Replacing some tensors of a batch, so that the others still describe the same pictures."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from yolo_data.batch.framing import Framing, size_of
from yolo_data.errors import DataError

_TASK_FIELDS = ("masks", "keypoints", "oriented")
_ROUNDING = 1e-5  # Of a box that has been through another library's coordinates.


def replaced(batch: Any, fields: dict[str, Tensor]) -> tuple[Any, Framing]:
    """Return the batch with those fields and all that follows from them, and its new framing."""
    result = batch._replace(**fields)
    lengths = {name: len(part) for name, part in result._asdict().items() if torch.is_tensor(part)}
    if len(set(lengths.values())) > 1:
        raise DataError(f"All fields must have the same number of samples, and have {lengths}.")
    framing = Framing(batch.is_warped, batch.drawn_size)
    followers = [name for name in _TASK_FIELDS if name in batch._fields and name not in fields]
    may_warp = "images" in fields and not batch.is_warped

    if "labels" in fields and followers and not _has_same_boxes(result, batch.labels):
        raise DataError(
            f"The new labels have other boxes, which {followers[0]} cannot follow. Pass "
            f"{followers[0]} to replace too."
        )
    if "labels" in fields and may_warp and not _has_same_boxes(result, _labels_for(result, batch)):
        return result, Framing(is_warped=True)
    if not torch.is_tensor(result.images) or size_of(result) == size_of(batch):
        return result, framing
    if result.images.shape[1:] == batch.images.movedim(1, -1).shape[1:]:
        raise DataError(
            "A batch's images must stay (B, C, H, W), since its methods take their size from the "
            "last two axes. Move the channels outside the batch, or use memory_format."
        )

    old_size, size = size_of(batch), size_of(result)
    resized = "The images go from {}x{} to {}x{}".format(*old_size, *size)
    keeps_shape = abs(size[0] * old_size[1] - size[1] * old_size[0]) < max(old_size)
    if not keeps_shape and "labels" not in fields:
        raise DataError(
            f"{resized}, which may be a stretch, a crop or padding. Pass labels that suit them "
            "too. After a stretch, that is labels=batch.labels."
        )
    if "oriented" in followers:
        if not keeps_shape:
            raise DataError(f"{resized}, which skews oriented boxes. Pass oriented to replace too.")
        scale_x, scale_y = size[0] / old_size[0], size[1] / old_size[1]
        scale = math.sqrt(scale_x * scale_y)
        factors = batch.oriented.new_tensor([scale_x, scale_y, scale, scale, 1])
        result = result._replace(oriented=batch.oriented * factors)
    if "masks" in followers:
        ratio = max(old_size[0] // batch.masks.shape[-1], 1)
        if size[0] % ratio or size[1] % ratio:
            raise DataError(f"{resized}, but dataset.mask_ratio, {ratio}, must divide both sides.")
        result = result._replace(masks=_resized(batch.masks, size[0] // ratio, size[1] // ratio))
    if batch.is_warped:
        return result, framing
    drawn_size = batch.drawn_size or old_size
    return result, Framing(drawn_size=() if size == drawn_size else drawn_size)


def _labels_for(batch: Any, earlier: Any) -> Tensor:
    """Return the earlier labels of the samples and rows that are left, in their new order."""
    labels: Tensor = earlier.labels
    if torch.is_tensor(batch.indices) and batch.indices.tolist() != earlier.indices.tolist():
        places = {index: place for place, index in enumerate(earlier.indices.tolist())}
        labels = labels[[places.get(index, 0) for index in batch.indices.tolist()]]
    return labels[:, : batch.labels.shape[-2]] if torch.is_tensor(batch.labels) else labels


def _has_same_boxes(batch: Any, earlier_labels: Tensor) -> bool:
    """Classes may have changed, and rows may have become padding."""
    if not torch.is_tensor(batch.labels) or batch.labels.shape != earlier_labels.shape:
        return False
    shifts = batch.labels[..., 1:] - earlier_labels[..., 1:].to(batch.labels)
    return not ((shifts.abs() > _ROUNDING).any(-1) & batch.mask()).any()


def _resized(masks: Tensor, width: int, height: int) -> Tensor:
    """Take the pixel under each new pixel's centre. Torch's own resizing takes no int16."""
    for axis, count in ((-1, width), (-2, height)):
        centres = 2 * torch.arange(count, device=masks.device) + 1
        masks = masks.index_select(axis, centres * masks.shape[axis] // (2 * count))
    return masks
