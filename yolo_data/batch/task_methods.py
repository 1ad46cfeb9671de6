"""The methods that a batch has for the field of its task."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from yolo_data.batch.framing import drawn_letterboxes, letterboxes, size_of
from yolo_data.batch.masks import resampled, separate_masks

_CORNER_SIGNS = ((-1, -1), (1, -1), (1, 1), (-1, 1))


class WithMasks:
    __slots__ = ()

    def instance_masks(self: Any) -> Tensor:
        """Return (B, max_bbox, h, w) booleans, one mask for each row of `labels`."""
        rows = self.masks if self.masks.ndim == 4 else self.labels
        return separate_masks(self.masks, rows.shape[1])

    def masks_to_original(self: Any, masks: Any = None) -> list[Tensor]:
        """Return for each sample (n, H, W) booleans at the size of its original image.

        `masks` holds for each sample (n, h, w) booleans or probabilities, which span the whole of
        `images` at any resolution. The default is the batch's own, without the padding. Like
        `to_original`, it refuses a batch that `is_warped`.
        """
        masks = real_masks(self) if masks is None else masks
        if len(masks) != len(self.sizes) or any(planes.ndim != 3 for planes in masks):
            raise ValueError(f"masks must hold {len(self.sizes)} tensors of the shape (n, h, w).")
        if any(len(planes) > 0 and 0 in planes.shape[1:] for planes in masks):
            raise ValueError("A mask must have at least one pixel.")
        boxes = (pair[:, 0].tolist() for pair in drawn_letterboxes(self, torch.device("cpu")))
        size = self.drawn_size or size_of(self)
        return [resampled(planes, size, *box) for planes, *box in zip(masks, *boxes)]


class WithKeypoints:
    __slots__ = ()

    def keypoints_to_original(self: Any, keypoints: Tensor | None = None) -> Tensor:
        """Map (B, n, K, 2 or 3) keypoints from pixels of `images` to pixels of the originals.

        The default is the batch's own, of which those that are not labelled stay zeros.
        """
        if keypoints is None or keypoints is self.keypoints:  # Those are fractions.
            pixels = keypoints_in_pixels(self)
            return torch.where(pixels[..., 2:] > 0, self.keypoints_to_original(pixels), pixels)
        if keypoints.ndim != 4 or len(keypoints) != len(self.sizes) or keypoints.shape[3] < 2:
            raise ValueError(
                f"keypoints must be ({len(self.sizes)}, n, K, 2 or 3), not {[*keypoints.shape]}."
            )
        near, fitted, original = (pair[:, None] for pair in letterboxes(self, keypoints.device))
        points = (keypoints[..., :2].float() - near) / fitted * original
        return torch.cat([points, keypoints[..., 2:].float()], -1)


class WithOriented:
    __slots__ = ()

    def oriented_corners(self: Any, oriented: Tensor | None = None) -> Tensor:
        """Return the (B, n, 4, 2) corners of (B, n, 5) oriented boxes, by default its own."""
        cx, cy, w, h, angle = (self.oriented if oriented is None else oriented).unbind(-1)
        cos, sin = angle.cos() / 2, angle.sin() / 2
        corners = [
            torch.stack([cx + i * w * cos - j * h * sin, cy + i * w * sin + j * h * cos], -1)
            for i, j in _CORNER_SIGNS
        ]
        return torch.stack(corners, -2)

    def oriented_to_original(self: Any, oriented: Tensor | None = None) -> Tensor:
        """Map (B, n, 5) oriented boxes from pixels of `images` to pixels of the originals."""
        if oriented is None:
            return torch.mul(self.oriented_to_original(self.oriented), self.mask()[..., None])
        if oriented.ndim != 3 or oriented.shape[::2] != (len(self.sizes), 5):
            raise ValueError(
                f"oriented must be ({len(self.sizes)}, n, 5), not {[*oriented.shape]}."
            )
        near, fitted, original = letterboxes(self, oriented.device)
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
        return torch.cat([(centres - near) * scales, sides, angles + turn], -1)


METHODS = {"masks": WithMasks, "keypoints": WithKeypoints, "oriented": WithOriented}


def real_masks(batch: Any) -> list[Tensor]:
    """Return for each sample (n, h, w) booleans, for the rows that hold a box."""
    counts = batch.mask().sum(1).tolist()
    return [separate_masks(masks[None], count)[0] for masks, count in zip(batch.masks, counts)]


def keypoints_in_pixels(batch: Any) -> Tensor:
    (height, width), (x, y, visibility) = batch.images.shape[-2:], batch.keypoints.unbind(-1)
    return torch.stack([x * width, y * height, visibility], -1)


FIELDS_OF_TASK = {"detect": (), "segment": ("masks",), "pose": ("keypoints",), "obb": ("oriented",)}
