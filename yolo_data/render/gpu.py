"""The GPU renderer: one launch of the Triton kernel for each batch."""

from __future__ import annotations

import threading

import numpy as np
import torch

from yolo_data.lanes import Lane
from yolo_data.letterbox import FILL
from yolo_data.render.renderer import ImageFormat
from yolo_data.render.scene import Scene

PIXELS_PER_PROGRAM = 512
_LAUNCH_LOCK = threading.Lock()  # Triton compiles at the first launch, and not thread-safely.


class TritonRenderer:
    def __init__(self, image_format: ImageFormat, lane: Lane) -> None:
        from yolo_data.render.gpu_kernel import draw_batch  # Triton is optional, and slow to load.

        self.samples_per_call = image_format.batch_size
        self._kernel, self._format, self._lane = draw_batch, image_format, lane

    def new_images(self) -> torch.Tensor:
        return torch.empty(self._format.shape, dtype=self._format.dtype, device=self._lane.device)

    def draw(self, scene: Scene, out: torch.Tensor) -> None:
        count, tile_count = scene.addresses.shape
        tiles = np.concatenate([scene.windows, scene.source_from_canvas, scene.source_wh], axis=-1)
        columns = (scene.canvas_from_pixel, scene.gains, tiles)
        table = np.hstack([column.reshape(count, -1) for column in columns]).astype(np.float32)
        tensors = self._lane.upload(table), self._lane.upload(scene.addresses), out
        grid = (count * -(-(self._format.size**2) // PIXELS_PER_PROGRAM),)
        with _LAUNCH_LOCK:
            self._kernel[grid](
                *tensors,
                SIZE=self._format.size,
                CHANNELS=self._format.channels,
                TILES=tile_count,
                FILL=FILL,
                BLOCK=PIXELS_PER_PROGRAM,
            )
