"""The field that a task adds to a batch: masks, keypoints or oriented boxes."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np

from yolo_data.devices import jit
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.layout.boxes import cxcywh_from_xyxy
from yolo_data.layout.padding import Scattered, pad_rows, positions_in_groups
from yolo_data.plan.labels.objects import Labels
from yolo_data.plan.labels.outlines import is_cut, projected, view_of
from yolo_data.plan.labels.pasting import shows
from yolo_data.plan.labels.polygons import pixel_count, spans_of
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples
from yolo_data.support.wording import quoted


def target_for(
    samples: Samples, labels: Labels, index: Index, recipe: Recipe
) -> np.ndarray | Scattered:
    if recipe.task == "segment":
        return _masks(samples, labels, recipe)
    if recipe.task == "pose":
        rows = _keypoints(samples, labels, index, recipe)
    else:
        assert labels.outlines
        rows = _oriented_boxes(labels.outlines.angles[:, 1], labels.outlines.bounds[:, 1])
    return pad_rows(rows, labels.kept.counts, recipe.max_bbox).rows


def flip_idx_for(index: Index, recipe: Recipe) -> tuple[int, ...]:
    """Return each keypoint's partner in a mirror image, or nothing if no pose is ever mirrored."""
    train, geometry = recipe.augmentation, index.geometry
    mirrors = train and (train.fliplr or train.flipud or recipe.mirror_count)
    if recipe.task != "pose" or not (mirrors and geometry):
        return ()
    count = len(geometry.skeleton.names)
    given: Sequence[float] = recipe.flip_idx or geometry.skeleton.flip_idx or ()
    if count == 1 and not given:
        return (0,)
    if count and not given:
        raise DataError(
            f"A flip turns left keypoints into right ones, but {index.origin} does not say which "
            "they are. Add flip_idx to its data.yaml or set dataset.flip_idx, as in [0, 2, 1], or "
            "set dataset.train.fliplr and dataset.train.flipud to 0."
        )
    if count and sorted(given) != list(range(count)):
        origin = "dataset.flip_idx" if recipe.flip_idx else f"The flip_idx of {index.origin}"
        raise DataError(
            f"{origin} must hold each whole number from 0 to {count - 1} once, not "
            f"{quoted(list(given))}."
        )
    return tuple(map(int, given[:count]))


