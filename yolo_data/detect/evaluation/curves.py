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
_LONE_DETECTIONS, _LONE_OBJECTS, _FIRST_GROUP = 0, 1, 2  # Two groups hold what overlaps nothing.


class Candidates(NamedTuple):
    """The detections and the true objects of one class, and the pairs of them that could match.

    Whatever has a negative area is not held against the detector if it stays without a match.
    """

    detected_areas: np.ndarray  # (N,) float64. The best detection comes first.
    true_areas: np.ndarray  # (M,) float64
    is_ignored: np.ndarray  # (M,) bool. Like a crowd, it can match any number of detections.
    pairs: Pairs


class Curves(NamedTuple):
    """By IoU threshold and range of areas, as (10, A). NaN stands for a range without objects."""

    precision: np.ndarray  # The mean over COCO's 101 recalls.
    recall: np.ndarray


def coco_library() -> Any:
    return import_extra("faster_coco_eval", "eval")


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause garbage collection, which the library's dict for each box would set off many times.

    Each full collection goes through all of torch's objects too.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def curves_of(candidates: Candidates, area_ranges: Sequence[Sequence[float]]) -> Curves:
    """Return the precision and the recall of one class, for each range of areas."""
    detection_groups, true_rows, true_groups, matrices = _grouped(candidates)
    # Ranks stand in for scores, so that ties fall as they do between the real images.
    groups_and_areas = zip(detection_groups.tolist(), candidates.detected_areas.tolist())
    detections = [
        {"id": rank, "image_id": group, "category_id": 1, "area": area, "score": -float(rank)}
        for rank, (group, area) in enumerate(groups_and_areas, 1)
    ]
    columns = (
        true_groups,
        candidates.true_areas[true_rows],
        candidates.is_ignored[true_rows].astype(int),
    )
    objects = [
        {"id": number, "image_id": group, "category_id": 1, "area": area, "iscrowd": is_crowd}
        for number, (group, area, is_crowd) in enumerate(zip(*(c.tolist() for c in columns)), 1)
    ]
    common = {
        "images": [{"id": group} for group in range(len(matrices))],
        "categories": [{"id": 1}],
    }
    faster = coco_library()
    evaluation = faster.COCOeval_faster(
        faster.COCO({**common, "annotations": objects}),
        faster.COCO({**common, "annotations": detections}),
        "bbox",
    )
    evaluation.computeIoU = lambda group, _: matrices[group]
    evaluation.params.maxDets = [len(detections) + 1]
    evaluation.params.areaRng = [list(bounds) for bounds in area_ranges]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[:, :, 0, :, 0].mean(1)
    recall = np.asarray(evaluation.eval["recall"])[:, 0, :, 0]
    return Curves(np.where(recall < 0, np.nan, precision), np.where(recall < 0, np.nan, recall))


class _Groups(NamedTuple):
    detection_groups: np.ndarray  # (N,) int64, the group of each detection
    true_rows: np.ndarray  # (C,) int64, objects by group. An ignored one may be in several.
    true_groups: np.ndarray  # (C,) int64
    matrices: list[list[list[float]]]  # For each group, the overlaps of its detections and objects.


def _grouped(candidates: Candidates) -> _Groups:
    """Divide the pairs into small groups, such that no two groups compete for an object."""
    detections, objects, overlaps = candidates.pairs
    detection_count, object_count = len(candidates.detected_areas), len(candidates.true_areas)
    is_exclusive = ~candidates.is_ignored[objects]
    sets = _connected_sets(
        detections[is_exclusive], objects[is_exclusive], detection_count, object_count
    )
    _, set_of_pair, sizes = np.unique(sets[detections], return_inverse=True, return_counts=True)
    _, group_of_set = np.unique((sizes.cumsum() - sizes) // _GROUP_SIZE, return_inverse=True)
    groups = group_of_set[set_of_pair]
    heights, rows, _ = _number_within_groups(groups, detections, detection_count)
    widths, columns, members = _number_within_groups(groups, objects, object_count)
    starts = (heights * widths).cumsum() - heights * widths
    entries = np.zeros((heights * widths).sum())
    entries[starts[groups] + rows * widths[groups] + columns] = overlaps
    matrices = [
        entries[start : start + height * width].reshape(height, width).tolist()
        for start, height, width in zip(starts.tolist(), heights.tolist(), widths.tolist())
    ]
    detection_groups = np.full(detection_count, _LONE_DETECTIONS)
    detection_groups[detections] = groups + _FIRST_GROUP
    lone = np.flatnonzero(np.bincount(objects, minlength=object_count) == 0)
    true_groups = np.repeat(_LONE_OBJECTS + np.arange(len(widths) + 1), [len(lone), *widths])
    return _Groups(detection_groups, np.append(lone, members), true_groups, [[], [], *matrices])


def _number_within_groups(
    groups: np.ndarray, members: np.ndarray, member_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each group's size, each member's number in its group, and all members by group."""
    distinct, positions = np.unique(groups * member_count + members, return_inverse=True)
    group_of_each, by_group = np.divmod(distinct, max(member_count, 1))
    sizes = np.bincount(group_of_each)
    return sizes, positions - (sizes.cumsum() - sizes)[groups], by_group


@jit.compiled
def _connected_sets(
    detections: np.ndarray, objects: np.ndarray, detection_count: int, object_count: int
) -> np.ndarray:
    """Give one number to all detections that a chain of pairs links."""
    parents = np.arange(detection_count + object_count)
    for pair in range(len(detections)):
        parents[_root(parents, detections[pair])] = _root(parents, detection_count + objects[pair])
    for node in range(detection_count):
        parents[node] = _root(parents, node)
    return parents[:detection_count]


@jit.inlined
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node
