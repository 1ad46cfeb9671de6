"""The plan of a run of samples, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.plan.recipe import Recipe

NO_IMAGE = -1
# In the order in which they apply: factors for brightness, contrast and saturation, a shift of the
# hue in turns, and contrast again. At most one of the two contrasts is in use.
NO_DISTORTION = np.array([1.0, 1.0, 1.0, 0.0, 1.0])
CHOICE_BITS = 53  # Of one draw. Each is the coin that decides on one of a donor's objects.


class Placement(NamedTuple):
    """The first fields of Samples, which say where each image lands in the output."""

    image_ids: np.ndarray
    placed: np.ndarray
    windows: np.ndarray
    output_from_canvas: np.ndarray
    zoom: np.ndarray


@dataclass(frozen=True, eq=False)
class Samples:
    """B samples of L layers each: one, or two for mixup. The layers share out T cells, in order.

    K further layers, of one cell each, are pasted over those: that of cutmix, and then those of
    copy-paste. T and L count them too.

    A layer's cells lie on a canvas, which is never drawn. Coordinates are continuous: pixel `i`
    covers `[i, i + 1)`. A rectangle is x0, y0, x1, y1.
    """

    image_ids: np.ndarray  # (B, T) int64, rows of the Index or NO_IMAGE. The first one leads.
    placed: np.ndarray  # (B, T, 4) float64, the whole image on its canvas
    windows: np.ndarray  # (B, T, 4) float64, the part of that which the canvas's edge leaves
    output_from_canvas: np.ndarray  # (B, L, 3, 3) float64
    zoom: np.ndarray  # (B, L) float64, the scale that was drawn for the warp
    mix: np.ndarray  # (B,) float64, the second layer's share of each pixel
    gains: np.ndarray  # (B, 3) float64, factors for hue, saturation and value
    patches: np.ndarray  # (B, P, 7) int64: a rectangle of the output, then red, green and blue
    pastes: np.ndarray  # (B, K, 5) float64: cutmix's rectangle of its image, and copy-paste's coins
    # Of the rest, each has a second axis of length 0 in a recipe that does not use it.
    crops: np.ndarray  # (B, T, 4) float64 fractions of the image. A box's centre must lie inside.
    distortions: np.ndarray  # (B, 5) float64, as `plan/augment.py` describes
    colour_maps: np.ndarray  # (B, 3, 3) float64, from RGB to RGB
    seeds: np.ndarray  # (B, 1) int64, for the user's hook

    @property
    def paste_count(self) -> int:
        return int(self.pastes.shape[1])

    @property
    def first_paste(self) -> int:
        """The first cell that is pasted. Those before it belong to the mixed layers."""
        return int(self.image_ids.shape[1]) - self.paste_count

    @property
    def mixed_layers(self) -> int:
        return int(self.zoom.shape[1]) - self.paste_count

    @property
    def placement(self) -> Placement:
        """All of its layers have as many cells. So with pastes, each cell is a layer."""
        whole = Placement(*(getattr(self, name) for name in Placement._fields))
        if not (pastes := self.paste_count):
            return whole
        repeats = [self.first_paste // self.mixed_layers] * self.mixed_layers + [1] * pastes
        warps, zoom = (table.repeat(repeats, axis=1) for table in whole[-2:])
        return whole._replace(output_from_canvas=warps, zoom=zoom)

    def pasted_layers(self, cells: np.ndarray) -> np.ndarray:
        """Return 0 for each cell that lies under the pastes, and k + 1 for paste k."""
        return np.asarray(np.maximum(cells - self.first_paste + 1, 0))

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, rows: slice) -> Samples:
        return Samples(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Samples]) -> Samples:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*map(np.concatenate, columns))

    @classmethod
    def fillers(cls, count: int, recipe: Recipe) -> Samples:
        cell_count, layer_count = recipe.cell_count, recipe.layer_count + recipe.paste_count
        placed = np.tile([0.0, 0.0, 1.0, 1.0], (count, cell_count, 1))
        return cls(
            image_ids=np.full((count, cell_count), NO_IMAGE, np.int64),
            placed=placed,
            windows=placed,
            output_from_canvas=np.tile(np.eye(3), (count, layer_count, 1, 1)),
            zoom=np.ones((count, layer_count)),
            mix=np.zeros(count),
            gains=np.ones((count, 3)),
            patches=np.zeros((count, len(recipe.patch_scales), 7), np.int64),
            pastes=np.zeros((count, recipe.paste_count, 5)),
            crops=placed[:, : cell_count * bool(recipe.iou_crop)],
            distortions=np.tile(NO_DISTORTION, (count, bool(recipe.photometric))),
            colour_maps=np.tile(np.eye(3), (count, recipe.maps_colours, 1)),
            seeds=np.zeros((count, int(recipe.has_hook)), np.int64),
        )

    def without(self, is_lost: np.ndarray) -> Samples:
        """Blank the cells of a (B, T) mask. Everything else stays where it is."""
        return replace(self, image_ids=np.where(is_lost, NO_IMAGE, self.image_ids))

    def is_out_of_view(self, output_wh: tuple[int, int]) -> np.ndarray:
        """Return a (B, T) mask of the cells that lie wholly past one edge of the output."""
        warps = self.placement.output_from_canvas
        matrices = warps.repeat(self.image_ids.shape[1] // warps.shape[1], axis=1)[:, :, None]
        corners = self.windows[..., [[0, 1], [2, 1], [0, 3], [2, 3]]]  # (B, T, 4, 2)
        warped = (matrices[..., :2] * corners[..., None, :]).sum(axis=-1) + matrices[..., 2]
        # Before the division by depth, so that it holds for corners behind the viewer too.
        points, limits = warped[..., :2], warped[..., 2:] * output_wh
        return np.asarray(((points < 0).all(axis=2) | (points > limits).all(axis=2)).any(axis=-1))
