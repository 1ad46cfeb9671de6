"""The plan of consecutive samples, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Sequence

import numpy as np

from yolo_data.plan.recipe import Recipe

NO_IMAGE = -1
# A photometric distortion, in the order of its steps: factors for brightness, contrast and
# saturation, a shift of the hue in turns, and contrast again. At most one contrast is in use.
NO_DISTORTION = np.array([1.0, 1.0, 1.0, 0.0, 1.0])
CHOICE_BITS = 53  # The bits of one random number. Each decides whether copy-paste takes an object.


class Placement(NamedTuple):
    """The fields of Samples that say where each image lands, with equally many cells per layer."""

    image_ids: np.ndarray
    placed: np.ndarray
    windows: np.ndarray
    output_from_canvas: np.ndarray
    zoom: np.ndarray


@dataclass(frozen=True, eq=False)
class Samples:
    """B samples, each made of T cells in L layers.

    A cell is one image within a sample, such as a quarter of a mosaic. A layer is one or four cells
    on a canvas, and a matrix from that canvas to the output. The canvas is never rendered.

    The mixed layers come first: one, or two for mixup. The last K layers have one cell each, and
    are pasted over those: first for cutmix, and then for copy-paste.

    Coordinates are continuous: pixel `i` covers `[i, i + 1)`. A rectangle is x0, y0, x1, y1.
    """

    image_ids: np.ndarray  # (B, T) int64, rows of the Index or NO_IMAGE. The first one leads.
    placed: np.ndarray  # (B, T, 4) float64, the whole image's rectangle on its canvas
    windows: np.ndarray  # (B, T, 4) float64, the part of `placed` within the canvas and any crop
    output_from_canvas: np.ndarray  # (B, L, 3, 3) float64
    zoom: np.ndarray  # (B, L) float64, the warp's random scale
    mix: np.ndarray  # (B,) float64, the second layer's share of each pixel
    gains: np.ndarray  # (B, 3) float64, factors for hue, saturation and value
    patches: np.ndarray  # (B, P, 7) int64: a rectangle of the output, then red, green and blue
    pastes: np.ndarray  # (B, K, 5) float64: cutmix's rectangle, then copy-paste's CHOICE_BITS
    # Each field below has a second axis of length 0 in a recipe that does not use it.
    crops: np.ndarray  # (B, T, 4) float64 fractions of the image. A box's centre must lie inside.
    distortions: np.ndarray  # (B, 5) float64, laid out as NO_DISTORTION is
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
        """Where the images land. If there are pastes, each cell gets a layer to itself."""
        warps, zoom = self.output_from_canvas, self.zoom
        if self.paste_count:
            cells_per_layer = self.first_paste // self.mixed_layers
            repeats = [cells_per_layer] * self.mixed_layers + [1] * self.paste_count
            warps, zoom = warps.repeat(repeats, axis=1), zoom.repeat(repeats, axis=1)
        return Placement(self.image_ids, self.placed, self.windows, warps, zoom)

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
        """Return samples without any image, such as those that complete a last batch."""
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
            crops=placed if recipe.iou_crop else placed[:, :0],
            distortions=np.tile(NO_DISTORTION, (count, 1 if recipe.photometric else 0)),
            colour_maps=np.tile(np.eye(3), (count, 1 if recipe.maps_colours else 0, 1)),
            seeds=np.zeros((count, 1 if recipe.has_hook else 0), np.int64),
        )

    def without(self, is_lost: np.ndarray) -> Samples:
        """Blank the cells of a (B, T) mask. The other cells do not move."""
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
