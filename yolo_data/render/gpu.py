"""The GPU renderer: one launch of the Triton kernel for each batch."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import numpy as np
import torch

from yolo_data.lanes import LAUNCH_LOCK, Lane
from yolo_data.letterbox import FILL
from yolo_data.render.renderer import ImageFormat
from yolo_data.render.scene import Scene

PIXELS_PER_PROGRAM = 512
_SAMPLES_PER_JOB = 64  # With fewer, the host's work for each job limits a fast GPU.
_BYTES_PER_JOB = 80_000_000


class TritonRenderer:
    def __init__(self, image_format: ImageFormat, lane: Lane) -> None:
        from yolo_data.render.gpu_kernel import draw_batch  # Triton is optional, and slow to load.

        sample_bytes = image_format.channels * image_format.size**2 * image_format.dtype.itemsize
        self.samples_per_job = min(_SAMPLES_PER_JOB, _BYTES_PER_JOB // sample_bytes)
        self._kernel, self._format, self._lane = draw_batch, image_format, lane

    def new_images(self) -> torch.Tensor:
        return torch.empty(self._format.shape, dtype=self._format.dtype, device=self._lane.device)

    def free_memory(self) -> None:
        pass  # Torch's allocator keeps the spare memory.

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        return [partial(self.launch, *self.tables(scene), batches)]

    def tables(self, scene: Scene) -> tuple[torch.Tensor, torch.Tensor]:
        """Upload a scene in the form that the kernel reads."""
        tiles = np.concatenate([scene.windows, scene.source_from_canvas, scene.source_wh], axis=-1)
        columns = (scene.canvas_from_pixel, scene.gains, tiles)
        table = np.hstack([column.reshape(len(tiles), -1) for column in columns])
        return self._lane.upload(table.astype(np.float32)), self._lane.upload(scene.addresses)

    def launch(
        self, table: torch.Tensor, addresses: torch.Tensor, batches: Sequence[torch.Tensor]
    ) -> None:
        batch_size, size = self._format.batch_size, self._format.size
        kernel = self._kernel[(batch_size * -(-(size**2) // PIXELS_PER_PROGRAM),)]
        constants = (size, self._format.channels, addresses.shape[1], FILL, PIXELS_PER_PROGRAM)
        with LAUNCH_LOCK:
            for number, images in enumerate(batches):
                kernel(table, addresses, number * batch_size, images, *constants)
