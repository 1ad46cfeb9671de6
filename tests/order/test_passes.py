"""Passes that are broken off, looks, and a process group that is made after the loader."""

import copy
import socket
from contextlib import ExitStack, contextmanager
from itertools import islice, zip_longest

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.helpers import config, loader_threads, write_dataset
from tests.service.serving import serving
from yolo_data import DataError, Loader
from yolo_data.multimodal import BatchLoader

IMAGES, STEPS = 19, 10
KINDS = ("local", "remote", "multimodal")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), IMAGES)


def indices_of(batch):
    return batch.indices.tolist()


def as_list(items, batch_size):
    return list(items)


@contextmanager
def loaders_of(kind, data):
    """Give a function that makes loaders, whose batches are lists of the samples' numbers."""
    with ExitStack() as stack:
        if kind == "remote":
            pytest.importorskip("pyarrow.flight")
            from yolo_data.service import RemoteLoader

            address = stack.enter_context(serving(data, config(16)))

        def make(mode="train", batch_size=2, **arguments):
            arguments["batch_size"] = batch_size
            usual = {"mode": mode, "device": "cpu", "transform": indices_of, "verbose": False}
            if kind == "local":
                loader = Loader(data, config(16), **usual, **arguments)
            elif kind == "remote":
                loader = RemoteLoader(address, **usual, **arguments)
            else:
                loader = BatchLoader(range(IMAGES), as_list, shuffle=mode == "train", **arguments)
            return stack.enter_context(loader)

        yield make


@pytest.fixture(params=KINDS)
def each(request, data):
    with loaders_of(request.param, data) as make:
        yield make


@pytest.fixture
def new():
    """The rules lie in the loaders' base class, so the cheapest loader shows the rarer ones."""
    with loaders_of("multimodal", None) as make:
        yield make


def epochs(loader, count):
    return [list(loader) for _ in range(count)]


def take(loader, count):
    return list(islice(loader, count))


def position(loader):
    state = loader.state_dict()
    return state["epoch"], state["step"]


def test_a_loop_that_stops_early_goes_through_the_epochs(each):
    loader, whole = each(), epochs(each(), 4)
    for epoch in range(3):
        assert take(loader, 3) == whole[epoch][:3]
        assert position(loader) == (epoch, 3) and loader.epoch == epoch
    resumed = each()
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == whole[2][3:] and list(loader) == whole[3]


def test_a_loop_that_takes_a_first_batch_at_each_step_gets_new_ones(each):
    loader, whole = each(), epochs(each(), 4)
    firsts = [next(iter(loader)) for _ in range(5)]
    assert firsts == [whole[epoch][0] for epoch in (0, 0, 1, 2, 3)]
    assert position(loader) == (3, 1)


def test_validation_always_covers_the_split(each):
    loader, whole = each("test"), list(each("test"))
    for count in (1, 1, 1, 2, 5):
        assert take(loader, count) == whole[:count]
    assert list(loader) == whole
    loader.load_state_dict({**loader.state_dict(), "epoch": 0, "step": 4})
    assert take(loader, 2) == whole[4:6]
    loader.set_epoch(0)
    assert list(loader) == whole


@pytest.mark.parametrize(("mode", "skipped"), [("train", 3), ("test", 0)])
def test_a_copy_after_a_break_resumes_training_and_restarts_validation(data, mode, skipped):
    with loaders_of("local", data) as make:
        loader = make(mode)
        take(loader, 3)
        with copy.copy(loader) as twin:
            assert list(twin) == list(make(mode))[skipped:]


@pytest.mark.parametrize("batch_size", [2, IMAGES])
@pytest.mark.parametrize("seed", range(10))
def test_single_looks_leave_no_trace_in_any_run(new, seed, batch_size):
    """One of two loaders is looked at, between all its passes and within them."""
    watched, plain = new(batch_size=batch_size), new(batch_size=batch_size)
    rng, states = np.random.default_rng(seed), [plain.state_dict()]

    def look():
        next(iter(watched))
        assert watched.state_dict() == plain.state_dict()

    for _ in range(12):
        move, number = rng.integers(4), int(rng.integers(len(states)))
        for loader in (watched, plain):
            if move == 0:
                loader.set_epoch(number)
            elif move == 1:
                loader.load_state_dict(states[number])
        look()
        stop = rng.integers(2, STEPS + 3)
        for count, (batch, expected) in enumerate(zip_longest(watched, plain), 1):
            assert batch == expected
            states.append(plain.state_dict())
            if len(plain) > 1 and count > 1 and position(plain)[1] > 0:
                look(), look()
            if count == stop < len(plain):
                break
        assert watched.state_dict() == plain.state_dict()


