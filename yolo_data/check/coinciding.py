"""Finding boxes of one class that nearly coincide, as when an object was labelled twice."""

from __future__ import annotations

import cv2
import numpy as np

from yolo_data.index import Index
from yolo_data.index.notes import Kind, Note

LEAST_IOU = 0.9
_LEAST_OUTLINE_IOU = 0.7  # Lower, since a small shift costs a thin outline more than its box.
_MASK_SIDE = 64
_SLANT = 0.618  # Boxes are sorted along a slanted line, since many may share a row or a column.
_IMAGES_PER_CHUNK = 8192


def coinciding_boxes(index: Index) -> list[Note]:
    """Return a note for each pair of boxes that seem to label one object twice."""
    notes = []
    pairs = coinciding_rows(index)
    for (first, second), image_id in zip(pairs.tolist(), index.images_of(pairs[:, 0]).tolist()):
        if _have_other_outlines(index, first, second):
            continue
        class_id, *box = index.box_rows[second].tolist()
        path, start = index.path(image_id), index.box_offsets[image_id]
        detail = f"{index.names[int(class_id)]}, boxes {first - start + 1} and {second - start + 1}"
        notes.append(Note(Kind.COINCIDING_BOXES, path, detail=detail, image=path, box=tuple(box)))
    return notes


def coinciding_rows(index: Index) -> np.ndarray:
    """Return sorted (n, 2) rows of `box_rows`. A box that has a twin is in at least one pair."""
    found = [np.empty((0, 2), np.int64)]
    for first_image in range(0, len(index), _IMAGES_PER_CHUNK):
        offsets = index.box_offsets[first_image : first_image + _IMAGES_PER_CHUNK + 1]
        rows = index.box_rows[offsets[0] : offsets[-1]].astype(np.float64)
        images = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        found.append(offsets[0] + _pairs(images * len(index.names) + rows[:, 0], rows[:, 1:]))
    return np.unique(np.sort(np.concatenate(found), axis=1), axis=0)


def _pairs(groups: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return (n, 2) positions of twins: boxes of cx, cy, w, h in one group that nearly coincide."""
    # Groups lie so far apart that no search crosses from one into the next.
    sort_keys = 4 * groups + boxes[:, 0] + _SLANT * boxes[:, 1]
    order = np.argsort(sort_keys, kind="stable")
    sort_keys, boxes = sort_keys[order], boxes[order]
    radii = (1 - LEAST_IOU) * (boxes[:, 2] + _SLANT * boxes[:, 3])
    positions = np.arange(len(boxes))
    later_counts = sort_keys.searchsorted(sort_keys + radii, "right") - positions - 1
    pairs = _first_twins(boxes, positions, later_counts, step=1)
    # A search ends at the first twin, so it may have stopped short of a box that is still alone.
    alone = np.setdiff1d(positions, pairs) if len(pairs) else positions[:0]
    earlier_counts = positions - sort_keys.searchsorted(sort_keys - radii)
    pairs = np.concatenate([pairs, _first_twins(boxes, alone, earlier_counts, step=-1)])
    return np.asarray(order[pairs])


def _first_twins(
    boxes: np.ndarray, searching: np.ndarray, neighbour_counts: np.ndarray, step: int
) -> np.ndarray:
    """Pair each `searching` box with its first twin, looking forwards (`step` 1) or backwards (-1).

    Stopping at the first twin makes a pile of equal boxes cost one round.
    """
    found, distance = [np.empty((0, 2), np.int64)], 1
    while len(searching := searching[neighbour_counts[searching] >= distance]):
        others = searching + step * distance
        is_twin = _ious(boxes[searching], boxes[others]) >= LEAST_IOU
        found.append(np.stack([searching[is_twin], others[is_twin]], axis=1))
        searching, distance = searching[~is_twin], distance + 1
    return np.concatenate(found)


def _ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides, other_sides = boxes[:, 2:], others[:, 2:]
    overlaps = (sides + other_sides) / 2 - np.abs(boxes[:, :2] - others[:, :2])
    shared = np.minimum(overlaps, np.minimum(sides, other_sides)).clip(0).prod(axis=1)
    return np.asarray(shared / (sides.prod(axis=1) + other_sides.prod(axis=1) - shared))


def _have_other_outlines(index: Index, first: int, second: int) -> bool:
    """Say whether two objects differ in their outlines, as crossed ships within one box do."""
    geometry = index.geometry
    if not geometry or not geometry.has_outline[[first, second]].all():
        return False
    centre, sides = index.box_rows[first, 1:3], index.box_rows[first, 3:]
    masks = np.zeros((2, _MASK_SIDE, _MASK_SIDE), np.uint8)
    for mask, row in zip(masks, (first, second)):
        for polygon in geometry.polygons(row):
            points = ((polygon - centre) / sides + 0.5).clip(-1, 2) * _MASK_SIDE
            cv2.fillPoly(mask, [points.astype(np.int32)], (1,))
    return bool(masks.all(axis=0).sum() < _LEAST_OUTLINE_IOU * masks.any(axis=0).sum())
