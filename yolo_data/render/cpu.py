"""The CPU renderer, and its form for a CUDA device on which the GPU kernel cannot run."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch

from yolo_data.batch import BatchSpec
from yolo_data.batching.letterbox import FILL, OutputSize
from yolo_data.devices.lanes import HostLane, Lane
from yolo_data.devices.spare_buffers import SpareBuffers
from yolo_data.plan import Recipe
from yolo_data.render.cpu_kernel import draw_samples
from yolo_data.render.renderer import to_fractions
from yolo_data.render.scene import Scene, blank_scene

_SPARE_BUFFERS = 4
_PIXELS_PER_CALL = 3_000_000  # A few milliseconds: far more than handing over the GIL takes.


class CpuRenderer:
    name = "CPU"
    source_lane: Lane = HostLane()
    samples_per_job = 1

    def __init__(self, spec: BatchSpec) -> None:
        self.spec = spec
        self._samples_per_call = -(-_PIXELS_PER_CALL // math.prod(spec.size))
        self._channels = tuple(range(spec.channels))
        self._spares = SpareBuffers(spec.images.shape, spec.images.numpy_dtype, _SPARE_BUFFERS)
        # Compile now, where Ctrl-C can interrupt it, and not later on a thread.
        nothing = blank_scene(Recipe(is_training=False, size=OutputSize(1, 1), max_bbox=1))
        self._draw_levels(nothing, np.empty((1, spec.channels, 1, 1), np.uint8))

    def with_batch_size(self, batch_size: int) -> CpuRenderer:
        return CpuRenderer(replace(self.spec, batch_size=batch_size))

    def new_images(self) -> torch.Tensor:
        return self._spares.tensor()

    def free_memory(self) -> None:
        self._spares.free_memory()

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        size = self.spec.batch_size
        for number, images in enumerate(batches):
            parts = self._sliceable(images)
            for start in range(0, size, self._samples_per_call):
                stop, first = min(start + self._samples_per_call, size), number * size
                own = scene.part(slice(first + start, first + stop))
                calls.append(partial(self._draw, own, parts[start:stop]))
        return calls

    def _sliceable(self, images: torch.Tensor) -> Any:
        return images.numpy()  # Torch would let go of the GIL for each slice.

    def _draw(self, scene: Scene, out: Any) -> None:
        levels = out if out.dtype == np.uint8 else np.empty(out.shape, np.uint8)
        self._draw_levels(scene, levels)
        if levels is not out:
            to_fractions(torch.from_numpy(levels), torch.from_numpy(out))

    def _draw_levels(self, scene: Scene, out: np.ndarray) -> None:
        draw_samples(*scene, self._channels, FILL, out)


class UploadingRenderer(CpuRenderer):
    """Draws into pinned memory. Only bytes cross the bus, and the GPU makes any floats."""

    def __init__(self, spec: BatchSpec, lane: Lane) -> None:
        super().__init__(spec)
        self._lane = lane

    def with_batch_size(self, batch_size: int) -> UploadingRenderer:
        return UploadingRenderer(replace(self.spec, batch_size=batch_size), self._lane)

    def new_images(self) -> torch.Tensor:
        wanted = self.spec.images
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self._lane.device)

    def _sliceable(self, images: torch.Tensor) -> torch.Tensor:
        return images

    def _draw(self, scene: Scene, out: torch.Tensor) -> None:
        levels = out if out.dtype == torch.uint8 else torch.empty_like(out, dtype=torch.uint8)
        with self._lane.writing(levels) as pinned:
            self._draw_levels(scene, pinned)
        if levels is not out:
            to_fractions(levels, out)
