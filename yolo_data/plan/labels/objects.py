"""The padded labels of planned samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index import Index
from yolo_data.index.ragged import positions_in_ragged
from yolo_data.layout.boxes import pixel_corners
from yolo_data.layout.padding import pad_boxes
from yolo_data.plan.cutout import is_hidden
from yolo_data.plan.labels.boxes import ALL_WHOLE, KeptBoxes, carry_boxes
from yolo_data.plan.labels.outlines import Outlines, Sources, carry_outlines
from yolo_data.plan.labels.pasting import blank_stencils, chosen_objects, cover, draw_stencils
from yolo_data.plan.labels.polygons import sides_of
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import NO_IMAGE, Samples

_TOUCHING = 1e-4  # In pixels. An outline that only touches the view has no more in it.
_NO_POINTS = np.empty((0, 2), np.float32)


class Labels(NamedTuple):
    rows: np.ndarray  # (B, max_bbox, 5) float32: class, cx, cy, w, h, as fractions of the output
    kept: KeptBoxes  # The real ones among those rows, in their order, with their rows of the Index
    outlines: Outlines | None  # Of the same, where the task or a paste needed them.
    cut: np.ndarray  # (B,) int64, the boxes that did not fit
    stencils: np.ndarray  # (B, K, H, pitch) uint8, a bit for each pixel in which a paste shows


def labels_for(samples: Samples, index: Index, recipe: Recipe) -> Labels:
    stencils = blank_stencils(len(samples), samples.paste_count, recipe.size)
    objects = kept_objects(samples, index, recipe, stencils)
    visible = objects.kept
    classes = index.box_rows[visible.source_rows, :1] + recipe.first_class
    rows = np.concatenate([classes, visible.boxes], axis=1)
    padded = pad_boxes(rows, visible.counts, recipe.max_bbox)
    kept, outlines = objects if padded.kept is None else objects.only(padded.kept)
    return Labels(padded.rows, kept, outlines, padded.cut, stencils)


def kept_objects(samples: Samples, index: Index, recipe: Recipe, stencils: np.ndarray) -> Objects:
    """Return all that would have a label, were there no limit to their number."""
    objects = visible_objects(samples, index, recipe, stencils)
    objects = _not_hidden(objects, samples, recipe)
    if recipe.iou_crop and samples.crops.size:
        objects = _centred_in_crops(objects, samples, index)
    return objects


def _not_hidden(objects: Objects, samples: Samples, recipe: Recipe) -> Objects:
    train, kept = recipe.augmentation, objects.kept
    if not (train and train.cutout):
        return objects
    large = samples.patches[:, np.greater(train.cutout_scales, train.cutout_scaled_treshold)]
    hidden = is_hidden(kept.boxes, large[kept.owners], recipe.size, train.cutout_obscured_pct)
    return objects.only(~hidden)


def _centred_in_crops(objects: Objects, samples: Samples, index: Index) -> Objects:
    kept = objects.kept
    centres, crops = index.box_rows[kept.source_rows, 1:3], samples.crops[kept.owners, kept.cells]
    return objects.only(((crops[:, :2] < centres) & (centres < crops[:, 2:])).all(axis=1))


class Objects(NamedTuple):
    kept: KeptBoxes
    outlines: Outlines | None = None  # For the same rows.

    def only(self, chosen: np.ndarray) -> Objects:
        return Objects(self.kept.only(chosen), self.outlines and self.outlines.only(chosen))


def has_tight_boxes(index: Index, recipe: Recipe) -> bool:
    """Say whether `dataset.tight_boxes` has an effect on the samples."""
    if index.tiling:
        return bool(index.follows_outline.any())
    return recipe.task not in ("segment", "obb") and _tightens_samples(index, recipe)


def visible_objects(
    samples: Samples, index: Index, recipe: Recipe, stencils: np.ndarray
) -> Objects:
    """Return the objects that pass the filter, and draw the pastes into blank `stencils`."""
    if recipe.task in ("segment", "obb"):
        kept, outlines = _from_outlines(_every_object(samples, index), samples, index, recipe)
    else:
        arguments = (index.box_rows, index.box_offsets, recipe.size, recipe.box_limits)
        shares = index.tiling.box_shares if index.tiling else ALL_WHOLE
        kept = carry_boxes(samples.placement, *arguments, shares)
        if _tightens_samples(index, recipe):
            kept = _tightened(kept, samples, index, recipe)
        if not samples.paste_count:
            return Objects(kept)
        outlines = _outlines_of(kept, samples, index, recipe)
        outlines.bounds[:, 0] = pixel_corners(kept.boxes.astype(np.float64), recipe.size)
    if not samples.paste_count:
        return Objects(kept, outlines)

    owners, layers = kept.owners, samples.pasted_layers(kept.cells)
    if recipe.cutmix:
        _draw_rectangles(samples, recipe, stencils)
    if recipe.copy_paste:
        is_chosen = chosen_objects(kept, layers, samples, index, recipe)
        for paste in range(bool(recipe.cutmix), samples.paste_count):
            own = is_chosen & (layers == paste + 1)
            draw_stencils(outlines.only(own), owners[own], paste, recipe.size.width, stencils)
    left = cover(outlines, owners, layers, recipe.size.width, stencils)
    outlines.shares[:] *= left
    is_whole = left == 1
    kept.boxes[~is_whole] = _as_boxes(outlines.bounds[~is_whole, 0], recipe)
    is_kept = is_whole | _passes(outlines, recipe)
    return Objects(kept, outlines).only(is_kept)


def _tightens_samples(index: Index, recipe: Recipe) -> bool:
    train = recipe.augmentation
    if not (recipe.tight_boxes and train and (train.slants or index.tiling)):
        return False
    return bool(index.follows_outline.any())


def _tightened(boxes: KeptBoxes, samples: Samples, index: Index, recipe: Recipe) -> KeptBoxes:
    """Carry by its outline each object whose box follows one. The others stay as in `boxes`."""
    every = _every_object(samples, index)
    outlined = every.only(index.follows_outline[every.source_rows])
    tight, _ = _from_outlines(outlined, samples, index, recipe)
    plain = boxes.only(~index.follows_outline[boxes.source_rows])
    owners = np.concatenate([tight.owners, plain.owners])
    all_boxes, rows, cells = map(np.concatenate, zip(tight[:3], plain[:3]))
    order = np.lexsort((rows, cells, owners))
    return KeptBoxes(all_boxes[order], rows[order], cells[order], tight.counts + plain.counts)


def _every_object(samples: Samples, index: Index) -> KeptBoxes:
    """List the objects of the samples' images. Their boxes have yet to be carried."""
    owners, cells = np.nonzero(samples.image_ids != NO_IMAGE)
    images = samples.image_ids[owners, cells]
    rows = positions_in_ragged(index.box_offsets, images)
    counts = index.box_offsets[images + 1] - index.box_offsets[images]
    per_sample = np.bincount(owners.repeat(counts), minlength=len(samples))
    return KeptBoxes(index.box_rows[rows, 1:], rows, cells.repeat(counts), per_sample)


