"""Detections in tiles are merged by their shapes, with work in proportion to their number."""

import numpy as np
import pytest
import torch

from tests.detect.oracles import plain_rotated_iou
from tests.helpers import config, texture
from tests.service.serving import local_batches
from yolo_data import from_records
from yolo_data.detect import Evaluator
from yolo_data.detect.evaluation import merging
from yolo_data.detect.evaluation.geometry import corners_of
from yolo_data.detect.evaluation.objects import Detected, corners_from
from yolo_data.detect.evaluation.shapes import MaskRuns, encode_mask, mask_tools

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
        assert max(plain_rotated_iou(row[:5], rod) for row in rows) > 0.99


def merged_corners(corners, tiles, rectangles, image_wh):
    """Merge boxes of one class and score, which are given in pixels of the whole image."""
    corners, rectangles = np.array(corners, float), np.array(rectangles)[tiles]
    xywh = np.hstack([corners[:, :2] - rectangles[:, :2], corners[:, 2:] - corners[:, :2]])
    in_tiles = Detected(tiles, np.zeros(len(tiles), int), xywh, np.ones(len(tiles)))
    merged = merging.merge_views(in_tiles, rectangles, np.array(image_wh))
    assert (merged.scores == 1).all() and not merged.classes.any()
    return corners_from(merged.xywh).tolist()


def test_boxes_that_follow_a_slanted_outline_are_one_object():
    views, tiles = [[60, 5, 120, 65], [80, 45, 130, 95]], [[0, 0, 120, 120], [80, 0, 200, 120]]
    assert merged_corners(views, np.arange(2), tiles, (200, 120)) == [[60, 5, 130, 95]]


def test_a_partly_hidden_object_keeps_the_part_that_its_uncut_view_lacks():
    parts = list(corners_of(np.array([[90, 40, 20, 20, 0], [160, 40, 20, 20, 0]])))
    evaluator = evaluated([parts], "segment", 0.2)
    np.testing.assert_allclose(evaluator.detections()[0][:, :4], [[80, 30, 170, 50]], atol=0.1)


def test_only_detections_that_touch_are_compared(monkeypatch):
    compared, fits = [], merging._fit_of_boxes
    monkeypatch.setattr(
        merging,
        "_fit_of_boxes",
        lambda pairs, *others: compared.append(len(pairs.first)) or fits(pairs, *others),
    )
    near = np.mgrid[110:290:10, 10:390:10].reshape(2, -1).T
    boxes = np.column_stack([near, near + 4]).tolist()
    tiles, rectangles = np.arange(2).repeat(len(boxes)), [[0, 0, 300, 400], [100, 0, 400, 400]]
    assert merged_corners(boxes + boxes, tiles, rectangles, (400, 400)) == boxes
    assert sum(compared) == len(boxes)


@pytest.mark.parametrize("seed", range(5))
def test_runs_agree_with_whole_masks(seed):
    rng, whole, runs = np.random.default_rng(seed), np.zeros((2, 20, 30), bool), []
    for mask, (left, top) in zip(whole, [(0, 0), (12, 5)]):
        tile = mask[top : top + 15, left : left + 18]
        tile[:] = rng.random(tile.shape) < seed / 4
        runs.append(MaskRuns.of_tile(encode_mask(tile), left, top))
    assert runs[0].shared_area(runs[1]) == (whole[0] & whole[1]).sum()
    assert runs[1].within((14, 7, 25, 12)).area == whole[1, 7:12, 14:25].sum()
    assert np.array_equal(mask_tools().decode(runs[1].encoded(30, 20)), whole[1])
