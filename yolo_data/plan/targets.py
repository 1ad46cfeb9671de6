"""The field that a task adds to a batch, for the rows that its labels have kept."""

from __future__ import annotations

import numpy as np

from yolo_data.index import Index
from yolo_data.layout.padding import Scattered, pad_rows, places_in_samples
from yolo_data.plan.labels import Labels
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import Samples
from yolo_data.plan.shapes.frames import oriented_boxes
from yolo_data.plan.shapes.keypoints import carry_keypoints
from yolo_data.plan.shapes.masks import paint_masks


def target_for(
    samples: Samples, labels: Labels, index: Index, recipe: Recipe
) -> np.ndarray | Scattered:
    if recipe.task == "segment":
        return _masks(samples, labels, recipe)
    if recipe.task == "pose":
        rows = _keypoints(samples, labels, index, recipe)
    else:
        assert labels.outlines
        rows = oriented_boxes(labels.outlines.angles[:, 1], labels.outlines.bounds[:, 1])
    return pad_rows(rows, labels.kept.counts, recipe.max_bbox).rows


def _masks(samples: Samples, labels: Labels, recipe: Recipe) -> np.ndarray | Scattered:
    assert labels.outlines
    kept, ratio = labels.kept, recipe.mask_ratio
    owners, numbers = kept.owners, places_in_samples(kept.counts)
    objects = (labels.outlines.runs, labels.outlines.rings, owners)
    scene = (
        *objects,
        samples.pasted_layers(kept.tiles),
        labels.stencils,
        ratio,
        recipe.mask_margin,
    )
    shape = (recipe.size.height // ratio, recipe.size.width // ratio)
    if recipe.mask_layout == "overlap":
        maps = np.zeros((len(samples), *shape), np.int16)
        paint_masks(*scene, owners, numbers + 1, maps)
        return maps
    planes = np.zeros((len(owners), *shape), np.uint8)
    paint_masks(*scene, np.arange(len(owners)), np.ones_like(owners), planes)
    return Scattered(planes, owners * recipe.max_bbox + numbers, (len(samples), recipe.max_bbox))


def _keypoints(samples: Samples, labels: Labels, index: Index, recipe: Recipe) -> np.ndarray:
    kept, (_, placed, windows, warps, _) = labels.kept, samples.placement
    if not index.geometry:  # The one image of `test_inference`.
        return np.zeros((len(kept.tiles), 0, 3), np.float32)
    return carry_keypoints(
        placed,
        windows,
        warps,
        kept.owners,
        np.ascontiguousarray(kept.tiles),
        samples.pasted_layers(kept.tiles),
        labels.stencils,
        (recipe.size[0], recipe.size[1]),
        np.array(recipe.flip_idx, np.int64),
        index.geometry.keypoints[kept.source_rows],
    )
