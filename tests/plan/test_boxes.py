"""Boxes follow pixels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import oracle
from tests.helpers import config, one_epoch, recipe_of, write, write_dataset
from tests.plan.painted import KEEP_ALL, paint_and_boxes, write_painted
from yolo_data import DataWarning, Loader, open_index
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner, Samples
from yolo_data.plan.labels import labels_for


@pytest.mark.parametrize("sides", [(20, 60), (70, 400)], ids=["enlarged", "shrunk"])
@pytest.mark.parametrize("mosaic", [True, False])
def test_box_edges_lie_within_a_pixel_of_their_paint(tmp_path, device, mosaic, sides):
    keys = {"dataset.mosaic": mosaic, "dataset.color": False}
    cfg = config(97, keys, translate=0.3, flipud=0.5, **KEEP_ALL)
    checked = 0
    with Loader(write_painted(tmp_path, 4, sides), cfg, device=device) as loader:
        for _ in range(8):
            for hull, box in paint_and_boxes(*loader):
                if hull is None:  # A sliver can pass between pixel centres.
                    assert box is None or min(box[2:] - box[:2]) < 1.5
                else:
                    assert np.abs(hull - box).max() <= 1
                    checked += 1
    assert checked >= 20


def test_letterboxed_boxes_lie_on_their_paint_and_map_back(tmp_path, device):
    data = write_painted(tmp_path, 3, (30, 300))
    batch = one_epoch(data, config(97), device, mode="test")
    pairs = [(hull, box) for hull, box in paint_and_boxes(batch) if hull is not None]
    assert len(pairs) == 3
    assert max(np.abs(hull - box).max() for hull, box in pairs) <= 0.51
    index, originals = open_index(data), batch.to_original()
    for number in range(3):
        centre, sides = np.split(
            index.boxes(number)[0, 1:] * batch.sizes[number].repeat(2).numpy(), 2
        )
        expected = np.hstack([centre - sides / 2, centre + sides / 2])
        np.testing.assert_allclose(originals[number, 0], expected, atol=1e-3)
    assert not originals[:, 1:].any() and not originals[3].any()


def test_boxes_hold_their_paint_when_the_horizon_is_in_view(tmp_path, device):
    cfg = config(200, {"dataset.color": False}, perspective=0.01, degrees=30, **KEEP_ALL)
    checked = 0
    with Loader(write_painted(tmp_path, 4, (200, 300)), cfg, device=device) as loader:
        for _ in range(5):
            for hull, box in paint_and_boxes(*loader):
                if hull is not None:
                    assert (hull[:2] >= box[:2] - 3).all() and (hull[2:] <= box[2:] + 3).all()
                    checked += 1
    assert checked >= 15


def test_a_box_that_crosses_the_horizon_is_not_mirrored_back(tmp_path):
    write(tmp_path / "a.png", np.zeros((100, 100, 3), np.uint8))
    write(tmp_path / "a.txt", "0 .15 .35 .1 .5\n1 .5 .8 .2 .2")  # The second is wholly behind it.
    whole, tilt = (
        np.array([[[0.0, 0, 100, 100]]]),
        np.array([[[1, 0, 0], [0, 1, 0], [0, -0.02, 1]]]),
    )
    recipe = recipe_of(config(100), False)
    fields = {"placed": whole, "windows": whole, "output_from_canvas": tilt[None]}
    samples = replace(Samples.fillers(1, recipe), image_ids=np.array([[0]]), **fields)
    labels = labels_for(samples, open_index(tmp_path), recipe)
    # The near corner, at (10, 10), has a depth of 0.8. The far edge runs off to the bottom right.
    np.testing.assert_allclose(labels.rows[0, 0], [0, 0.5625, 0.5625, 0.875, 0.875], rtol=1e-6)
    assert labels.kept.counts.tolist() == [1]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_match_the_oracle_for_random_recipes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    highest = {"degrees": 180, "shear": 20, "perspective": 0.002, "translate": 0.5, "scale": 0.9}
    highest.update(mosaic_jitter=1, flipud=1, fliplr=1, min_box_side=6, min_box_visible=0.6)
    strengths = {name: rng.uniform(0, limit) for name, limit in highest.items()}
    keys = {"dataset.mosaic": seed % 3 > 0}
    if seed >= 10:
        keys["model.image_width" if seed % 2 else "model.image_height"] = int(rng.integers(50, 200))
        chances = ["mixup", "cutout", "cutout_obscured_pct"] + ["mosaic_probability"] * (
            seed % 3 > 0
        )
        strengths.update({name: rng.uniform(0.2, 0.8) for name in chances})
    cfg = config(int(rng.integers(60, 140)), keys, max_box_aspect=rng.uniform(2, 9), **strengths)
    data = write_dataset(tmp_path, 24, seed=seed)
    batch = one_epoch(data, cfg, seed=seed)
    rows = torch.cat([batch.classes()[..., None], batch.corners()], dim=-1)
    assert batch.mask().sum() > 10
    for sample, actual, mask in zip(
        oracle.first_epoch(open_index(data), cfg, seed), rows, batch.mask()
    ):
        np.testing.assert_allclose(actual[mask], sample.boxes(), atol=1e-3)


def test_without_augmentation_no_box_is_filtered(tmp_path):
    write_dataset(tmp_path, 1)
    write(tmp_path / "labels/0000.txt", "0 0.5 0.5 0.9 0.0001\n0 0.1 0.1 0.001 0.001")
    assert one_epoch(tmp_path, config(), mode="test").mask().sum() == 2


def test_past_max_bbox_the_largest_stay_in_order_and_one_warning_names_the_key(tmp_path):
    write_dataset(tmp_path, 1)
    sides = [0.3, 0.1, 0.5, 0.2, 0.4]
    write(
        tmp_path / "labels/0000.txt", "".join(f"{i} .5 .5 {s} {s}\n" for i, s in enumerate(sides))
    )
    cfg = config(keys={"dataset.max_bbox_per_scale": 3})
    with Loader(tmp_path, cfg, mode="test") as loader, pytest.warns(DataWarning) as caught:
        batches = [*loader, *loader]
    assert batches[1].classes()[0].tolist() == [0, 2, 4]
    assert loader.boxes_cut == 4
    assert len(caught) == 1 and "dataset.max_bbox_per_scale" in str(caught[0].message)


@pytest.mark.parametrize("seed", range(4))
def test_each_kept_box_names_its_source_row_and_cell(tmp_path, seed):
    index = open_index(write_dataset(tmp_path, 12, seed=seed))
    cfg = config(80, {"dataset.max_bbox_per_scale": 5}, mixup=0.5, cutout=0.5, degrees=20)
    recipe = recipe_of(cfg)
    samples = next(Planner(index.image_wh, recipe, seed).batches(EpochShare(12, 12), 0, 0)).samples
    labels = labels_for(samples, index, recipe)
    kept, real_rows = labels.kept, labels.rows[labels.rows[..., 3] > 0]
    assert labels.cut.any() and len(real_rows) == len(kept.source_rows) > 20
    for label, sample, row, cell in zip(real_rows, kept.owners, kept.source_rows, kept.cells):
        image = samples.image_ids[sample, cell]
        assert index.box_offsets[image] <= row < index.box_offsets[image + 1]
        # Carry that one box alone, by hand.
        class_id, *box = index.box_rows[row].astype(float)
        placed, window = samples.placed[sample, cell], samples.windows[sample, cell]
        signs = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
        points = placed[:2] + (box[:2] + signs * box[2:] / 2) * (placed[2:] - placed[:2])
        matrix = samples.output_from_canvas[sample, cell // 4]
        points = points.clip(window[:2], window[2:]) @ matrix[:2, :2].T + matrix[:2, 2]
        near, far = points.min(0).clip(0, 80) / 80, points.max(0).clip(0, 80) / 80
        np.testing.assert_allclose(label, [class_id + 1, *(near + far) / 2, *far - near], atol=1e-6)
