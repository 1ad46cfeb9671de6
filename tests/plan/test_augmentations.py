"""Mixup, cutout, close_mosaic and oblong outputs. test_render.py checks their pixels."""

import json
import random

import numpy as np
import pytest
import torch

from tests.helpers import (
    assert_same,
    config,
    joined,
    one_epoch,
    recipe_of,
    spy_on_reads,
    write,
    write_dataset,
)
from tests.plan.painted import KEEP_ALL, paint_and_boxes, write_painted
from yolo_data import DataError, DataWarning, Loader, open_index
from yolo_data.layout.letterbox import fitted_wh
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner
from yolo_data.plan.augment import patches_from

EVERYTHING = {"mixup": 0.5, "cutout": 0.5, "mosaic_probability": 0.7, "balance_classes": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 22)


def planned(count, **train):
    planner = Planner(np.full((count, 2), 50), recipe_of(config(**train), True), seed=0)
    return next(planner.batches(EpochShare(count, count), epoch=0, step=0)).samples


def test_chances_and_the_mix_have_their_distributions():
    samples = planned(8000, mosaic_probability=0.7, mixup=0.4, cutout=0.2)
    is_mosaic, is_mixed = samples.image_ids[:, 1] >= 0, samples.mix > 0
    is_cut = samples.patches.any(axis=(1, 2))
    np.testing.assert_allclose(
        np.mean([is_mosaic, is_mixed, is_cut], 1), [0.7, 0.4, 0.2], atol=0.02
    )
    assert np.abs(np.corrcoef([is_mosaic, is_mixed, is_cut]) - np.eye(3)).max() < 0.04
    assert ((samples.image_ids[:, 4] >= 0) == is_mixed).all()
    shares = samples.mix[is_mixed]  # Beta(32, 32) has a variance of 1 / 260.
    np.testing.assert_allclose([shares.mean(), shares.std()], [0.5, 260**-0.5], atol=0.004)


def test_patches_span_graphcores_ranges_and_one_too_small_is_skipped():
    uniform = np.random.default_rng(0).random((4000, 2, 7))
    patches = patches_from(uniform, [0.25, 0.04], (80, 40))
    sides = patches[:, 0, 2:4] - patches[:, 0, :2]
    assert (sides.min(0).tolist(), sides.max(0).tolist()) == ([1, 1], [19, 9])
    assert (patches[:, 0, :4].min(), patches[:, 0, 2:4].max(0).tolist()) == (0, [80, 40])
    assert (patches[:, 0, 4:].min(), patches[:, 0, 4:].max()) == (64, 190)
    assert not patches[:, 1].any()


def test_only_a_large_patch_hides_boxes(data):
    def box_counts(**train):
        return one_epoch(data, config(**train)).mask().sum(1)

    plain, always = box_counts(), {"cutout_obscured_pct": 0.0, "cutout_scales": [0.3]}
    assert torch.equal(box_counts(cutout=1, **always), plain)
    some = box_counts(cutout=0.5, cutout_scaled_treshold=0.29, **always)
    assert ((some == 0) | (some == plain)).all() and 0 < some.sum() < plain.sum()


@pytest.mark.parametrize("key", ["mixup", "cutout"])
def test_a_sample_that_an_augmentation_passes_over_is_as_it_is_without_it(data, key):
    plain, changed = one_epoch(data, config()), one_epoch(data, config(**{key: 0.5}))
    is_same = (plain.images == changed.images).flatten(1).all(1)
    assert 4 < is_same.sum() < 20
    assert torch.equal(plain.labels[is_same], changed.labels[is_same])


@pytest.mark.parametrize("mosaic", [True, False])
def test_mixup_still_decodes_an_image_once_an_epoch(data, monkeypatch, mosaic):
    decoded, cfg = [], config(keys={"dataset.mosaic": mosaic}, mixup=0.8, block_size=11)
    spy_on_reads(monkeypatch, lambda _, image_id: decoded.append(image_id))
    one_epoch(data, cfg, batch_size=1, num_workers=1)
    assert sorted(decoded[:22]) == list(range(22))


def test_the_last_epochs_have_no_mosaic_or_mixup_even_after_a_resume(data, device):
    def epochs(cfg):
        with Loader(data, cfg, device=device, batch_size=11) as loader:
            return [joined(loader) for _ in range(3)]

    cfg = config(24, {"training.epochs": 2}, close_mosaic=1, mixup=0.5)
    first, *closed = epochs(cfg)
    assert_same(first, one_epoch(data, config(24, mixup=0.5), device, batch_size=11))
    for actual, expected in zip(closed, epochs(config(24, {"dataset.mosaic": False}))[1:]):
        assert_same(actual, expected)
    with Loader(data, cfg, device=device, batch_size=11) as saved:
        list(saved)
        batches = iter(saved)
        next(batches)
        state = saved.state_dict()
    with Loader(data, cfg, device=device, batch_size=11) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert torch.equal(joined(resumed).images, closed[0].images[11:])


