"""The plan of a run of samples: where each image lies, and how the whole is warped."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Sequence

import numpy as np

from yolo_data.letterbox import centred_xy, fitted_wh
from yolo_data.plan.draws import Draws, Stream
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.warp import random_warps

NO_IMAGE = -1
# Top left, top right, bottom left, bottom right: whether a tile lies before the centre, in x and y.
_IS_BEFORE_CENTRE = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])


@dataclass(frozen=True, eq=False)
class Samples:
    """B samples of T tiles each. Tiles lie on a canvas, which is never drawn.

    Coordinates are continuous: pixel `i` covers `[i, i + 1)`. A rectangle is x0, y0, x1, y1.
    """

    image_ids: np.ndarray  # (B, T) int64, rows of the Index or NO_IMAGE. The first one leads.
    placed: np.ndarray  # (B, T, 4) float64, the whole image on the canvas
    windows: np.ndarray  # (B, T, 4) float64, the part of that which the canvas's edge leaves
    output_from_canvas: np.ndarray  # (B, 3, 3) float64
    zoom: np.ndarray  # (B,) float64, the scale that was drawn for the warp
    gains: np.ndarray  # (B, 3) float64, factors for hue, saturation and value

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, rows: slice) -> Samples:
        return Samples(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Samples]) -> Samples:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*map(np.concatenate, columns))

    @classmethod
    def fillers(cls, count: int, tile_count: int) -> Samples:
        placed = np.tile([0.0, 0.0, 1.0, 1.0], (count, tile_count, 1))
        return _unwarped(np.full((count, tile_count), NO_IMAGE, np.int64), placed, placed)

    def without(self, is_lost: np.ndarray) -> Samples:
        """Blank the tiles of a (B, T) mask. Everything else stays where it is."""
        return replace(self, image_ids=np.where(is_lost, NO_IMAGE, self.image_ids))


def plan_samples(
    image_ids: np.ndarray, image_wh: np.ndarray, recipe: Recipe, draws: Draws
) -> Samples:
    """Plan one sample for each row of (B, T) `image_ids`, given all images' (N, 2) sizes."""
    count, size, strengths = len(image_ids), recipe.image_size, recipe.augmentation
    tile_wh = fitted_wh(image_wh[image_ids], size).astype(np.float64)
    if strengths and recipe.mosaic:
        canvas_size = 2 * size
        jitter = draws.symmetric(Stream.MOSAIC_CENTRE, count, 1, 2) * strengths.mosaic_jitter
        corners = np.round(size * (1 + jitter)) - tile_wh * _IS_BEFORE_CENTRE
    else:
        canvas_size = size
        corners = centred_xy(tile_wh, size)
    placed = np.concatenate([corners, corners + tile_wh], axis=-1)
    samples = _unwarped(image_ids, placed, placed.clip(0, canvas_size))
    if strengths:
        matrices, zoom = random_warps(count, canvas_size, size, strengths, draws)
        samples = replace(samples, output_from_canvas=matrices, zoom=zoom)
    if strengths and recipe.color:
        reach = [strengths.hsv_h_gain, strengths.hsv_s_gain, strengths.hsv_v_gain]
        samples = replace(samples, gains=1 + draws.symmetric(Stream.COLOUR, count, 3) * reach)
    return samples


def _unwarped(image_ids: np.ndarray, placed: np.ndarray, windows: np.ndarray) -> Samples:
    count = len(image_ids)
    identities = np.tile(np.eye(3), (count, 1, 1))
    return Samples(image_ids, placed, windows, identities, np.ones(count), np.ones((count, 3)))
