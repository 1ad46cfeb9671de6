"""The CPU renderer, and its form for a CUDA device on which the GPU kernel cannot run."""

from __future__ import annotations

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.batching.letterbox import OutputSize
from yolo_data.batching.levels import TOP_LEVEL, write_floats
from yolo_data.devices.lanes import HostLane, Lane
from yolo_data.devices.spare_buffers import SpareBuffers
from yolo_data.plan import Recipe
from yolo_data.render.cpu_extras import Extras
from yolo_data.render.cpu_kernel import draw_samples
from yolo_data.render.cpu_sampling import Bands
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
        self._spares = SpareBuffers(spec.images.shape, spec.images.numpy_dtype, _SPARE_BUFFERS)
        self._channels = tuple(range(3 if spec.channels == 3 else 1))
        levels = spec.levels
        self._bands = Bands(spec.channels, levels.dtype.itemsize, TOP_LEVEL / levels.top)
        self._direct = spec if spec.image_dtype != torch.float16 else spec.unfinished

    def compile_for(self, recipe: Recipe) -> None:
        """Compile now, where Ctrl-C can interrupt it, and not later on a thread."""
        spec = self.spec.unfinished if recipe.has_hook else self._direct
        out = np.empty((1, spec.channels, 1, 1), spec.images.numpy_dtype)
        for form in recipe.variants:
            self._draw_as(spec, blank_scene(replace(form, size=OutputSize(1, 1))), out)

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
            parts = self.sliceable(images)
            for start in range(0, size, self._samples_per_call):
                stop, first = min(start + self._samples_per_call, size), number * size
                own = scene.part(slice(first + start, first + stop))
                calls.append(partial(self._draw, own, parts[start:stop]))
        return calls

    def sliceable(self, images: torch.Tensor) -> Any:
        return images.numpy()  # Torch would let go of the GIL for each slice.

    def unfinished(self, scene: Scene) -> np.ndarray:
        """Return a scene's images as `BatchSpec.unfinished` has them."""
        spec = self.spec.unfinished
        pixels = np.empty((len(scene.mix), *spec.images.shape[1:]), spec.images.numpy_dtype)
        self._draw_as(spec, scene, pixels)
        return pixels

    def finish(self, pixels: np.ndarray, out: Any) -> None:
        """Write such images into a slice of `sliceable`."""
        if out.dtype == np.uint8:
            out[...] = pixels
        else:
            write_floats(torch.from_numpy(pixels), torch.from_numpy(out), self.spec.form)

    def _draw(self, scene: Scene, out: Any) -> None:
        if self._direct is self.spec:
            self._draw_as(self.spec, scene, out)
        else:
            self.finish(self.unfinished(scene), out)

    def _draw_as(self, spec: BatchSpec, scene: Scene, out: np.ndarray) -> None:
        (*tables, distortions, colour_maps, taps), extras = scene, None
        is_float = out.dtype != np.uint8
        is_picture = spec.channels == len(self._channels)
        if is_float or not is_picture or distortions.size or colour_maps.size or taps.size:
            mean_and_std = spec.form.mean_and_std(spec.channels)[: 2 * is_float]
            extras = Extras(distortions, colour_maps, taps, self._bands, mean_and_std)
        target = (spec.levels.fill, out.shape[-1], out.view(np.uint8))
        arguments: Any = (*tables, extras, self._channels, *target)
        draw_samples(*arguments)


class UploadingRenderer(CpuRenderer):
    """Draws into pinned memory. Unless they are deep, only bytes cross the bus."""

    def __init__(self, spec: BatchSpec, lane: Lane) -> None:
        super().__init__(spec)
        self._lane, self._direct = lane, spec.unfinished

    def with_batch_size(self, batch_size: int) -> UploadingRenderer:
        return UploadingRenderer(replace(self.spec, batch_size=batch_size), self._lane)

    def new_images(self) -> torch.Tensor:
        wanted = self.spec.images
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self._lane.device)

    def sliceable(self, images: torch.Tensor) -> torch.Tensor:
        return images

    def finish(self, pixels: np.ndarray, out: torch.Tensor) -> None:
        with self._writing(out) as pinned:
            pinned[...] = pixels

    def _draw(self, scene: Scene, out: torch.Tensor) -> None:
        with self._writing(out) as pinned:
            self._draw_as(self._direct, scene, pinned)

    @contextmanager
    def _writing(self, out: torch.Tensor) -> Iterator[np.ndarray]:
        is_float = out.is_floating_point()
        pixels = torch.empty_like(out, dtype=self._direct.image_dtype) if is_float else out
        with self._lane.writing(pixels) as pinned:
            yield pinned
        if is_float:
            write_floats(pixels, out, self.spec.form)
