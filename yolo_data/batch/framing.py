"""Where the original images lie in a batch's images, and mapping shapes back to them."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from yolo_data.batch.fields import BatchFields, size_of
from yolo_data.errors import DataError
from yolo_data.layout.letterbox import centred_xy, fitted_wh

# The augmentations that move a picture or add another, by the names that a state has for them.
_WARPING_STEPS = (
    *("mosaic", "mixup", "cutmix", "copy_paste", "zoom_out", "iou_crop", "zoom_range", "scale"),
    *("translate", "degrees", "shear", "perspective", "fliplr", "flipud", "rot90"),
)
CANNOT_MAP_BACK = (
    "Augmentation has moved the pictures in this batch, so nothing in it can be mapped back to the "
    "original images. Take the batch from a loader with mode='val' and dataset.test.data_aug off, "
    "whose augment or transform moves no box. If Batch.of made it, pass that its cfg."
)
_CORNER_SIGNS = ((-1, -1), (1, -1), (1, 1), (-1, 1))


class Letterboxes(NamedTuple):
    """Where each sample's first image lies in the output. Each tensor is (B, 1, 2)."""

    corner_xy: Tensor  # Top left.
    fitted_wh: Tensor
    original_wh: Tensor


def warps(saved_settings: Mapping[str, Any]) -> bool:
    """Say whether a recipe, as a state holds it, puts images elsewhere than `fit` alone does."""
    return any(saved_settings.get(step) for step in _WARPING_STEPS)


def rendered_letterboxes(batch: BatchFields, device: torch.device) -> Letterboxes:
    """Return the letterboxes in whole pixels of the images as they were before any resizing."""
    if batch.is_warped:
        raise DataError(CANNOT_MAP_BACK)
    width, height = batch.info.rendered_size or size_of(batch)
    original = batch.sizes.to(device)[:, None]
    fitted = fitted_wh(original.clamp(min=1), (width, height), batch.fit)  # A filler's size is 0.
    left, top = centred_xy(fitted[..., 0], width), centred_xy(fitted[..., 1], height)
    return Letterboxes(torch.stack([left, top], -1), fitted, original)


def letterboxes(batch: BatchFields, device: torch.device) -> Letterboxes:
    """Return the letterboxes in pixels of `images`. They are whole unless those were resized."""
    rendered = rendered_letterboxes(batch, device)
    if batch.info.rendered_size is None:
        return rendered
    corner, fitted, original = rendered
    scales = corner.new_tensor(size_of(batch)) / corner.new_tensor(batch.info.rendered_size)
    return Letterboxes(corner * scales, fitted * scales, original)


def letterboxes_for_corners(batch: BatchFields, device: torch.device) -> list[Tensor]:
    """Return the three tensors of `letterboxes` as (B, 1, 4), to apply to x0, y0, x1, y1."""
    return [pair.repeat(1, 1, 2) for pair in letterboxes(batch, device)]


def has_flat_borders(batch: BatchFields) -> bool:
    """Say whether each image has one colour where a letterbox would have put its border."""
    corners = letterboxes(batch, torch.device("cpu")).corner_xy[:, 0].tolist()
    for image, (left, top) in zip(batch.images, corners):
        edge = image[:, 0] if top > 0 else image[:, :, 0]
        if (left > 0 or top > 0) and (edge != edge[:, :1]).any():
            return False
    return True


def keypoints_in_pixels(batch: BatchFields) -> Tensor:
    """Return the batch's (B, max_bbox, K, 3) keypoints in pixels of `images`."""
    width, height = size_of(batch)
    x, y, visibility = batch.keypoints.unbind(-1)
    return torch.stack([x * width, y * height, visibility], -1)


def oriented_corners(oriented: Tensor) -> Tensor:
    """Return the (..., 4, 2) corners of (..., 5) oriented boxes."""
    cx, cy, w, h, angle = oriented.unbind(-1)
    cos, sin = angle.cos() / 2, angle.sin() / 2
    corners = [
        torch.stack([cx + i * w * cos - j * h * sin, cy + i * w * sin + j * h * cos], -1)
        for i, j in _CORNER_SIGNS
    ]
    return torch.stack(corners, -2)


def oriented_in_original(oriented: Tensor, boxes: Letterboxes) -> Tensor:
    """Map (B, n, 5) oriented boxes to pixels of the original images."""
    corner, fitted, original = boxes
    centres, sides, angles = oriented.float().split([2, 2, 1], -1)
    scales, is_tall = original / fitted, sides[..., 1:] > sides[..., :1]
    length, breadth = torch.where(is_tall, sides.flip(-1), sides).split(1, -1)
    direction = torch.where(is_tall, angles + torch.pi / 2, angles)
    cos, sin = direction.cos(), direction.sin()
    along, across = scales * torch.cat([cos, sin], -1), scales * torch.cat([-sin, cos], -1)
    (x, y), gain = along.split(1, -1), along.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    # A stretch makes a rectangle a parallelogram. The box around that lies along its longer
    # side, and is longer than that side by the overhang of the other.
    overhang = breadth * (along / gain * across).sum(-1, keepdim=True).abs() / gain
    length = torch.maximum(length - overhang, breadth) * gain
    mapped = torch.cat([length, breadth * scales.prod(-1, keepdim=True) / gain], -1)
    sides = torch.where(is_tall, mapped.flip(-1), mapped)
    turn = torch.atan2(cos * y - sin * x, cos * x + sin * y)
    return torch.cat([(centres - corner) * scales, sides, angles + turn], -1)
