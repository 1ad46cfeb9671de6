"""Which objects each sample keeps, after the box filter, pastes, cutout and crops."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index import Index
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.layout.boxes import cxcywh_from_xyxy, pixel_corners, xyxy_from_cxcywh
from yolo_data.layout.padding import pad_boxes
from yolo_data.plan.augment import is_hidden
from yolo_data.plan.labels.boxes import ALL_WHOLE, KeptBoxes, carry_boxes, passes_filter
from yolo_data.plan.labels.outlines import Outlines, Sources, carry_outlines
from yolo_data.plan.labels.pasting import (
    blank_stencils,
    chosen_objects,
    cover_objects,
    fill_stencils,
)
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import NO_IMAGE, Samples

_TOUCHING = 1e-4  # In pixels. An outline that is thinner within the view only touches its edge.
_NO_POINTS = np.empty((0, 2), np.float32)
_TASKS_WITH_OUTLINES = ("segment", "obb")


class Labels(NamedTuple):
    rows: np.ndarray  # (B, max_bbox, 5) float32: class, cx, cy, w, h, as fractions of the output
    kept: KeptBoxes  # The real ones among those rows, in their order, with their rows of the Index
    outlines: Outlines | None  # Those of the kept boxes, where the task or a paste needed them.
    cut: np.ndarray  # (B,) int64, the boxes that did not fit
    stencils: np.ndarray  # (B, K, H, pitch) uint8, a bit for each pixel in which a paste shows


class Objects(NamedTuple):
    kept: KeptBoxes
    outlines: Outlines | None = None  # For the same rows.

    def only(self, chosen: np.ndarray) -> Objects:
        return Objects(self.kept.only(chosen), self.outlines and self.outlines.only(chosen))


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Labels:
    """Return the padded labels of planned samples."""
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    objects = kept_objects(samples, index, recipe, stencils)
    classes = index.box_rows[objects.kept.source_rows, :1] + recipe.first_class
    rows = np.concatenate([classes, objects.kept.boxes], axis=1)
    padded = pad_boxes(rows, objects.kept.counts, recipe.max_bbox)
    if padded.kept is not None:
        objects = objects.only(padded.kept)
    return Labels(padded.rows, objects.kept, objects.outlines, padded.cut, stencils)


def kept_objects(samples: Samples, index: Index, recipe: Recipe, stencils: np.ndarray) -> Objects:
    """Return the objects that get a label, however many. Fill in the pastes' blank `stencils`."""
    if recipe.task in _TASKS_WITH_OUTLINES:
        objects = _carried_by_outline(_every_object(samples, index), samples, index, recipe)
    else:
        objects = Objects(_carried_boxes(samples, index, recipe))
    if samples.paste_count:
        objects = _after_pasting(objects, samples, index, recipe, stencils)

    train = recipe.augmentation
    if train and train.cutout:
        is_large = np.greater(train.cutout_scales, train.cutout_scaled_treshold)
        boxes, patches = objects.kept.boxes, samples.patches[:, is_large][objects.kept.owners]
        objects = objects.only(~is_hidden(boxes, patches, recipe.size, train.cutout_obscured_pct))
    if recipe.iou_crop and samples.crops.size:
        centres = index.box_rows[objects.kept.source_rows, 1:3]
        crops = samples.crops[objects.kept.owners, objects.kept.cells]
        objects = objects.only(((crops[:, :2] < centres) & (centres < crops[:, 2:])).all(axis=1))
    return objects


def has_tight_boxes(index: Index, recipe: Recipe) -> bool:
    """Say whether `dataset.tight_boxes` has an effect on the samples."""
    if index.tiling:
        return bool(index.follows_outline.any())
    return recipe.task not in _TASKS_WITH_OUTLINES and _fits_boxes_to_outlines(index, recipe)


def _fits_boxes_to_outlines(index: Index, recipe: Recipe) -> bool:
    train = recipe.augmentation
    if not (recipe.tight_boxes and train and (train.slants or index.tiling)):
        return False
    return bool(index.follows_outline.any())


def _carried_boxes(samples: Samples, index: Index, recipe: Recipe) -> KeptBoxes:
    """Carry each box by its corners or, where boxes are to be tight, by its object's outline."""
    shares = index.tiling.box_shares if index.tiling else ALL_WHOLE
    kept = carry_boxes(
        samples.placement, index.box_rows, index.box_offsets, recipe.size, recipe.box_limits, shares
    )
    if not _fits_boxes_to_outlines(index, recipe):
        return kept
    every = _every_object(samples, index)
    outlined = every.only(index.follows_outline[every.source_rows])
    tight = _carried_by_outline(outlined, samples, index, recipe).kept
    plain = kept.only(~index.follows_outline[kept.source_rows])
    boxes = np.concatenate([tight.boxes, plain.boxes])
    rows = np.concatenate([tight.source_rows, plain.source_rows])
    cells = np.concatenate([tight.cells, plain.cells])
    order = np.lexsort((rows, cells, np.concatenate([tight.owners, plain.owners])))
    return KeptBoxes(boxes[order], rows[order], cells[order], tight.counts + plain.counts)


