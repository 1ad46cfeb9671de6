"""The CPU renderer."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import numpy as np
import torch

from yolo_data.letterbox import FILL, OutputSize
from yolo_data.plan import Recipe, Samples
from yolo_data.render.cpu_kernel import draw_samples
from yolo_data.render.renderer import ImageFormat
from yolo_data.render.scene import Scene, scene_for
from yolo_data.spares import Spares

_SPARE_BUFFERS = 4
_PIXELS_PER_CALL = 1_500_000  # A few milliseconds: far more than handing over the GIL takes.


class CpuRenderer:
    samples_per_job = 1

    def __init__(self, image_format: ImageFormat) -> None:
        self._samples_per_call = -(-_PIXELS_PER_CALL // image_format.pixel_count)
        self._channels = tuple(range(image_format.channels))
        dtype = torch.empty(0, dtype=image_format.dtype, device="cpu").numpy().dtype
        self._spares = Spares(image_format.shape, dtype, _SPARE_BUFFERS)
        # Compile now, where Ctrl-C can interrupt it, and not later on a thread.
        blank = Samples.fillers(1, Recipe(is_training=False, size=OutputSize(1, 1), max_bbox=1))
        nothing = scene_for(blank, np.ones((1, 1, 2), int), np.zeros((1, 1), int))
        draw_samples(*nothing, self._channels, FILL, np.empty((1, image_format.channels, 1, 1), np.uint8))

    def new_images(self) -> torch.Tensor:
        return self._spares.tensor()

    def free_memory(self) -> None:
        self._spares.free_memory()

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        for number, images in enumerate(batches):
            for start in range(0, len(images), self._samples_per_call):
                out = images.numpy()[start : start + self._samples_per_call]
                first = number * len(images) + start
                calls.append(partial(self._draw, scene.part(slice(first, first + len(out))), out))
        return calls

    def _draw(self, scene: Scene, array: np.ndarray) -> None:
        if array.dtype == np.uint8:
            draw_samples(*scene, self._channels, FILL, array)
        else:
            levels = np.empty(array.shape, np.uint8)
            draw_samples(*scene, self._channels, FILL, levels)
            np.divide(levels, np.float32(255), out=array, dtype=np.float32)
