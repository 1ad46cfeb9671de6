"""Which objects a sample shows, where their outlines or pastes have a say in that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index import Index
from yolo_data.index.ragged import places_in_runs
from yolo_data.plan.box_kernel import ALL_WHOLE, KeptBoxes, carry_boxes
from yolo_data.plan.corners import pixel_corners
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import NO_IMAGE, Samples
from yolo_data.plan.shapes.frames import sides_of
from yolo_data.plan.shapes.outlines import Outlines, Sources, carry_outlines
from yolo_data.plan.shapes.pasting import chosen_objects
from yolo_data.plan.shapes.stencils import cover, draw_stencils

_TOUCHING = 1e-4  # In pixels. An outline that only touches the view has no more in it.
_NO_POINTS = np.empty((0, 2), np.float32)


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

    owners, layers = kept.owners, samples.pasted_layers(kept.tiles)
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
    all_boxes, rows, tiles = map(np.concatenate, zip(tight[:3], plain[:3]))
    order = np.lexsort((rows, tiles, owners))
    return KeptBoxes(all_boxes[order], rows[order], tiles[order], tight.counts + plain.counts)


def _every_object(samples: Samples, index: Index) -> KeptBoxes:
    """List the objects of the samples' images. Their boxes have yet to be carried."""
    owners, tiles = np.nonzero(samples.image_ids != NO_IMAGE)
    images = samples.image_ids[owners, tiles]
    rows = places_in_runs(index.box_offsets, images)
    counts = index.box_offsets[images + 1] - index.box_offsets[images]
    per_sample = np.bincount(owners.repeat(counts), minlength=len(samples))
    return KeptBoxes(index.box_rows[rows, 1:], rows, tiles.repeat(counts), per_sample)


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
    sources = Sources(kept.owners, np.ascontiguousarray(kept.tiles), rectangles, runs, points)
    outlines = carry_outlines(samples.placement, sources, recipe.size, recipe.task == "obb")
    if index.tiling:
        outlines.shares[:] *= index.tiling.box_shares[rows]
    return outlines


def _draw_rectangles(samples: Samples, recipe: Recipe, stencils: np.ndarray) -> None:
    tile = samples.first_paste
    owners = np.flatnonzero(samples.image_ids[:, tile] != NO_IMAGE)
    corners, runs = samples.pastes[owners, 0, :4], np.zeros((len(owners), 2), np.int64)
    sources = Sources(owners, np.full(len(owners), tile), corners.copy(), runs, _NO_POINTS)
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