def _masks(samples: Samples, labels: Labels, recipe: Recipe) -> np.ndarray | Scattered:
    assert labels.outlines
    kept, ratio = labels.kept, recipe.mask_ratio
    owners, rows = kept.owners, positions_in_groups(kept.counts)
    outlines = (labels.outlines.ring_ranges, labels.outlines.rings)
    layers = samples.pasted_layers(kept.cells)
    paint = partial(
        _paint_masks, *outlines, owners, layers, labels.stencils, ratio, recipe.mask_margin
    )
    shape = (recipe.size.height // ratio, recipe.size.width // ratio)
    if recipe.mask_layout == "overlap":
        maps = np.zeros((len(samples), *shape), np.int16)
        paint(owners, rows + 1, maps)
        return maps
    planes = np.zeros((len(owners), *shape), np.uint8)
    paint(np.arange(len(owners)), np.ones_like(owners), planes)
    return Scattered(planes, owners * recipe.max_bbox + rows, (len(samples), recipe.max_bbox))


def _keypoints(samples: Samples, labels: Labels, index: Index, recipe: Recipe) -> np.ndarray:
    kept, placement = labels.kept, samples.placement
    if not index.geometry:  # The one image of `test_inference`.
        return np.zeros((len(kept.cells), 0, 3), np.float32)
    return _carry_keypoints(
        placement.placed,
        placement.windows,
        placement.output_from_canvas,
        kept.owners,
        np.ascontiguousarray(kept.cells),
        samples.pasted_layers(kept.cells),
        labels.stencils,
        (recipe.size[0], recipe.size[1]),
        np.array(recipe.flip_idx, np.int64),
        index.geometry.keypoints[kept.source_rows],
    )


def _oriented_boxes(angles: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Turn (n,) directions and their (n, 4) Extents into the rows of a batch's `oriented`."""
    along, across, length, breadth = cxcywh_from_xyxy(bounds).T
    cos, sin = np.cos(angles), np.sin(angles)
    centre = along * cos - across * sin, along * sin + across * cos
    sides = np.maximum(length, breadth), np.minimum(length, breadth)
    long_side_angles = np.where(breadth > length, angles + np.pi / 2, angles)
    wrapped = (long_side_angles + np.pi / 4) % np.pi - np.pi / 4
    # As float32, the ends of the range would round to just outside it.
    wrapped = wrapped.clip(-np.pi / 4 + 1e-7, 3 * np.pi / 4 - 3e-7)
    return np.column_stack([*centre, *sides, wrapped]).astype(np.float32)


@jit.compiled
def _paint_masks(
    ring_ranges: np.ndarray,
    rings: np.ndarray,
    owners: np.ndarray,
    layers: np.ndarray,
    stencils: np.ndarray,
    ratio: int,
    margin: float,
    planes: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Paint each object's value into its plane of (n, h, w) `out`, the largest first."""
    height, width = out.shape[1:]
    spans = [
        _grown(rings[ends[0] : ends[1]], margin, float(ratio), width, height)
        for ends in ring_ranges
    ]
    order = np.empty(len(ring_ranges), np.int64)
    for row in range(len(ring_ranges)):
        order[row] = (planes[row] << 40) - pixel_count(spans[row])
    for row in np.argsort(order, kind="mergesort"):
        object_spans, plane, sample_stencils = spans[row], out[planes[row]], stencils[owners[row]]
        layer, value = layers[row], values[row]
        for i in range(len(object_spans)):
            y, x0, x1 = object_spans[i, 0], object_spans[i, 1], object_spans[i, 2]
            if not len(sample_stencils):
                plane[y, x0:x1] = value
                continue
            for x in range(x0, x1):
                if shows(sample_stencils, layer, y * ratio + ratio // 2, x * ratio + ratio // 2):
                    plane[y, x] = value


@jit.compiled
def _grown(
    rings: np.ndarray, margin: float, pixel_side: float, width: int, height: int
) -> np.ndarray:
    """Return the spans of an outline, and of its copies that lie `margin` to each side."""
    spans = spans_of(rings, pixel_side, width, height)
    if not margin:
        return spans
    for side in range(4):
        moved = rings.copy()
        moved[:, side // 2] += margin if side % 2 else -margin
        spans = np.concatenate((spans, spans_of(moved, pixel_side, width, height)))
    return spans


@jit.compiled
def _carry_keypoints(
    placed: np.ndarray,
    windows: np.ndarray,
    output_from_canvas: np.ndarray,
    owners: np.ndarray,
    cells: np.ndarray,
    layers: np.ndarray,
    stencils: np.ndarray,
    size: tuple[int, int],
    flip_idx: np.ndarray,
    keypoints: np.ndarray,
) -> np.ndarray:
    """Map (M, K, 3) keypoints. One that leaves its cell or the output, or is covered, is zeros."""
    cells_per_layer = placed.shape[1] // output_from_canvas.shape[1]
    carried, point = np.zeros(keypoints.shape, np.float32), np.empty((1, 2))
    for row in range(len(owners)):
        sample, cell = owners[row], cells[row]
        warp = output_from_canvas[sample, cell // cells_per_layer]
        matrix, planes = view_of(placed[sample, cell], windows[sample, cell], warp, size)
        is_mirrored = len(flip_idx) > 0 and _determinant(matrix) < 0
        for number in range(keypoints.shape[1]):
            source = keypoints[row, flip_idx[number] if is_mirrored else number]
            point[0, 0], point[0, 1] = source[0], source[1]
            if not source[2] or is_cut(point, planes):
                continue
            x, y = projected(point, matrix)[0]
            x, y = min(max(x, 0.0), size[0]), min(max(y, 0.0), size[1])
            if _shows_near(stencils[sample], layers[row], x, y, size):
                target = carried[row, number]
                target[0], target[1], target[2] = x / size[0], y / size[1], source[2]
    return carried


@jit.inlined
def _shows_near(
    stencils: np.ndarray, layer: int, x: float, y: float, size: tuple[int, int]
) -> bool:
    """Say whether a layer shows in any of four pixels, since a keypoint may lie on an edge."""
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