def _every_object(samples: Samples, index: Index) -> KeptBoxes:
    """List the objects of the samples' images. Their boxes have yet to be carried."""
    owners, cells = np.nonzero(samples.image_ids != NO_IMAGE)
    images = samples.image_ids[owners, cells]
    rows = positions_in_ragged(index.box_offsets, images)
    counts = index.box_offsets[images + 1] - index.box_offsets[images]
    per_sample = np.bincount(owners.repeat(counts), minlength=len(samples))
    return KeptBoxes(index.box_rows[rows, 1:], rows, cells.repeat(counts), per_sample)


def _carried_by_outline(
    candidates: KeptBoxes, samples: Samples, index: Index, recipe: Recipe
) -> Objects:
    """Carry and filter outlines, and give each the box around its part in view."""
    rows = candidates.source_rows
    outlines = _outlines_of(candidates, samples, index, recipe)
    is_kept = _outlines_pass(outlines, recipe)
    if recipe.task == "segment" and (geometry := index.geometry):
        is_kept &= geometry.point_offsets[rows] < geometry.point_offsets[rows + 1]
    outlines = outlines.only(is_kept)
    boxes = _as_boxes(outlines.bounds[:, 0], recipe)
    return Objects(candidates.only(is_kept)._replace(boxes=boxes), outlines)


def _outlines_of(kept: KeptBoxes, samples: Samples, index: Index, recipe: Recipe) -> Outlines:
    rows, geometry = kept.source_rows, index.geometry
    rectangles = xyxy_from_cxcywh(index.box_rows[rows, 1:].astype(np.float64))
    ranges, points = np.zeros((len(rows), 2), np.int64), _NO_POINTS
    if geometry and (recipe.uses_shapes or _fits_boxes_to_outlines(index, recipe)):
        ranges, points = geometry.point_offsets[rows[:, None] + [0, 1]], geometry.points
        if not recipe.uses_shapes:
            ranges[~index.follows_outline[rows]] = 0
    sources = Sources(kept.owners, np.ascontiguousarray(kept.cells), rectangles, ranges, points)
    outlines = carry_outlines(samples.placement, sources, recipe.size, recipe.task == "obb")
    if index.tiling:
        outlines.shares[:] *= index.tiling.box_shares[rows]
    return outlines


def _after_pasting(
    objects: Objects, samples: Samples, index: Index, recipe: Recipe, stencils: np.ndarray
) -> Objects:
    """Fill in the stencils. Then shrink each object to its part that shows, and filter again."""
    kept, outlines = objects
    if outlines is None:
        outlines = _outlines_of(kept, samples, index, recipe)
        outlines.bounds[:, 0] = pixel_corners(kept.boxes, recipe.size)
    owners, layers, width = kept.owners, samples.pasted_layers(kept.cells), recipe.size.width
    if recipe.cutmix:
        _fill_cutmix_stencils(samples, recipe, stencils)
    if recipe.copy_paste:
        is_chosen = chosen_objects(kept, layers, samples, index, recipe)
        for paste in range(1 if recipe.cutmix else 0, samples.paste_count):
            is_pasted = is_chosen & (layers == paste + 1)
            ring_ranges = outlines.ring_ranges[is_pasted]
            fill_stencils(ring_ranges, outlines.rings, owners[is_pasted], paste, width, stencils)
    shown_shares = cover_objects(outlines, owners, layers, width, stencils)
    outlines.shares[:] *= shown_shares
    is_whole = shown_shares == 1
    kept.boxes[~is_whole] = _as_boxes(outlines.bounds[~is_whole, 0], recipe)
    return Objects(kept, outlines).only(is_whole | _outlines_pass(outlines, recipe))


def _fill_cutmix_stencils(samples: Samples, recipe: Recipe, stencils: np.ndarray) -> None:
    cell = samples.first_paste
    owners = np.flatnonzero(samples.image_ids[:, cell] != NO_IMAGE)
    corners, no_ranges = samples.pastes[owners, 0, :4].copy(), np.zeros((len(owners), 2), np.int64)
    sources = Sources(owners, np.full(len(owners), cell), corners, no_ranges, _NO_POINTS)
    outlines = carry_outlines(samples.placement, sources, recipe.size)
    fill_stencils(outlines.ring_ranges, outlines.rings, owners, 0, recipe.size.width, stencils)


def _outlines_pass(outlines: Outlines, recipe: Recipe) -> np.ndarray:
    limits, corners = recipe.box_limits, outlines.bounds[:, 0]
    short, long = np.sort(corners[:, 2:] - corners[:, :2], axis=1).T
    # Divide by the largest aspect here. It may be infinite, and a side may be 0.
    bounds = (max(limits.min_side, _TOUCHING), 1.0, limits.min_visible)
    return np.asarray(passes_filter(short, long / limits.max_aspect, outlines.shares, 1.0, bounds))


def _as_boxes(corners: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Turn corners in pixels into float32 centres and sizes, as fractions of the output."""
    return cxcywh_from_xyxy((corners / np.tile(recipe.size, 2)).clip(0, 1)).astype(np.float32)
