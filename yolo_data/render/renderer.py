"""What the two renderers have in common."""

from __future__ import annotations

from typing import Callable, Protocol, Sequence

import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.backends import Backend
from yolo_data.render.scene import Scene


class Renderer(Protocol):
    name: str
    spec: BatchSpec
    source_backend: Backend  # Where the images that it reads must lie.
    samples_per_job: int  # Small batches are prepared together, to spread the fixed cost.
    cached_job_factor: int  # A job is so many times as large if every image is cached.

    def with_batch_size(self, batch_size: int) -> Renderer:
        """Return another renderer of the same kind, which has nothing left to compile."""

    def new_images(self) -> torch.Tensor:
        """Return memory for a batch, which nothing else refers to."""

    def free_memory(self) -> None:
        """Let go of what is kept for later batches."""

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        """Return calls that together draw `scene` into `batches`. They may run at once."""