@pytest.mark.parametrize("seed", range(16))
def test_any_recipe_gives_the_same_samples_however_they_are_shared(tmp_path, seed):
    """Random shapes also show that the pool is never too small for a batch."""
    rng = random.Random(seed)
    block_size = rng.choice([4, 9, 512])
    count, batch_size, world_size = rng.randint(1, 40), rng.randint(1, 9), rng.randint(2, 3)
    keys = {"dataset.mosaic": seed % 2 > 0, "model.image_width": 33}
    train = {key: value for key, value in EVERYTHING.items() if rng.random() < 0.7}
    train.update({} if seed % 2 else {"mosaic_probability": 1})
    data = write_dataset(tmp_path, count, sides=(12, 40))
    cfg = config(24, keys, block_size=block_size, **train)
    weights = [rng.random() ** 3 for _ in range(count)] if seed % 3 else None
    shared = {"batch_size": batch_size, "world_size": world_size, "image_weights": weights}
    parts = [one_epoch(data, cfg, rank=rank, **shared) for rank in range(world_size)]
    whole = one_epoch(data, cfg, batch_size=batch_size * world_size, image_weights=weights)
    assert_same(joined(parts), whole)


def test_augmented_test_mode_ends_with_blank_fillers(data):
    batch = one_epoch(data, config(keys={"dataset.test.data_aug": True}, **EVERYTHING), mode="test")
    assert batch.indices.tolist() == [*range(22), -1, -1] and (batch.images[22:] == 114).all()


@pytest.mark.parametrize("output_wh", [(131, 70), (64, 120)])
@pytest.mark.parametrize("mode", ["train", "test"])
def test_boxes_lie_on_their_paint_in_an_oblong_output(tmp_path, output_wh, mode):
    keys = dict(zip(("model.image_width", "model.image_height"), output_wh))
    cfg = config(keys={"dataset.color": False, **keys}, flipud=0.5, **KEEP_ALL)
    with Loader(write_painted(tmp_path, 4, (50, 300)), cfg, mode=mode) as loader:
        batch = joined(joined(loader) for _ in range(8))
    assert batch.images.shape[:1:-1] == output_wh
    errors = [np.abs(hull - box).max() for hull, box in paint_and_boxes(batch) if hull is not None]
    assert len(errors) >= 20 and max(errors) <= 1
    for number in range(3 * (mode == "test")):
        box = loader.index.boxes(number)[0, 1:] * np.tile(batch.sizes[number].tolist(), 2)
        expected = np.hstack([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2])
        np.testing.assert_allclose(batch.to_original()[number, 0].cpu(), expected, atol=1e-3)


def test_an_image_just_fits_any_output():
    rng = np.random.default_rng(0)
    sizes = rng.integers(11, 9000, (2000, 2))
    for output_wh in map(tuple, rng.integers(1, 2000, (20, 2)).tolist()):
        exact = sizes * (output_wh / sizes).min(axis=1, keepdims=True)
        fitted = fitted_wh(sizes, output_wh)
        assert np.abs(fitted - exact.clip(min=1)).max() <= 0.5 + 1e-9
        assert (fitted == output_wh).any(axis=1).all()


def test_a_broken_image_leaves_the_rest_of_a_mixed_sample(tmp_path):
    data, cfg = write_dataset(tmp_path, 8), config(mixup=1, **KEEP_ALL)
    whole, file = one_epoch(data, cfg), data / "images/0003.png"
    write(file, file.read_bytes()[:200])
    with pytest.warns(DataWarning, match="0003"):
        others = one_epoch(data, cfg)
    assert torch.equal(
        others.labels[others.mask()], whole.labels[whole.mask() & (whole.classes() != 3)]
    )


def test_a_state_names_the_augmentation_that_differs(data):
    cfg = config(
        64, {"model.image_height": 48, "training.epochs": 30}, close_mosaic=10, **EVERYTHING
    )
    state = json.loads(json.dumps(Loader(data, cfg).state_dict()))
    Loader(data, cfg).load_state_dict(state)
    with pytest.raises(DataError) as caught:
        Loader(data, config()).load_state_dict(state)
    assert all(key in str(caught.value) for key in [*EVERYTHING, "'64x48'"])


def test_a_state_of_version_1_without_the_optional_settings_loads(data):
    strengths = {"mosaic_jitter": 0.5, "degrees": 0.0, "translate": 0.1, "scale": 0.5, "shear": 0.0}
    strengths.update(perspective=0.0, flipud=0.0, fliplr=0.5, hsv_h_gain=0.015, hsv_s_gain=0.7)
    strengths.update(hsv_v_gain=0.4, min_box_side=2.0, max_box_aspect=100.0, min_box_visible=0.1)
    run = {"dataset": f"22 images, {open_index(data).fingerprint}", "mode": "train", "seed": 0}
    run.update(batch_size=4, world_size=1, image_size=64, max_bbox=300, mosaic=True, color=True)
    with Loader(data, config()) as loader:
        loader.load_state_dict({"version": 1, "epoch": 2, "step": 5, "run": {**run, **strengths}})
        assert len(list(loader)) == 1 and loader.epoch == 3


def test_keys_without_effect_are_named(data):
    with pytest.warns(DataWarning, match=r"data_aug.*dataset\.train\.mixup"):
        Loader(data, config(data_aug=False, mixup=0.1))
    with pytest.warns(DataWarning, match="mosaic_probability"):
        Loader(data, config(keys={"dataset.mosaic": False}, mosaic_probability=0.5))
    with pytest.warns(DataWarning, match="no epoch has mosaic"):
        Loader(data, config(keys={"training.epochs": 10}, close_mosaic=10))


def test_a_percentage_is_refused_for_cutouts_share_once_cutout_is_on(data):
    Loader(data, config(cutout_obscured_pct=60))
    with pytest.raises(DataError, match="cutout_obscured_pct must be from 0 to 1"):
        Loader(data, config(cutout=0.5, cutout_obscured_pct=60))
