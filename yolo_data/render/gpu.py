"""The GPU renderer: one launch of the Triton kernel for several batches."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.batch import BatchSpec
from yolo_data.batching.letterbox import FILL
from yolo_data.devices.lanes import LAUNCH_LOCK, Lane
from yolo_data.plan import Recipe, Samples
from yolo_data.render.scene import Scene, scene_for

PIXELS_PER_PROGRAM = 512
_SAMPLES_PER_JOB = 96  # With fewer, the host's work for each job limits a fast GPU.
_BYTES_PER_JOB = 120_000_000
_BLANK_TILE = (0, 0, 0, 0, 0, 0, 0, 0, 1, 1)  # No window, and an image of one pixel.
_BLANK_IMAGE = np.full(8, FILL, np.uint8).view(np.float32)  # With that pixel's right neighbour.


class SceneTables(NamedTuple):
    """A scene on the device, in the form that `draw_samples` describes."""

    floats: torch.Tensor
    addresses: torch.Tensor
    counts: tuple[int, int, int]  # Layers, tiles in a layer, and patches.


class TritonRenderer:
    name = "Triton"

    def __init__(self, spec: BatchSpec, lane: Lane) -> None:
        from yolo_data.render.gpu_kernel import (
            draw_samples,  # Triton is optional, and slow to load.
        )

        self.spec, self.source_lane, self._kernel = spec, lane, draw_samples
        self._images = spec.images
        self.samples_per_job = min(_SAMPLES_PER_JOB, _BYTES_PER_JOB // self._images.sample_bytes)

    def compile_for(self, recipe: Recipe) -> None:
        """Draw a blank sample in each form that `recipe` has, so that any failure shows now."""
        lone = self.with_batch_size(1)
        with self.source_lane.visiting():
            for form in {recipe, recipe.in_epoch(recipe.closing_epoch or 0)}:
                blank = Samples.fillers(1, form)
                nowhere = np.zeros_like(blank.image_ids)
                scene = scene_for(blank, np.ones((*nowhere.shape, 2), int), nowhere)
                for drawing in lone.drawings(scene, [lone.new_images()]):
                    drawing()
            self.source_lane.wait()

    def with_batch_size(self, batch_size: int) -> TritonRenderer:
        return TritonRenderer(replace(self.spec, batch_size=batch_size), self.source_lane)

    def new_images(self) -> torch.Tensor:
        wanted = self._images
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self.source_lane.device)

    def free_memory(self) -> None:
        pass  # Torch's allocator keeps the spare memory.

    def drawings(self, scene: Scene, batches: Sequence[torch.Tensor]) -> list[Callable[[], None]]:
        return [partial(self.launch, self._uploaded(scene, batches), batches)]

    def launch(self, tables: SceneTables, batches: Sequence[torch.Tensor]) -> None:
        """The tables hold only the addresses of `batches`, so the call keeps those alive."""
        _, channels, height, width = self._images.shape
        kernel = self._kernel[(len(tables.addresses) * -(-width * height // PIXELS_PER_PROGRAM),)]
        constants = (width, height, channels, *tables.counts, PIXELS_PER_PROGRAM)
        with LAUNCH_LOCK:
            kernel(tables.floats, tables.addresses, batches[0], *constants)

    def _uploaded(self, scene: Scene, batches: Sequence[torch.Tensor]) -> SceneTables:
        count, layer_count = scene.canvas_from_pixel.shape[:2]
        by_layer = (count, layer_count, -1)
        tiles = np.concatenate([scene.windows, scene.source_from_canvas, scene.source_wh], axis=-1)
        blanks = np.broadcast_to(_BLANK_TILE, (count, layer_count, len(_BLANK_TILE)))
        layers = (scene.canvas_from_pixel.reshape(by_layer), blanks, tiles.reshape(by_layer))
        has_patches = scene.patches.any(axis=(1, 2))
        columns = (scene.gains, scene.mix, has_patches, np.dstack(layers), scene.patches)
        floats = np.hstack([column.reshape(count, column.size // count) for column in columns])
        # The blank tiles' image travels at the end of the table.
        table = self.source_lane.upload(np.append(floats.astype(np.float32), _BLANK_IMAGE))

        within = np.arange(self.spec.batch_size) * self._images.sample_bytes
        targets = np.add.outer([images.data_ptr() for images in batches], within)
        blank = np.full((count, layer_count, 1), table.data_ptr() + 4 * floats.size)
        sources = np.concatenate([blank, scene.addresses.reshape(by_layer)], axis=-1)
        addresses = np.hstack([targets.reshape(count, 1), sources.reshape(count, -1)])
        return SceneTables(
            table,
            self.source_lane.upload(addresses),
            (layer_count, tiles.shape[1] // layer_count, scene.patches.shape[1]),
        )
