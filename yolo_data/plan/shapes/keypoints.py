"""Carrying keypoints from their images to the output, and swapping them in a mirror image."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.devices import jit
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.shapes.clipping import is_cut, projected, view_of
from yolo_data.plan.shapes.stencils import shows
from yolo_data.support.wording import quoted


def flip_idx_for(index: Index, recipe: Recipe) -> tuple[int, ...]:
    """Return the list that the recipe will use, which is empty if it mirrors no pose."""
    train, geometry = recipe.augmentation, index.geometry
    mirrors = train and (train.fliplr or train.flipud or recipe.mirror_count)
    if recipe.task != "pose" or not (mirrors and geometry):
        return ()
    count = len(geometry.skeleton.names)
    given: Sequence[float] = recipe.flip_idx or geometry.skeleton.flip_idx or [0] * (count == 1)
    if count and not given:
        raise DataError(
            f"A flip turns left keypoints into right ones, but {index.origin} does not say which "
            "they are. Add flip_idx to its data.yaml or set dataset.flip_idx, as in [0, 2, 1], or "
            "set dataset.train.fliplr and dataset.train.flipud to 0."
        )
    if count and sorted(given) != list(range(count)):
        raise DataError(
            f"{'dataset.flip_idx' if recipe.flip_idx else f'The flip_idx of {index.origin}'} must "
            f"hold each whole number from 0 to {count - 1} once, not {quoted(list(given))}."
        )
    return tuple(map(int, given[:count]))


@jit.compiled
def carry_keypoints(
    placed: np.ndarray,
    windows: np.ndarray,
    output_from_canvas: np.ndarray,
    owners: np.ndarray,
    tiles: np.ndarray,
    layers: np.ndarray,
    stencils: np.ndarray,
    size: tuple[int, int],
    flip_idx: np.ndarray,
    keypoints: np.ndarray,
) -> np.ndarray:
    """Map (M, K, 3) keypoints. One that leaves its tile or the output, or is covered, is zeros."""
    tiles_per_layer = placed.shape[1] // output_from_canvas.shape[1]
    carried, point = np.zeros(keypoints.shape, np.float32), np.empty((1, 2))
    for row in range(len(owners)):
        sample, tile = owners[row], tiles[row]
        warp = output_from_canvas[sample, tile // tiles_per_layer]
        matrix, planes = view_of(placed[sample, tile], windows[sample, tile], warp, size)
        is_mirrored = len(flip_idx) > 0 and _determinant(matrix) < 0
        for number in range(keypoints.shape[1]):
            source = keypoints[row, flip_idx[number] if is_mirrored else number]
            point[0, 0], point[0, 1] = source[0], source[1]
            if not source[2] or is_cut(point, planes):
                continue
            x, y = projected(point, matrix)[0]
            x, y = min(max(x, 0.0), size[0]), min(max(y, 0.0), size[1])
            if _shows_near(stencils[sample], layers[row], x, y, size):
                own = carried[row, number]
                own[0], own[1], own[2] = x / size[0], y / size[1], source[2]
    return carried


@jit.inlined
def _shows_near(
    stencils: np.ndarray, layer: int, x: float, y: float, size: tuple[int, int]
) -> bool:
    """Any of the four nearest pixels will do, since a keypoint may lie on its object's edge."""
    is_shown = False
    for line in (max(int(y - 0.5), 0), min(int(y + 0.5), size[1] - 1)):
        for column in (max(int(x - 0.5), 0), min(int(x + 0.5), size[0] - 1)):
            is_shown |= shows(stencils, layer, line, column)
    return is_shown


@jit.inlined
def _determinant(matrix: np.ndarray) -> float:
    total = 0.0
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        total += matrix[0, i] * (matrix[1, j] * matrix[2, k] - matrix[1, k] * matrix[2, j])
    return total
