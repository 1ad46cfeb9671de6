"""Resuming with another batch size, world size or recipe, in every loader."""

import copy
import itertools
import json
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, config, joined, write_dataset
from tests.service.serving import serving
from yolo_data import DataError, DataWarning, Loader, open_index
from yolo_data.multimodal import BatchLoader

COUNT = 61
CFG = config(32, block_size=16)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return open_index(write_dataset(tmp_path_factory.mktemp("data"), COUNT, (33, 50)))


def samples_in(batch):
    return [b"".join(part.numpy().tobytes() for part in sample) for sample in zip(*batch)]


def check_a_chain(make, samples_of, seed, legs=4):
    """Break epoch 1 off again and again. The oracle is one rank's unbroken run."""
    rng = np.random.default_rng(seed)
    with make(batch_size=1, rank=0, world_size=1) as loader:
        loader.set_epoch(1)
        state = loader.state_dict()
        left = [sample for batch in loader for sample in samples_of(batch)]
    assert len(set(left)) == COUNT
    for leg in itertools.count():
        size, world = rng.integers(1, [6, 5]).tolist()
        steps_left = -(-len(left) // (size * world))
        taken = int(rng.integers(steps_left // 2 + 1)) if leg < legs else None
        seen, states = [], []
        for rank in range(world):
            with make(batch_size=size, rank=rank, world_size=world) as loader:
                loader.load_state_dict(json.loads(json.dumps(state)))
                open_pass = iter(loader)  # Closed after one batch, it would be a look.
                batches = list(itertools.islice(open_pass, taken))
                assert len(batches) == (steps_left if taken is None else taken)
                assert len(loader) == -(-COUNT // (size * world))
                seen += [sample for batch in batches for sample in samples_of(batch)]
                states.append(loader.state_dict())
        state = states[0]
        assert states == [state] * world
        left = without(left, seen, most_fill=steps_left * size * world - len(left))
        if taken is None:
            assert not left and (state["epoch"], state["step"], state["version"]) == (2, 0, 2)
            return


def without(left, seen, most_fill):
    rest = [sample for sample in left if sample not in seen]
    assert len(seen) - (len(left) - len(rest)) <= most_fill
    return rest


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_changes_gives_each_sample_once(index, seed):
    mode = "test" if seed % 5 == 4 else "train"
    make = partial(Loader, index, CFG, mode=mode, device="cpu", num_workers=2, verbose=False)
    check_a_chain(make, samples_in, seed)


@pytest.mark.parametrize("servers", [1, 2])
def test_a_remote_loader_does_the_same(index, servers):
    pytest.importorskip("pyarrow.flight")
    from yolo_data.service import RemoteLoader

    with ExitStack() as stack:
        addresses = [stack.enter_context(serving(index, CFG)) for _ in range(servers)]
        check_a_chain(partial(RemoteLoader, addresses, device="cpu"), samples_in, servers, legs=2)


def numbers(items, batch_size):
    return torch.tensor([*items, *[-1] * (batch_size - len(items))])


@pytest.mark.parametrize("seed", range(30))
def test_a_multimodal_loader_does_the_same(seed):
    check_a_chain(partial(BatchLoader, range(COUNT), numbers), torch.Tensor.tolist, seed, legs=6)


def broken_off(index, steps, cfg=CFG, **arguments):
    with Loader(index, cfg, device="cpu", **arguments) as loader:
        list(itertools.islice(loader, steps))
        return loader.state_dict()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_an_ipu_loader_does_the_same_and_a_copy_too(index, poptorch, asynchronous):
    from yolo_data.ipu import IpuLoader

    state = broken_off(index, 2, batch_size=3, rank=0, world_size=4)
    options = {"options": poptorch.Options(), "micro_batch_size": 5, "asynchronous": asynchronous}
    with Loader(index, CFG, batch_size=5, device="cpu") as plain:
        plain.load_state_dict(state)
        with IpuLoader(index, CFG, **options) as loader, copy.copy(plain) as twin:
            open_pass = iter(loader)
            next(open_pass)
            loader.load_state_dict(state)
            for _ in range(2):
                expected = joined(plain)
                assert_same(joined(twin), expected)
                assert_same(joined(b.replace(images=b.images.clone()) for b in loader), expected)


def test_the_pool_holds_a_batch_of_scattered_samples(tmp_path):
    index = open_index(write_dataset(tmp_path, 600, (33, 36)))
    cfg = config(32, block_size=16, mixup=0.5)
    state = broken_off(index, 9, cfg, batch_size=1, rank=0, world_size=60)
    with Loader(index, cfg, batch_size=60, device="cpu") as loader:
        order = joined(loader).indices
        loader.load_state_dict(state)
        assert torch.equal(joined(loader).indices, order[9::10])


def test_more_room_for_boxes_and_a_longer_run_resume(index):
    state = broken_off(index, 3, config(32, {"training.epochs": 5}, close_mosaic=2))
    cfg = config(32, {"training.epochs": 9, "dataset.max_bbox_per_scale": 500}, close_mosaic=2)
    with Loader(index, cfg, device="cpu") as loader:
        expected = list(loader)[3:]
        loader.load_state_dict(state)
        assert_same(joined(loader), joined(expected))


def test_without_strict_the_position_is_kept_where_it_has_a_meaning(index):
    state = {**broken_off(index, 3), "epoch": 7}
    for data, step, words in (
        (index, 6, "at its position"),
        (index.select(fraction=0.5), 0, "start"),
    ):
        with Loader(data, config(32, block_size=16, scale=0.1), batch_size=2) as loader:
            with pytest.raises(DataError, match="strict=False"):
                loader.load_state_dict(state)
            with pytest.warns(DataWarning, match=f"was .* {words}") as caught:
                loader.load_state_dict(state, strict=False)
            assert len(caught) == 1 + (data is not index)
            assert (loader.epoch, loader.state_dict()["step"]) == (7, step)


@pytest.mark.parametrize(
    "earlier", [3, [[1, 2]], [[0, 1, 1]], [[4, 1, 99]], [[1, 1, 1]], [["4", 1, 1]]]
)
def test_damaged_legs_are_refused(index, earlier):
    with Loader(index, CFG) as loader, pytest.raises(DataError):
        loader.load_state_dict({**loader.state_dict(), "version": 2, "earlier": earlier})
