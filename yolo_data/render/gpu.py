"""The GPU renderer: one launch of the Triton kernel for several batches."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.backends import LAUNCH_LOCK, Backend
from yolo_data.layout.levels import PIVOT_GRID, TOP_LEVEL
from yolo_data.render.scene import Scene

PIXELS_PER_PROGRAM = 512
_SAMPLES_PER_JOB = 96  # With fewer, the host's work for each job limits a fast GPU.
_BYTES_PER_JOB = 120_000_000
_BLANK_CELL = (0, 0, 0, 0, 0, 0, 0, 0, 1, 1)  # No window, and an image of one pixel.
_EVERYWHERE = (-1e30, -1e30, 1e30, 1e30)  # The window of a paste, whose stencil alone decides.
_BLANK_BYTES = 64  # Enough for that pixel and its right neighbour, whatever their bands.


class _Counts(NamedTuple):
    mixed_layers: int
    cells_per_layer: int
    patches: int
    pastes: int


class _Extras(NamedTuple):
    """Each is None where the recipe does not use it."""

    distortions: torch.Tensor | None
    colour_maps: torch.Tensor | None
    taps: torch.Tensor | None
    mean_and_std: torch.Tensor | None


class SceneTables(NamedTuple):
    """A scene on the device, in the form that `draw_samples` describes."""

    floats: torch.Tensor
    addresses: torch.Tensor
    counts: _Counts
    stencils: torch.Tensor | None  # `addresses` point into them.
    extras: _Extras
    images: torch.Tensor | None  # As `measure_pivots` takes them, if there are distortions.


class TritonRenderer:
    name = "Triton"
    # With nothing left to decode, the fixed cost of a job is all that limits a GPU.
    cached_job_factor = 4

    def __init__(self, spec: BatchSpec, backend: Backend) -> None:
        # Triton is optional, and slow to load.
        from yolo_data.render.gpu_kernel import draw_samples, measure_pivots

        self.spec, self.source_backend, self._kernel = spec, backend, draw_samples
        self._images, self._pivot_kernel, levels = spec.images, measure_pivots, spec.levels
        fill = round(levels.fill * levels.top / TOP_LEVEL)
        self._blank = np.full(_BLANK_BYTES // levels.dtype.itemsize, fill, levels.dtype)
        sample_bytes = spec.batch_bytes // spec.batch_size
        self.samples_per_job = min(_SAMPLES_PER_JOB, _BYTES_PER_JOB // sample_bytes)

    def with_batch_size(self, batch_size: int) -> TritonRenderer:
        return TritonRenderer(replace(self.spec, batch_size=batch_size), self.source_backend)

    def new_images(self) -> torch.Tensor:
        wanted = self._images
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self.source_backend.device)

    def free_memory(self) -> None:
        pass  # Torch's allocator keeps the spare memory.

    def render_calls(
        self, scene: Scene, batches: Sequence[torch.Tensor]
    ) -> list[Callable[[], None]]:
        return [partial(self.launch, self._uploaded(scene, batches), batches)]

    def launch(self, tables: SceneTables, batches: Sequence[torch.Tensor]) -> None:
        """The tables hold only the addresses of `batches`, so the call keeps those alive."""
        _, channels, height, width = self._images.shape
        count, top = len(tables.addresses), self.spec.levels.top
        grid = (count * -(-width * height // PIXELS_PER_PROGRAM), 1 if channels == 3 else channels)
        arrays = (tables.floats, tables.addresses, *tables.extras, batches[0])
        with LAUNCH_LOCK:
            if (images := tables.images) is not None:
                sizes = (channels, top, images.shape[1], PIVOT_GRID)
                self._pivot_kernel[(count,)](images, tables.extras.distortions, *sizes)
            self._kernel[grid](
                *arrays, width, height, channels, top, *tables.counts, PIXELS_PER_PROGRAM
            )

    def _uploaded(self, scene: Scene, batches: Sequence[torch.Tensor]) -> SceneTables:
        """Pack a scene into a table of floats and one of addresses, with a row for each sample."""
        count, pastes = scene.stencils.shape[:2]
        layers = scene.canvas_from_pixel.shape[1] - pastes
        first_paste = scene.addresses.shape[1] - pastes
        cells = np.concatenate([scene.windows, scene.source_from_canvas, scene.source_wh], axis=-1)
        mixed = _layer_rows(scene.canvas_from_pixel[:, :layers], cells[:, :first_paste])
        columns = [scene.gains, scene.mix, scene.patches.any(axis=(1, 2)), mixed, scene.patches]
        if pastes:
            cells[:, first_paste:, :4] = _EVERYWHERE
            columns.append(_layer_rows(scene.canvas_from_pixel[:, layers:], cells[:, first_paste:]))
        floats = np.hstack([column.reshape(count, column.size // count) for column in columns])
        # The blank cells' image travels at the end of the table.
        table = self.source_backend.upload(np.append(floats.astype("f4"), self._blank.view("f4")))

        offsets_in_batch = np.arange(self.spec.batch_size) * self._images.sample_bytes
        targets = np.add.outer([images.data_ptr() for images in batches], offsets_in_batch)
        blank = np.full((count, layers + pastes), table.data_ptr() + 4 * floats.size)
        sources = scene.addresses[:, :first_paste].reshape(count, layers, -1)
        columns, stencils = [targets, np.dstack([blank[:, :layers], sources])], None
        if pastes:
            donors = scene.addresses[:, first_paste:]
            stencils, stencil_addresses = self._uploaded_stencils(scene.stencils, donors != 0)
            columns.append(np.dstack([blank[:, layers:], donors, stencil_addresses]))
        addresses = np.hstack([column.reshape(count, -1) for column in columns])
        counts = _Counts(layers, first_paste // layers, scene.patches.shape[1], pastes)
        images = None
        if scene.distortions.size:
            images = self.source_backend.upload(np.dstack([scene.addresses, scene.source_wh]))
        on_device = self.source_backend.upload(addresses)
        return SceneTables(table, on_device, counts, stencils, self._uploaded_extras(scene), images)

    def _uploaded_extras(self, scene: Scene) -> _Extras:
        form, distortions = self.spec.form, scene.distortions
        tables = [  # The distortions gain a column, which `measure_pivots` fills.
            np.pad(distortions, [(0, 0), (0, 1)]) if distortions.size else distortions,
            scene.colour_maps,
            scene.taps,
            form.mean_and_std(self.spec.channels) if form.is_normalised else np.empty(0),
        ]
        return _Extras(*map(self._uploaded_as_32_bits, tables))

    def _uploaded_as_32_bits(self, table: np.ndarray) -> torch.Tensor | None:
        if not table.size:
            return None
        return self.source_backend.upload(table.astype(f"{table.dtype.kind}4"))

    def _uploaded_stencils(
        self, stencils: np.ndarray, is_used: np.ndarray
    ) -> tuple[torch.Tensor | None, np.ndarray]:
        """Upload the stencils of a (B, K) mask, and return the address of each, or 0."""
        addresses = np.zeros(is_used.shape, np.int64)
        if not is_used.any():
            return None, addresses
        used = self.source_backend.upload(stencils[is_used])
        addresses[is_used] = used.data_ptr() + np.arange(len(used)) * stencils[0, 0].nbytes
        return used, addresses


def _layer_rows(matrices: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Give each of (B, L) layers its matrix, a blank cell, and its share of the (B, T) cells."""
    by_layer = (*matrices.shape[:2], -1)
    blanks = np.broadcast_to(_BLANK_CELL, (*matrices.shape[:2], len(_BLANK_CELL)))
    return np.dstack([matrices.reshape(by_layer), blanks, cells.reshape(by_layer)])
