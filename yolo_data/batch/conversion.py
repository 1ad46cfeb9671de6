"""Turning a batch's images from uint8 levels into floats, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from yolo_data.layout.levels import TOP_LEVEL, ImageForm


def write_floats(pixels: torch.Tensor, out: torch.Tensor, form: ImageForm) -> None:
    """Normalise (B, C, H, W) uint8 levels or float32 fractions into `out`, on the same device."""
    top = 1 if pixels.is_floating_point() else TOP_LEVEL
    mean, std = form.mean_and_std(out.shape[1])
    if pixels.is_cuda:
        floats: Any = pixels.float().div(top)
    else:  # Torch would wake its own pool of threads.
        exact = out.numpy() if out.dtype == torch.float32 else None
        floats = np.divide(pixels.numpy(), np.float32(top), out=exact, dtype=np.float32)
    if form.is_normalised:
        for channel in range(len(mean)):
            plane = floats[:, channel]
            plane -= mean.item(channel)
            plane /= std.item(channel)
    if pixels.is_cuda:
        out.copy_(floats)
    elif exact is None:
        out.numpy()[...] = floats


def as_fractions(batch: Any) -> torch.Tensor:
    """Return a batch's images as float32 from 0 to 1, without its normalisation."""
    images = batch.images.float()
    if not batch.images.is_floating_point():
        return images.div_(TOP_LEVEL)
    if not (batch.mean or batch.std):
        return images
    table = ImageForm(batch.fit, batch.mean, batch.std).mean_and_std(images.shape[1])
    mean, std = torch.from_numpy(table).to(images.device)[..., None, None]
    return (images * std).add_(mean).clamp_(0, 1)


def as_levels(batch: Any) -> torch.Tensor:
    """Return the same as uint8."""
    if not batch.images.is_floating_point():
        return batch.images
    return (as_fractions(batch) * TOP_LEVEL).round_().clamp_(0, TOP_LEVEL).to(torch.uint8)
