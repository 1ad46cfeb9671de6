"""Weighted sampling."""

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, write_dataset, write_pair
from yolo_data import DataError, Loader
from yolo_data.plan.image_order import weighted_images
from yolo_data.plan.random_streams import RandomStreams


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 12, sides=(20, 40))


@pytest.mark.parametrize("seed", range(5))
def test_an_image_is_drawn_its_expected_number_of_times_give_or_take_rounding(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(50) ** 4 * (rng.random(50) < 0.8)
    expected = 50 * weights / weights.sum()
    epochs = (weighted_images(weights, RandomStreams(seed, epoch, 0)) for epoch in range(1000))
    counts = np.array([np.bincount(ids, minlength=50) for ids in epochs])
    assert (np.floor(expected) <= counts).all() and (counts <= np.ceil(expected)).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected, atol=0.07)


def test_weights_reach_leaders_and_partners_alike(data):
    weights = torch.tensor([0, 3, 1] * 3 + [0] * 3, dtype=torch.float16)
    batch = one_epoch(data, config(mixup=0.5), image_weights=weights)
    assert batch.indices.bincount(minlength=12).tolist() == weights.tolist()
    assert not torch.equal(batch.indices, batch.indices.sort().values)
    assert set(batch.classes()[batch.mask()].tolist()) == {1, 2, 4, 5, 7, 8}


def test_equal_weights_change_nothing(data):
    assert_same(one_epoch(data, config(), image_weights=[0.3] * 12), one_epoch(data, config()))


def test_balanced_classes_lead_equally_often_and_backgrounds_keep_their_share(tmp_path):
    crowded = "0 .2 .2 .1 .1\n0 .7 .7 .1 .1\n"
    rows = [crowded] * 8 + ["0 .5 .5 .2 .2\n"] * 4 + ["1 .5 .5 .2 .2\n"] * 3 + ["5 .5 .5 .2 .2\n"]
    for number, text in enumerate(rows + [""] * 4):
        write_pair(tmp_path / f"images/{number:02}.png", tmp_path / f"labels/{number:02}.txt", text)

    def shares(**arguments):
        with Loader(tmp_path, config(16, balance_classes=True), **arguments) as loader:
            indices = joined(joined(loader) for _ in range(40)).indices
        return np.histogram(indices, [0, 8, 12, 15, 16, 20])[0] / len(indices)

    np.testing.assert_allclose(shares(), np.array([8, 4, 12, 12, 9]) / 45, atol=0.015)
    both = shares(image_weights=[1] * 15 + [0] * 5)
    np.testing.assert_allclose(both, np.array([2, 1, 3, 0, 0]) / 6, atol=0.015)


def test_a_state_is_refused_with_other_weights(data):
    state = Loader(data, config(), image_weights=range(12)).state_dict()
    Loader(data, config(), image_weights=np.arange(12) * 2.0).load_state_dict(state)
    for other in (None, range(1, 13)):
        with pytest.raises(DataError, match="image_weights was"):
            Loader(data, config(), image_weights=other).load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "mode", "message"),
    [
        ([1] * 11, "train", r"\(11,\), but there are 12 images"),
        ([1] * 11 + [-1], "train", r"image_weights\[11\], for .*0011\.png"),
        ([float("nan")] * 12, "train", "finite"),
        ([0] * 12, "train", "all 0"),
        ("balanced", "train", "sequence of numbers"),
        ([1] * 12, "test", "train mode"),
    ],
)
def test_bad_weights_are_refused(data, weights, mode, message):
    with pytest.raises(DataError, match=message):
        Loader(data, config(), mode=mode, image_weights=weights)
