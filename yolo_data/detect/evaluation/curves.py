"""Precision and recall by COCO's rules, from faster-coco-eval.

The library works through a table of all images and all classes, and in each cell through all
detections and all objects. That grows much faster than the data. So it gets one class at a time,
and in place of images it gets small groups of objects with the detections that compete for them.
The figures are the same, since nothing in one group can match anything in another.
"""

from __future__ import annotations

import gc
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from yolo_data.detect.evaluation.overlaps import Pairs
from yolo_data.devices import jit
from yolo_data.support.imports import import_extra

_GROUP_SIZE = 8  # In pairs. Smaller groups are put together, since each has a fixed cost.
_LONE_FOUND, _LONE_TRUE, _FIRST_GROUP = range(3)  # Two groups hold all that overlaps nothing.


class Contest(NamedTuple):
    """The detections and objects of one class. A negative area is of one that is not held against
    the detector when it has no match.
    """

    found_areas: np.ndarray  # (N,) float64. The best detection comes first.
    true_areas: np.ndarray  # (M,) float64
    is_shared: np.ndarray  # (M,) bool. Such an object excuses any number of detections.
    pairs: Pairs


class Curves(NamedTuple):
    """By IoU threshold and range of areas, as (10, A). NaN stands for a range without objects."""

    precision: np.ndarray  # The mean over COCO's 101 recalls.
    recall: np.ndarray


def library() -> Any:
    return import_extra("faster_coco_eval", "eval")


@contextmanager
def _without_collections() -> Iterator[None]:
    """The library wants a dict for each box, and each full collection would go through torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def curves_of(contest: Contest, area_ranges: Sequence[Sequence[float]]) -> Curves:
    found_groups, true_rows, true_groups, matrices = _grouped(contest)
    # Ranks stand in for scores, so that ties fall as they do between the real images.
    found = [
        {"id": rank, "image_id": group, "category_id": 1, "area": area, "score": -float(rank)}
        for rank, group, area in zip(
            range(1, len(found_groups) + 1), found_groups.tolist(), contest.found_areas.tolist()
        )
    ]
    columns = (true_groups, contest.true_areas[true_rows], contest.is_shared[true_rows].astype(int))
    true = [
        {"id": number, "image_id": group, "category_id": 1, "area": area, "iscrowd": shared}
        for number, (group, area, shared) in enumerate(zip(*(c.tolist() for c in columns)), 1)
    ]
    common = {
        "images": [{"id": group} for group in range(len(matrices))],
        "categories": [{"id": 1}],
    }
    faster = library()
    evaluation = faster.COCOeval_faster(
        faster.COCO({**common, "annotations": true}),
        faster.COCO({**common, "annotations": found}),
        "bbox",
    )
    evaluation.computeIoU = lambda group, _: matrices[group]
    evaluation.params.maxDets = [len(found) + 1]
    evaluation.params.areaRng = [list(bounds) for bounds in area_ranges]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[:, :, 0, :, 0].mean(1)
    recall = np.asarray(evaluation.eval["recall"])[:, 0, :, 0]
    return Curves(np.where(recall < 0, np.nan, precision), np.where(recall < 0, np.nan, recall))


class _Groups(NamedTuple):
    found_groups: np.ndarray  # (N,) int64, the group of each detection
    true_rows: np.ndarray  # (C,) int64, objects by group. A shared one may be in several.
    true_groups: np.ndarray  # (C,) int64
    matrices: list[list[list[float]]]  # For each group, the overlaps of its detections and objects.


def _grouped(contest: Contest) -> _Groups:
    (found, true, overlaps), true_count = contest.pairs, len(contest.true_areas)
    is_contested = ~contest.is_shared[true]
    rivals = _rivals(found[is_contested], true[is_contested], len(contest.found_areas), true_count)
    _, set_of_pair, sizes = np.unique(rivals[found], return_inverse=True, return_counts=True)
    _, group_of_set = np.unique((sizes.cumsum() - sizes) // _GROUP_SIZE, return_inverse=True)
    groups = group_of_set[set_of_pair]
    heights, rows, _ = _numbered(groups, found, len(contest.found_areas))
    widths, columns, members = _numbered(groups, true, true_count)
    starts = (heights * widths).cumsum() - heights * widths
    cells = np.zeros((heights * widths).sum())
    cells[starts[groups] + rows * widths[groups] + columns] = overlaps
    matrices = [
        cells[start : start + height * width].reshape(height, width).tolist()
        for start, height, width in zip(starts.tolist(), heights.tolist(), widths.tolist())
    ]
    found_groups = np.full(len(contest.found_areas), _LONE_FOUND)
    found_groups[found] = groups + _FIRST_GROUP
    lone = np.flatnonzero(np.bincount(true, minlength=true_count) == 0)
    true_groups = np.repeat(_LONE_TRUE + np.arange(len(widths) + 1), [len(lone), *widths])
    return _Groups(found_groups, np.append(lone, members), true_groups, [[], [], *matrices])


def _numbered(
    groups: np.ndarray, members: np.ndarray, member_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each group's size, each member's place in its group, and all members by group."""
    distinct, places = np.unique(groups * member_count + members, return_inverse=True)
    owners, by_group = np.divmod(distinct, max(member_count, 1))
    sizes = np.bincount(owners)
    return sizes, places - (sizes.cumsum() - sizes)[groups], by_group


@jit.compiled
def _rivals(found: np.ndarray, true: np.ndarray, found_count: int, true_count: int) -> np.ndarray:
    """Give one number to all detections that a chain of pairs links."""
    parents = np.arange(found_count + true_count)
    for pair in range(len(found)):
        parents[_root(parents, found[pair])] = _root(parents, found_count + true[pair])
    for place in range(found_count):
        parents[place] = _root(parents, place)
    return parents[:found_count]


@jit.inlined
def _root(parents: np.ndarray, place: int) -> int:
    while parents[place] != place:
        parents[place] = parents[parents[place]]
        place = parents[place]
    return place
