"""What the two renderers have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Protocol, Sequence

import numpy as np
import torch

from yolo_data.config import (
    Settings,
)
from yolo_data.devices.lanes import Lane
from yolo_data.render.scene import Scene

_ITEM_BYTES = {torch.uint8: 1, torch.float16: 2, torch.float32: 4}


@dataclass(frozen=True)
class ImageFormat:
    batch_size: int
    channels: int
    height: int
    width: int
    dtype: torch.dtype

    @classmethod
    def from_settings(
        cls, settings: Settings, batch_size: int, device: torch.device
    ) -> ImageFormat:
        model = settings.model
        dtype = model.image_dtype(for_accelerator=device.type != "cpu")
        return cls(batch_size, model.input_channels, model.size.height, model.size.width, dtype)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.batch_size, self.channels, self.height, self.width)

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def sample_bytes(self) -> int:
        return self.channels * self.pixel_count * _ITEM_BYTES[self.dtype]


class Renderer(Protocol):
    name: str
    image_format: ImageFormat
    source_lane: Lane  # Where the images that it reads must lie.
    samples_per_job: int  # Small batches are prepared together, to spread the fixed cost.

    def with_batch_size(self, batch_size: int) -> Renderer:
        """Return another renderer of the same kind, which has nothing left to compile."""

    def new_images(self) -> torch.Tensor:
        """Return memory for a batch, which nothing else refers to."""

    def free_memory(self) -> None:
        """Let go of what is kept for later batches."""

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        """Return calls that together draw `scene` into `batches`. They may run at once."""


def to_fractions(levels: torch.Tensor, out: torch.Tensor) -> None:
    """Divide uint8 levels by 255 into floats on the same device."""
    if levels.is_cuda:
        out.copy_(levels.float().div_(255))
    else:  # Torch would wake its own pool of threads.
        np.divide(levels.numpy(), np.float32(255), out=out.numpy(), dtype=np.float32)