def test_a_look_within_a_pass_keeps_the_position_from_its_first_batch_on(each):
    loader, whole = each(), epochs(each(), 2)
    for step, batch in enumerate(loader):
        kept_iterator = iter(loader)
        next(kept_iterator)
        assert batch == whole[0][step] and position(loader) == divmod(step + 1, STEPS)
        if step == 4:
            break
    assert position(loader) == (0, 5)


def test_an_iterator_that_is_kept_counts_as_one_that_is_dropped(new):
    loader, whole, kept = new(), epochs(new(), 3), []
    for count, epoch in ((1, 0), (3, 0), (3, 1), (STEPS, 2)):
        kept.append(iter(loader))
        assert take(kept[-1], count) == whole[epoch][:count]
    assert position(loader) == (3, 0)


def test_set_epoch_decides_after_a_break_and_may_be_repeated_within_a_pass(new):
    loader, whole = new(), epochs(new(), 3)
    for epoch in (0, 0, 1):
        loader.set_epoch(epoch)
        assert take(loader, 3) == whole[epoch][:3]
    for _ in loader:
        loader.set_epoch(loader.epoch)
    assert position(loader) == (3, 0)


def test_accelerate_ends_an_epoch_of_which_one_batch_is_left(new):
    accelerate = pytest.importorskip("accelerate")
    loader, whole = new(), epochs(new(), 2)
    assert list(accelerate.skip_first_batches(loader, STEPS - 1)) == whole[0][-1:]
    assert list(loader) == whole[1]


@pytest.fixture
def join_group(tmp_path, monkeypatch):
    """Return a function that makes this process pose as one rank of two."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.

    def join(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        monkeypatch.setattr(dist, "get_rank", lambda: rank)

    yield join
    if dist.is_initialized():
        dist.destroy_process_group()


def test_a_loader_takes_its_ranks_from_a_later_group_unless_they_were_given(each, join_group):
    expected = epochs(each(rank=1, world_size=2), 2)
    early, measured, alone, validating = each(), each(), each(world_size=1), each("test")
    kept_iterator = iter(early)
    next(kept_iterator)
    join_group(1)
    assert list(early) == expected[0]
    assert (len(measured), len(alone), len(validating)) == (STEPS // 2, STEPS, STEPS)
    with pytest.raises(DataError, match="joined a group during this pass"):
        next(kept_iterator)
    dist.destroy_process_group()
    assert list(early) == expected[1] and early.state_dict()["run"]["world_size"] == 2


@pytest.mark.parametrize("step", [1, 4])
def test_a_state_that_is_loaded_before_the_group_resumes_exactly(each, join_group, step):
    given, early = each(rank=1, world_size=2), each()
    state = {**given.state_dict(), "step": step}
    expected = list(given)[step:]
    early.load_state_dict(state)
    join_group(1)
    assert early.state_dict() == state and list(early) == expected


def test_the_threads_of_the_earlier_share_end_and_a_closed_loader_stays_closed(data, join_group):
    with loaders_of("local", data) as make:
        loader, closed = make(), make()
        list(loader), closed.close()
        join_group(0)
        assert len(loader) == STEPS // 2 and not loader_threads()
        with pytest.raises(DataError, match="closed"):
            list(closed)


def test_a_launcher_that_names_no_rank_must_be_followed_by_a_group(new, join_group, monkeypatch):
    expected = list(new(rank=1, world_size=2))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(DataError, match="no rank is set"):
        list(new())
    loader = new()
    next(iter(loader))
    join_group(1)
    assert list(loader) == expected


@pytest.mark.gpu
def test_a_loader_moves_to_the_gpu_that_its_rank_chooses(data, join_group):
    if torch.cuda.device_count() < 2:
        pytest.skip("It needs two GPUs.")
    with Loader(data, config(16)) as found, Loader(data, config(16), device="cuda:0") as given:
        join_group(1)
        with torch.cuda.device(1):
            assert [next(iter(each)).images.device.index for each in (found, given)] == [1, 0]
