"""Where the original images lie in a batch's images, if that is known."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from yolo_data.errors import DataError
from yolo_data.layout.letterbox import centred_xy, fitted_wh

# The augmentations that move a picture or add another, by the names that a state has for them.
_WARPING_STEPS = (
    *("mosaic", "mixup", "cutmix", "copy_paste", "zoom_out", "iou_crop", "zoom_range", "scale"),
    *("translate", "degrees", "shear", "perspective", "fliplr", "flipud", "rot90"),
)
NO_WAY_BACK = (
    "Augmentation has moved the pictures in this batch, so nothing in it can be mapped back to the "
    "original images. Take the batch from a loader with mode='val' and dataset.test.data_aug off, "
    "whose augment or transform moves no box. If Batch.of made it, pass that its cfg."
)


class Framing(NamedTuple):
    """A batch's class has these as attributes."""

    is_warped: bool = False
    drawn_size: tuple[int, ...] = ()  # The width and height before `replace` resized the images.


def warps(run: Mapping[str, Any]) -> bool:
    """Say whether a recipe, as a state holds it, puts images elsewhere than `fit` alone does."""
    return any(run.get(step) for step in _WARPING_STEPS)


def size_of(batch: Any) -> tuple[int, int]:
    height, width = batch.images.shape[-2:]
    return width, height


def drawn_letterboxes(batch: Any, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return each leading image's (B, 1, 2) corner as it was drawn, size there, and own size."""
    if batch.is_warped:
        raise DataError(NO_WAY_BACK)
    width, height = batch.drawn_size or size_of(batch)
    original = batch.sizes.to(device)[:, None]
    fitted = fitted_wh(original.clamp(min=1), (width, height), batch.fit)  # A filler's size is 0.
    left, top = centred_xy(fitted[..., 0], width), centred_xy(fitted[..., 1], height)
    return torch.stack([left, top], -1), fitted, original


def letterboxes(batch: Any, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same in pixels of `images`. They are whole, unless those have been resized."""
    near, fitted, original = drawn_letterboxes(batch, device)
    if not batch.drawn_size:
        return near, fitted, original
    scales = near.new_tensor(size_of(batch)) / near.new_tensor(batch.drawn_size)
    return near * scales, fitted * scales, original


def letterboxes_for_corners(batch: Any, device: torch.device) -> list[Tensor]:
    """Return the same as (B, 1, 4), to apply to x0, y0, x1, y1."""
    return [pair.repeat(1, 1, 2) for pair in letterboxes(batch, device)]


def has_flat_borders(batch: Any) -> bool:
    """Say whether each image has one colour where a letterbox would have put its border."""
    corners = letterboxes(batch, torch.device("cpu"))[0][:, 0].tolist()
    for image, (left, top) in zip(batch.images, corners):
        edge = image[:, 0] if top > 0 else image[:, :, 0]
        if (left > 0 or top > 0) and (edge != edge[:, :1]).any():
            return False
    return True
