"""The CPU renderer, and its form for a CUDA device on which the GPU kernel cannot run."""

from __future__ import annotations

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from yolo_data.batch.conversion import write_floats
from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.backends import Backend, HostBackend
from yolo_data.devices.memory import SpareBuffers
from yolo_data.layout.letterbox import OutputSize
from yolo_data.layout.levels import TOP_LEVEL
from yolo_data.plan import Recipe
from yolo_data.render.cpu_kernel.loops import Extras, render_scene
from yolo_data.render.cpu_kernel.sampling import Bands
from yolo_data.render.scene import Scene, blank_scene

_SPARE_BUFFERS = 4
_CALLS_PER_JOB, _MOST_SAMPLES_PER_JOB = 4, 32
_PIXELS_PER_CALL = 3_000_000  # A few milliseconds: far more than handing over the GIL takes.


class CpuRenderer:
    name = "CPU"
    source_backend: Backend = HostBackend()
    cached_job_factor = 1

    def __init__(self, spec: BatchSpec) -> None:
        self.spec = spec
        self._samples_per_call = -(-_PIXELS_PER_CALL // math.prod(spec.size))
        self.samples_per_job = min(_CALLS_PER_JOB * self._samples_per_call, _MOST_SAMPLES_PER_JOB)
        # A job takes the memory of all its batches at once.
        spare_count = max(_SPARE_BUFFERS, 2 * self.samples_per_job // spec.batch_size)
        self._spares = SpareBuffers(spec.images.shape, spec.images.numpy_dtype, spare_count)
        self._channels = tuple(range(3 if spec.channels == 3 else 1))
        levels = spec.levels
        self._bands = Bands(spec.channels, levels.dtype.itemsize, TOP_LEVEL / levels.top)
        # What the compiled loop writes. It has no float16, so `finish` converts to that.
        self._loop_spec = spec.unfinished if spec.image_dtype == torch.float16 else spec

    def compile_for(self, recipe: Recipe) -> None:
        """Compile now, where Ctrl-C can interrupt it, and not later on a thread."""
        spec = self.spec.unfinished if recipe.has_hook else self._loop_spec
        out = np.empty((1, spec.channels, 1, 1), spec.images.numpy_dtype)
        for variant in recipe.variants:
            self._render_as(spec, blank_scene(replace(variant, size=OutputSize(1, 1))), out)

    def with_batch_size(self, batch_size: int) -> CpuRenderer:
        return CpuRenderer(replace(self.spec, batch_size=batch_size))

    def new_images(self) -> torch.Tensor:
        return self._spares.tensor()

    def free_memory(self) -> None:
        self._spares.free_memory()

    def render_calls(
        self, scene: Scene, batches: Sequence[torch.Tensor]
    ) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        size = self.spec.batch_size
        for number, images in enumerate(batches):
            out, first = self.sliceable(images), number * size
            for start in range(0, size, self._samples_per_call):
                stop = min(start + self._samples_per_call, size)
                part = scene.part(slice(first + start, first + stop))
                calls.append(partial(self._render, part, out[start:stop]))
        return calls

    def sliceable(self, images: torch.Tensor) -> Any:
        """Return a batch's images as an array, since torch lets go of the GIL for each slice."""
        return images.numpy()

    def unfinished(self, scene: Scene) -> np.ndarray:
        """Render a scene without converting it to the batch's dtype or normalising it."""
        spec = self.spec.unfinished
        pixels = np.empty((len(scene.mix), *spec.images.shape[1:]), spec.images.numpy_dtype)
        self._render_as(spec, scene, pixels)
        return pixels

    def finish(self, pixels: np.ndarray, out: Any) -> None:
        """Convert images from `unfinished`, and write them into a slice of `sliceable`."""
        if out.dtype == np.uint8:
            out[...] = pixels
        else:
            write_floats(torch.from_numpy(pixels), torch.from_numpy(out), self.spec.form)

    def _render(self, scene: Scene, out: Any) -> None:
        if self._loop_spec is self.spec:
            self._render_as(self.spec, scene, out)
        else:
            self.finish(self.unfinished(scene), out)

    def _render_as(self, spec: BatchSpec, scene: Scene, out: np.ndarray) -> None:
        is_float, is_grey_or_rgb = out.dtype != np.uint8, spec.channels in (1, 3)
        has_extra_steps = scene.distortions.size or scene.colour_maps.size or scene.taps.size
        extras = None
        if is_float or has_extra_steps or not is_grey_or_rgb:
            mean_and_std = spec.form.mean_and_std(spec.channels)
            extras = Extras(
                np.ascontiguousarray(scene.distortions, np.float64),
                np.ascontiguousarray(scene.colour_maps, np.float64),
                np.ascontiguousarray(scene.taps, np.int64),
                self._bands,
                mean_and_std if is_float else mean_and_std[:0],
            )
        render_scene(scene, extras, self._channels, spec.levels.fill, out)


class UploadingRenderer(CpuRenderer):
    """Renders into pinned memory. 8-bit images cross the bus as bytes, even for a float batch."""

    def __init__(self, spec: BatchSpec, backend: Backend) -> None:
        super().__init__(spec)
        self._backend, self._loop_spec = backend, spec.unfinished

    def with_batch_size(self, batch_size: int) -> UploadingRenderer:
        return UploadingRenderer(replace(self.spec, batch_size=batch_size), self._backend)

    def new_images(self) -> torch.Tensor:
        wanted = self.spec.images
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self._backend.device)

    def sliceable(self, images: torch.Tensor) -> torch.Tensor:
        return images

    def finish(self, pixels: np.ndarray, out: torch.Tensor) -> None:
        with self._writing(out) as pinned:
            pinned[...] = pixels

    def _render(self, scene: Scene, out: torch.Tensor) -> None:
        with self._writing(out) as pinned:
            self._render_as(self._loop_spec, scene, pinned)

    @contextmanager
    def _writing(self, out: torch.Tensor) -> Iterator[np.ndarray]:
        is_float = out.is_floating_point()
        pixels = torch.empty_like(out, dtype=self._loop_spec.image_dtype) if is_float else out
        with self._backend.writing(pixels) as pinned:
            yield pinned
        if is_float:
            write_floats(pixels, out, self.spec.form)
