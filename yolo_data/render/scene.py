"""What the two renderers have in common: the Scene that they take, and their interface."""

from __future__ import annotations

from typing import Callable, NamedTuple, Protocol, Sequence

import numpy as np
import torch

from yolo_data.batch.spec import BatchSpec
from yolo_data.devices.backends import Backend
from yolo_data.plan import Recipe, Samples
from yolo_data.plan.labels.pasting import blank_stencils

# The plan's coordinates are continuous, but a renderer numbers pixels, which puts their centres on
# whole numbers. This file alone converts between the two.
_OUTPUT_FROM_PIXEL = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
_WIDEST_STEP = 1.5  # Source pixels from one tap to the next. Each tap blends two.
_MOST_TAPS = 64


class Scene(NamedTuple):
    """What a renderer needs to know of B samples, each of T cells in L layers (see Samples).

    A layer's pixel shows the cell whose window holds its canvas point. The first layers are mixed.
    The last K are pastes, which have one cell each and replace the pixels that their stencils mark.
    The result is recoloured, and the patches are painted over it. The colour map comes last.
    """

    canvas_from_pixel: np.ndarray  # (B, L, 3, 3) float64
    mix: np.ndarray  # (B,) float64, the second layer's share
    gains: np.ndarray  # (B, 3) float64, factors for hue, saturation and value
    patches: np.ndarray  # (B, P, 7) int64: x0, y0, x1, y1 in output pixels, red, green, blue
    windows: np.ndarray  # (B, T, 4) float64 x0, y0, x1, y1 on the canvas; zeros for no image
    source_from_canvas: np.ndarray  # (B, T, 4) float64: scale x, scale y, shift x, shift y
    source_wh: np.ndarray  # (B, T, 2) int64, of the decoded image
    addresses: np.ndarray  # (B, T) int64, of its first byte. It is (H, W, C), channels reversed.
    stencils: np.ndarray  # (B, K, H, pitch) uint8, a bit for each pixel, with the lowest bit first
    # Each field below has a second axis of length 0 in a recipe that does not use it.
    distortions: np.ndarray  # (B, 5) float64, for the images' pixels as they are sampled
    colour_maps: np.ndarray  # (B, 3, 3) float64, from RGB to RGB
    taps: np.ndarray  # (B, L, 2) int64. A pixel averages so many lookups across and down.

    def part(self, rows: slice) -> Scene:
        return Scene(*(table[rows] for table in self))


def scene_for(
    samples: Samples,
    source_wh: np.ndarray,
    addresses: np.ndarray,
    stencils: np.ndarray,
    smooths: bool,
) -> Scene:
    """Invert the plan's matrices, given the (B, T) sizes and addresses of the decoded images."""
    origin = samples.placed[..., :2]
    scale = source_wh / (samples.placed[..., 2:] - origin)
    matrices = _inverse(samples.output_from_canvas) @ _OUTPUT_FROM_PIXEL
    return Scene(
        canvas_from_pixel=matrices,
        mix=samples.mix,
        gains=samples.gains,
        patches=samples.patches,
        windows=np.where(samples.image_ids[..., None] >= 0, samples.windows, 0),
        source_from_canvas=np.concatenate([scale, -origin * scale - 0.5], axis=-1),
        source_wh=source_wh,
        addresses=addresses,
        stencils=stencils,
        distortions=samples.distortions,
        colour_maps=samples.colour_maps,
        taps=_taps(samples, scale) if smooths else np.empty((len(samples), 0, 2), np.int64),
    )


def blank_scene(recipe: Recipe) -> Scene:
    """Return one sample without any image, on which a renderer can be compiled."""
    blank, stencils = Samples.fillers(1, recipe), blank_stencils(1, recipe.paste_count, recipe.size)
    no_addresses = np.zeros_like(blank.image_ids)
    return scene_for(
        blank, np.ones((*no_addresses.shape, 2), int), no_addresses, stencils, recipe.smooths
    )


def _taps(samples: Samples, scale: np.ndarray) -> np.ndarray:
    """Count the taps that skip no pixel of a layer's most shrunken image."""
    layers, first_paste = samples.mixed_layers, samples.first_paste
    firsts = [*range(0, first_paste, first_paste // layers), *range(first_paste, scale.shape[1])]
    used_scale = np.where(samples.image_ids[..., None] >= 0, scale, 0)
    most = np.maximum.reduceat(used_scale, firsts, axis=1)
    # The warp turns each axis of the output towards some mix of the image's two.
    directions = np.abs(samples.output_from_canvas[..., :2, :2])
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    steps = np.linalg.norm(directions * most[..., None, :], axis=-1) / samples.zoom[..., None]
    return np.ceil(steps / _WIDEST_STEP - 1e-9).clip(1, _MOST_TAPS).astype(np.int64)


def _inverse(matrices: np.ndarray) -> np.ndarray:
    """Invert by cofactors, which keeps exact zeros exact and wakes no BLAS threads."""
    below, further = matrices[..., [1, 2, 0], :], matrices[..., [2, 0, 1], :]
    cofactors = (
        below[..., [1, 2, 0]] * further[..., [2, 0, 1]]
        - below[..., [2, 0, 1]] * further[..., [1, 2, 0]]
    )
    determinants = (matrices[..., 0, :] * cofactors[..., 0, :]).sum(axis=-1)
    return np.ascontiguousarray(cofactors.swapaxes(-1, -2) / determinants[..., None, None])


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

    def render_calls(
        self, scene: Scene, batches: Sequence[torch.Tensor]
    ) -> list[Callable[[], None]]:
        """Return calls that together render `scene` into `batches`. They may run at once."""
