"""Which objects copy-paste takes."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit
from yolo_data.index import Index
from yolo_data.plan.box_kernel import KeptBoxes
from yolo_data.plan.recipe import Recipe
from yolo_data.plan.samples import CHOICE_BITS, Samples

_MOST_COVER = 0.3  # Of another object's box, for a mirror image. Ultralytics has the same limit.
_GOLDEN_STEP = (5**0.5 - 1) / 2  # Its multiples spread evenly, so few objects get a fair share.


def chosen_objects(
    kept: KeptBoxes, layers: np.ndarray, samples: Samples, index: Index, recipe: Recipe
) -> np.ndarray:
    """Return a mask of the rows of `kept`, given the pasted layer that each lies in."""
    owners, is_offered = kept.owners, layers > bool(recipe.cutmix)
    numbers = kept.source_rows - index.box_offsets[samples.image_ids[owners, kept.tiles]]
    draws = samples.pastes[owners, layers - 1, 4]
    if recipe.mirror_count:
        is_drawn = (draws / 2**CHOICE_BITS + numbers * _GOLDEN_STEP) % 1 < recipe.copy_paste
        is_chosen = is_offered & is_drawn
        _drop_covering_pastes(np.ascontiguousarray(kept.boxes), owners, layers == 0, is_chosen)
        return np.asarray(is_chosen)
    # Each of a donor's objects goes by the toss of a coin, and all do if that chooses none.
    is_chosen = is_offered & (draws.astype(np.int64) >> numbers % CHOICE_BITS & 1 == 1)
    has_none = np.bincount(owners[is_chosen], minlength=len(samples)) == 0
    return np.asarray(is_chosen | (is_offered & has_none[owners]))


@jit.compiled
def _drop_covering_pastes(
    boxes: np.ndarray, owners: np.ndarray, is_present: np.ndarray, is_chosen: np.ndarray
) -> None:
    """Take back each choice that would cover too much of a box that the sample already has."""
    for row in np.flatnonzero(is_chosen):
        for other in range(np.searchsorted(owners, owners[row]), row):
            covered = 1.0
            for axis in range(2):
                own, side = boxes[row, axis + 2], boxes[other, axis + 2]
                shared = (own + side) / 2 - abs(boxes[row, axis] - boxes[other, axis])
                covered *= max(min(shared, own, side), 0) / side
            if is_present[other] and covered >= _MOST_COVER:
                is_chosen[row] = False
