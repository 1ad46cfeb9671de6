"""What the two renderers have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Protocol, Sequence

import torch
from yacs.config import CfgNode

from yolo_data.letterbox import OutputSize
from yolo_data.render.scene import Scene


@dataclass(frozen=True)
class ImageFormat:
    batch_size: int
    channels: int
    height: int
    width: int
    dtype: torch.dtype

    @classmethod
    def from_config(cls, cfg: CfgNode, batch_size: int, device: torch.device) -> ImageFormat:
        model = cfg.model
        is_half = model.precision != "single" and device.type != "cpu"
        dtype = torch.uint8 if model.uint_io else torch.float16 if is_half else torch.float32
        width, height = OutputSize.from_config(cfg)
        return cls(batch_size, model.input_channels, height, width, dtype)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.batch_size, self.channels, self.height, self.width)

    @property
    def pixel_count(self) -> int:
        return self.height * self.width


class Renderer(Protocol):
    samples_per_job: int  # Small batches are prepared together, to spread the fixed cost.

    def new_images(self) -> torch.Tensor:
        """Return memory for a batch, which nothing else refers to."""

    def free_memory(self) -> None:
        """Let go of what is kept for later batches."""

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        """Return calls that together draw `scene` into `batches`. They may run at once."""
