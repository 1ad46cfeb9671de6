"""What an epoch holds, and what that does not depend on."""

import itertools
import random

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, one_epoch, recipe_of, write_dataset
from yolo_data import DataError, Loader
from yolo_data.order.share import EpochShare
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.plan import Planner
from yolo_data.plan.random_streams import RandomStreams, Stream


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 37)


def planned_ids(count, batch_size=1, seed=0, epoch_number=0, **train):
    share, recipe = EpochShare(count, batch_size), recipe_of(config(**train), True)
    plans = Planner(np.full((count, 2), 50), recipe, seed).batches(share, epoch_number, 0)
    return np.vstack([plan.samples.image_ids for plan in itertools.islice(plans, share.steps)])


@pytest.mark.parametrize("count", [4, 5, 512, 513, 1300])
def test_each_image_leads_one_mosaic_and_joins_three_from_its_block(count):
    ids = planned_ids(count, batch_size=count)
    assert (np.sort(ids, axis=0) == np.arange(count)[:, None]).all()
    assert all(len(set(row)) == 4 for row in ids.tolist())
    assert np.abs(np.argsort(ids[:, 0])[ids] - np.arange(count)[:, None]).max() < 512


def test_partners_are_uniform_over_the_dataset():
    meetings = np.zeros((30, 30), int)
    for epoch_number in range(600):
        ids = planned_ids(30, 30, epoch_number=epoch_number, block_size=10)
        np.add.at(meetings, (ids[:, :1], ids[:, 1:]), 1)
    others = meetings[~np.eye(30, dtype=bool)]
    assert others.std() < 1.2 * np.sqrt(others.mean())  # No wider than Poisson's.


def test_draws_are_the_same_in_every_version_of_numpy():
    assert RandomStreams(1, 2, 3).permutation(Stream.ORDER, 8).tolist() == [7, 3, 4, 5, 6, 1, 2, 0]


@pytest.mark.parametrize(("batch_size", "threads"), [(1, 1), (3, 7), (16, 2), (100, 3), (5, 0)])
def test_samples_depend_on_neither_batch_size_nor_threads(data, batch_size, threads):
    cfg = config(degrees=10, perspective=0.001, block_size=10)
    expected = one_epoch(data, cfg, seed=3, batch_size=40)
    actual = one_epoch(data, cfg, seed=3, batch_size=batch_size, num_workers=threads)
    assert_same(actual, expected, count=min(len(actual.indices), 40))


def test_seed_and_epoch_change_the_samples_and_set_epoch_repeats_them(data):
    with Loader(data, config()) as loader:
        first, second = joined(loader), joined(loader)
        assert loader.epoch == 2
        loader.set_epoch(1)
        assert_same(joined(loader), second)
    assert not torch.equal(first.indices, second.indices)
    assert not torch.equal(first.indices, one_epoch(data, config(), seed=1).indices)


@pytest.mark.parametrize("mosaic", [True, False])
def test_an_image_is_decoded_once_an_epoch(data, monkeypatch, mosaic):
    decoded, decode = [], HostDecoder.decode

    def counted(self, image_id, data, out):
        decoded.append(image_id)
        decode(self, image_id, data, out)

    monkeypatch.setattr(HostDecoder, "decode", counted)
    cfg = config(keys={"dataset.mosaic": mosaic}, block_size=10)
    with Loader(data, cfg, batch_size=1, num_workers=1) as loader:
        assert len([*loader, *loader]) == 74
    assert sorted(decoded[:37]) == sorted(decoded[37:74]) == list(range(37))


@pytest.mark.parametrize("seed", range(15))
def test_ranks_share_out_the_samples_of_one_loader(tmp_path, seed):
    """Random shapes also show that the pool is never too small for a batch."""
    rng = random.Random(seed)
    cfg = config(24, block_size=rng.choice([4, 7, 512]))
    count, batch_size, world_size = rng.randint(1, 30), rng.randint(1, 9), rng.randint(2, 4)
    data = write_dataset(tmp_path, count, sides=(12, 40))
    parts = [
        one_epoch(data, cfg, batch_size=batch_size, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    assert len({len(part.indices) for part in parts}) == 1
    assert_same(joined(parts), one_epoch(data, cfg, batch_size=batch_size * world_size))
    assert sorted(joined(parts).indices[:count].tolist()) == list(range(count))
    assert joined(parts).indices.min() >= 0


def test_test_mode_keeps_the_order_and_ends_with_blank_fillers(data, device):
    shard = {"mode": "test", "batch_size": 8, "world_size": 3}
    batch = joined(one_epoch(data, config(20), device, rank=rank, **shard) for rank in range(3))
    assert batch.indices.tolist() == [*range(37), *[-1] * 11]
    assert (batch.images[37:] == 114).all()
    assert not batch.labels[37:].any() and not batch.sizes[37:].any()


def test_only_train_mode_takes_its_rank_from_the_environment(data, monkeypatch):
    expected = one_epoch(data, config(), rank=1, world_size=2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_same(one_epoch(data, config()), expected)
    assert len(Loader(data, config(), mode="test")) == 10
    assert len(Loader(data, config(), mode="test", rank=1)) == 10
    assert len(Loader(data, config(), world_size=1)) == 10
    monkeypatch.delenv("RANK")
    with pytest.raises(DataError, match="no rank is set"):
        Loader(data, config())


def test_torch_distributed_comes_before_the_environment(data, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert len(Loader(data, config())) == 10
    finally:
        torch.distributed.destroy_process_group()
