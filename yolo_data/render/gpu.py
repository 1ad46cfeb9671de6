"""The GPU renderer: one launch of the Triton kernel for each batch."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.lanes import LAUNCH_LOCK, Lane
from yolo_data.letterbox import FILL
from yolo_data.render.renderer import ImageFormat
from yolo_data.render.scene import Scene

PIXELS_PER_PROGRAM = 512
_SAMPLES_PER_JOB = 64  # With fewer, the host's work for each job limits a fast GPU.
_BYTES_PER_JOB = 80_000_000


class _Tables(NamedTuple):
    """A scene on the device, in the form that the kernel reads."""

    floats: torch.Tensor
    addresses: torch.Tensor
    counts: tuple[int, int, int]  # Layers, tiles in a layer, and patches.


class TritonRenderer:
    def __init__(self, image_format: ImageFormat, lane: Lane) -> None:
        from yolo_data.render.gpu_kernel import draw_batch  # Triton is optional, and slow to load.

        sample_bytes = (
            image_format.channels * image_format.pixel_count * image_format.dtype.itemsize
        )
        self.samples_per_job = min(_SAMPLES_PER_JOB, _BYTES_PER_JOB // sample_bytes)
        self._kernel, self._format, self._lane = draw_batch, image_format, lane

    def new_images(self) -> torch.Tensor:
        return torch.empty(self._format.shape, dtype=self._format.dtype, device=self._lane.device)

    def free_memory(self) -> None:
        pass  # Torch's allocator keeps the spare memory.

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        return [partial(self.launch, self._uploaded(scene), batches)]

    def launch(self, tables: _Tables, batches: Sequence[torch.Tensor]) -> None:
        batch_size, channels, height, width = self._format.shape
        kernel = self._kernel[(batch_size * -(-width * height // PIXELS_PER_PROGRAM),)]
        constants = (width, height, channels, *tables.counts, FILL, PIXELS_PER_PROGRAM)
        with LAUNCH_LOCK:
            for number, images in enumerate(batches):
                kernel(tables.floats, tables.addresses, number * batch_size, images, *constants)

    def _uploaded(self, scene: Scene) -> _Tables:
        count, layer_count = scene.canvas_from_pixel.shape[:2]
        tiles = np.concatenate([scene.windows, scene.source_from_canvas, scene.source_wh], axis=-1)
        parts = (scene.canvas_from_pixel, tiles)
        layers = np.dstack([part.reshape(count, layer_count, -1) for part in parts])
        has_patches = scene.patches.any(axis=(1, 2))
        columns = (scene.gains, scene.mix, has_patches, layers, scene.patches)
        floats = np.hstack([column.reshape(count, column.size // count) for column in columns])
        return _Tables(
            self._lane.upload(floats.astype(np.float32)),
            self._lane.upload(scene.addresses),
            (layer_count, tiles.shape[1] // layer_count, scene.patches.shape[1]),
        )