def _from_outlines(
    every: KeptBoxes, samples: Samples, index: Index, recipe: Recipe
) -> tuple[KeptBoxes, Outlines]:
    rows = every.source_rows
    outlines = _outlines_of(every, samples, index, recipe)
    is_kept = _passes(outlines, recipe)
    if recipe.task == "segment" and (geometry := index.geometry):
        is_kept &= geometry.point_offsets[rows] < geometry.point_offsets[rows + 1]
    outlines = outlines.only(is_kept)
    return every.only(is_kept)._replace(boxes=_as_boxes(outlines.bounds[:, 0], recipe)), outlines


def _outlines_of(kept: KeptBoxes, samples: Samples, index: Index, recipe: Recipe) -> Outlines:
    rows, geometry = kept.source_rows, index.geometry
    rectangles = pixel_corners(index.box_rows[rows, 1:].astype(np.float64), (1, 1))
    runs, points = np.zeros((len(rows), 2), np.int64), _NO_POINTS
    if geometry and recipe.uses_shapes:
        runs, points = geometry.point_offsets[rows[:, None] + [0, 1]], geometry.points
    elif geometry and _tightens_samples(index, recipe):
        runs, points = geometry.point_offsets[rows[:, None] + [0, 1]], geometry.points
        runs[~index.follows_outline[rows]] = 0
    sources = Sources(kept.owners, np.ascontiguousarray(kept.cells), rectangles, runs, points)
    outlines = carry_outlines(samples.placement, sources, recipe.size, recipe.task == "obb")
    if index.tiling:
        outlines.shares[:] *= index.tiling.box_shares[rows]
    return outlines


def _draw_rectangles(samples: Samples, recipe: Recipe, stencils: np.ndarray) -> None:
    cell = samples.first_paste
    owners = np.flatnonzero(samples.image_ids[:, cell] != NO_IMAGE)
    corners, runs = samples.pastes[owners, 0, :4], np.zeros((len(owners), 2), np.int64)
    sources = Sources(owners, np.full(len(owners), cell), corners.copy(), runs, _NO_POINTS)
    outlines = carry_outlines(samples.placement, sources, recipe.size)
    draw_stencils(outlines, owners, 0, recipe.size.width, stencils)


def _passes(outlines: Outlines, recipe: Recipe) -> np.ndarray:
    min_side, max_aspect, min_visible = recipe.box_limits
    short, long = np.sort(sides_of(outlines.bounds[:, 0]), axis=1).T
    is_large = short > max(min_side, _TOUCHING)
    return np.asarray(is_large & (long / max_aspect < short) & (outlines.shares > min_visible))


def _as_boxes(corners: np.ndarray, recipe: Recipe) -> np.ndarray:
    near, far = np.hsplit((corners / np.tile(recipe.size, 2)).clip(0, 1), 2)
    return np.hstack([(near + far) / 2, far - near]).astype(np.float32)
