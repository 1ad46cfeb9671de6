"""What the numbers in a batch's images mean, and how a file's values become them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from yolo_data.batching.letterbox import FILL

TOP_LEVEL = 255
LUMA = (0.299, 0.587, 0.114)  # The shares of red, green and blue in grey.
_TOP_OF_16_BITS = 65535


class Levels(NamedTuple):
    """How decoded images are held. Renderers compute from 0 to TOP_LEVEL whatever that is."""

    value_range: tuple[float, ...] = ()  # Of the files. Empty takes the whole range of their type.
    is_deep: bool = False  # Whether they are held in 16 bits, and floats are not rounded to 8.
    fill: int = FILL

    @classmethod
    def of(cls, value_range: Any, fill: int, channels: int, dtype: torch.dtype) -> Levels:
        is_deep = dtype.is_floating_point and (bool(value_range) or channels not in (1, 3))
        return cls(tuple(value_range), is_deep, fill)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.is_deep else np.uint8)

    @property
    def top(self) -> int:
        """What the range's high end is held as. A multiple of its span rounds no whole value."""
        if not self.is_deep:
            return TOP_LEVEL
        low, high = self.value_range or (0, 1)
        is_whole = (high - low) % 1 == 0 and high - low < _TOP_OF_16_BITS
        return _TOP_OF_16_BITS - int(_TOP_OF_16_BITS % (high - low) if is_whole else 0)


class ImageForm(NamedTuple):
    """What a batch knows of its images. The names are those that a loader's state has for them."""

    fit: str = "letterbox"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @property
    def is_normalised(self) -> bool:
        return bool(self.mean or self.std)

    def mean_and_std(self, channels: int) -> np.ndarray:
        """Return both as (2, C) float32."""
        rows = [np.resize(own, channels) for own in (self.mean or 0, self.std or 1)]
        return np.array(rows, np.float32)


USUAL_LEVELS, USUAL_FORM = Levels(), ImageForm()


def write_floats(pixels: torch.Tensor, out: torch.Tensor, form: ImageForm) -> None:
    """Normalise (B, C, H, W) uint8 levels or float32 fractions into `out`, on the same device."""
    top = 1 if pixels.is_floating_point() else TOP_LEVEL
    mean, std = form.mean_and_std(out.shape[1])
    if pixels.is_cuda:
        floats: Any = pixels.float().div(top)
    else:  # Torch would wake its own pool of threads.
        exact = out.numpy() if out.dtype == torch.float32 else None
        floats = np.divide(pixels.numpy(), np.float32(top), out=exact, dtype=np.float32)
    for channel in range(len(mean)) if form.is_normalised else ():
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
        return images / TOP_LEVEL
    if not (batch.mean or batch.std):
        return images
    table = ImageForm(batch.fit, batch.mean, batch.std).mean_and_std(images.shape[1])
    mean, std = torch.from_numpy(table).to(images.device)[..., None, None]
    return (images * std + mean).clamp(0, 1)


def as_levels(batch: Any) -> torch.Tensor:
    """Return the same as uint8."""
    if not batch.images.is_floating_point():
        return batch.images
    return (as_fractions(batch) * TOP_LEVEL).round().clamp(0, TOP_LEVEL).to(torch.uint8)
