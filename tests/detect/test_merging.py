"""Detections in tiles are merged by their shapes, with work in proportion to their number."""

import numpy as np
import pytest
import torch

from tests.helpers import config, texture
from tests.service.serving import local_batches
from yolo_data import from_records
from yolo_data.detect import Evaluator
from yolo_data.detect.evaluation import merging
from yolo_data.detect.evaluation.geometry import corners_of, rotated_iou
from yolo_data.detect.evaluation.shapes import Runs, encoded, mask_tools

pytest.importorskip("pycocotools")
QUARTER = np.pi / 4
RODS = {  # cx, cy, w, h, angle
    "parallel": [[100, 100, 200, 10, QUARTER], [115, 85, 150, 10, QUARTER]],
    "crossing": [[100, 100, 220, 10, QUARTER], [100, 100, 220, 10, -QUARTER]],
    "steep": [[100, 60, 110, 4, 1.0], [100, 150, 180, 6, 0]],
}


def evaluated(objects, task, overlap):
    """Add a perfect detector's output, whose scores differ from tile to tile."""
    boxes = [[*np.vstack(parts).min(0), *np.vstack(parts).max(0)] for parts in objects]
    record = {"image": texture(200, 200), "boxes": boxes, "classes": [0] * len(boxes)}
    index = from_records([{**record, "polygons": objects}], ["rod"])
    keys = {"dataset.task": task, "dataset.tile_size": 100 + int(60 * overlap)}
    keys["dataset.tile_overlap"] = overlap
    if task == "segment":
        keys.update({"dataset.mask_ratio": 1, "dataset.mask_layout": "planes"})
    cfg, rng = config(keys["dataset.tile_size"], keys), np.random.default_rng(0)
    evaluator = Evaluator(index, cfg)
    for batch in local_batches(index, cfg, mode="test"):
        found = batch.to_torchvision()[1]
        for tile in found:
            tile["scores"] = torch.from_numpy(rng.uniform(0.92, 1, len(tile["boxes"]))).float()
        if task == "obb":
            found = [
                torch.column_stack([t["oriented"], t["scores"], t["labels"] - 1]) for t in found
            ]
        evaluator.add(batch, found)
    return evaluator


@pytest.mark.parametrize("overlap", [0, 0.2])
@pytest.mark.parametrize("name", RODS)
def test_the_pieces_of_rods_join_their_own_rod(name, overlap):
    rods = np.array(RODS[name])
    if not overlap:  # Tiles that only touch cannot follow rods that cross on their very edge.
        rods[:, :2] += [8, 15]
    objects = [[corners] for corners in corners_of(rods)]
    masks = evaluated(objects, "segment", overlap)
    assert len(masks.detections()[0]) == 2 and masks.coco_scores("segm").map > 0.85
    (rows,) = evaluated(objects, "obb", overlap).detections().values()
    assert len(rows) == 2
    for rod in rods:
        assert rotated_iou(rows[:, :5], np.tile(rod, (2, 1))).max() > 0.99


def test_boxes_that_follow_a_slanted_outline_are_one_object():
    views = merging.Views(
        np.array([[60.0, 5, 120, 65, 1, 0], [80, 45, 130, 95, 1, 0]]),
        np.arange(2),
        np.array([[0, 0, 120, 120], [80, 0, 200, 120]]),
        None,
        None,
    )
    assert merging.merged(views, np.array([200, 120])).rows.tolist() == [[60, 5, 130, 95, 1, 0]]


def test_a_partly_hidden_object_keeps_the_part_that_its_uncut_view_lacks():
    parts = list(corners_of(np.array([[90, 40, 20, 20, 0], [160, 40, 20, 20, 0]])))
    evaluator = evaluated([parts], "segment", 0.2)
    np.testing.assert_allclose(evaluator.detections()[0][:, :4], [[80, 30, 170, 50]], atol=0.1)


def test_only_detections_that_touch_are_compared(monkeypatch):
    compared, fits = [], merging.fit_of_boxes
    monkeypatch.setattr(
        merging,
        "fit_of_boxes",
        lambda pairs, *rest: compared.append(len(pairs.first)) or fits(pairs, *rest),
    )
    near = np.mgrid[110:290:10, 10:390:10].reshape(2, -1).T
    rows = np.column_stack([near, near + 4, np.ones(len(near)), np.zeros(len(near))])
    tiles = np.arange(2).repeat(len(rows))
    rectangles = np.array([[0, 0, 300, 400], [100, 0, 400, 400]])[tiles]
    views = merging.Views(np.vstack([rows, rows]), tiles, rectangles, None, None)
    assert np.array_equal(merging.merged(views, np.array([400, 400])).rows, rows)
    assert sum(compared) == len(rows)


@pytest.mark.parametrize("seed", range(5))
def test_runs_agree_with_whole_masks(seed):
    rng, whole, runs = np.random.default_rng(seed), np.zeros((2, 20, 30), bool), []
    for mask, (left, top) in zip(whole, [(0, 0), (12, 5)]):
        tile = mask[top : top + 15, left : left + 18]
        tile[:] = rng.random(tile.shape) < seed / 4
        runs.append(Runs.of_tile(encoded(tile), left, top))
    assert runs[0].shared_area(runs[1]) == (whole[0] & whole[1]).sum()
    assert runs[1].within((14, 7, 25, 12)).area == whole[1, 7:12, 14:25].sum()
    assert np.array_equal(mask_tools().decode(runs[1].encoded(30, 20)), whole[1])
