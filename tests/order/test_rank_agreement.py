"""Ranks that disagree are stopped. One process plays each rank in turn, on a real store."""

import copy
import os
import socket
from dataclasses import replace
from itertools import islice

import pytest
import torch.distributed as dist

from tests.helpers import config, finish, python, write_dataset
from yolo_data import DataError, Loader, open_index
from yolo_data.order.ranks import Order, check_that_ranks_agree


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return open_index(write_dataset(tmp_path_factory.mktemp("data"), 8))


@pytest.fixture(scope="module")
def shorter(index):
    return replace(index.select(images=list(range(5))), origin=index.origin)


@pytest.fixture
def on_rank(tmp_path, monkeypatch):
    """Return a function that runs an epoch as one of three ranks, and gives the loader."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)

    def run(rank, index, /, before=len, **arguments):
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        loader = Loader(index, config(32), device="cpu", **arguments)
        before(loader)
        list(loader)
        return loader

    yield run
    dist.destroy_process_group()


def test_a_rank_with_other_images_is_stopped(on_rank, index, shorter):
    on_rank(2, index)
    on_rank(0, index)
    with pytest.raises(DataError, match=r"rank 1 has 5 samples, and rank 2 has 8.*likely cause"):
        on_rank(1, shorter)


def test_a_loader_is_compared_once(on_rank, index, shorter):
    on_rank(2, index)
    loader = on_rank(1, index)
    list(loader), list(copy.copy(loader))
    on_rank(2, shorter)  # A second comparison by rank 1 would meet this one.


@pytest.mark.parametrize("argument", ["seed", "batch_size"])
def test_a_rank_with_another_seed_or_batch_size_is_stopped(on_rank, index, argument):
    on_rank(0, index, **{argument: 1})
    with pytest.raises(DataError, match=f"{argument}=2 on rank 1, and {argument}=1 on rank 0"):
        on_rank(1, index, **{argument: 2})


def test_the_seed_of_validation_and_a_look_by_one_rank_are_free(on_rank, index, shorter):
    for rank in (0, 1):
        on_rank(rank, index, mode="test", seed=rank, rank=rank, world_size=3)
    next(iter(Loader(shorter, config(32), device="cpu", seed=7)))
    on_rank(1, index)
    on_rank(0, index)


def break_off(loader):
    list(islice(loader, 2))


def test_a_rank_that_is_an_epoch_ahead_is_stopped(on_rank, index):
    on_rank(1, index, batch_size=1)
    on_rank(2, index, lambda loader: next(iter(loader)), batch_size=1)
    with pytest.raises(DataError, match=r"epoch 1 on rank 0, and in epoch 0 on rank 1.*set_epoch"):
        on_rank(0, index, break_off, batch_size=1)


def test_a_broken_pass_is_free_on_all_ranks_or_before_set_epoch_or_in_test_mode(on_rank, index):
    for rank in (0, 1):
        on_rank(rank, index, break_off, batch_size=1)
    on_rank(0, index, lambda loader: (list(loader), loader.set_epoch(4)), batch_size=1)
    on_rank(1, index, lambda loader: (break_off(loader), loader.set_epoch(4)), batch_size=1)
    on_rank(0, index, break_off, mode="test", batch_size=1, rank=0, world_size=3)
    on_rank(1, index, mode="test", batch_size=1, rank=1, world_size=3)


def test_a_rank_with_other_boxes_is_stopped(on_rank, index):
    on_rank(0, index)
    with pytest.raises(DataError, match="rank 0 has 8, with other sizes or boxes"):
        on_rank(1, replace(index, box_rows=index.box_rows[::-1].copy()))


def test_a_dataset_may_change_between_loaders_and_ranks_may_read_others(on_rank, index, shorter):
    for rank in (0, 1):
        on_rank(rank, index)
        on_rank(rank, shorter)
    on_rank(2, replace(shorter, origin="another dataset"))


def test_a_loader_that_is_not_sharded_over_the_group_takes_no_part(on_rank, index, shorter):
    on_rank(0, shorter, mode="test")
    on_rank(0, shorter, world_size=2)
    on_rank(0, index)
    on_rank(1, index)


def test_a_store_that_has_gone_is_no_error(on_rank, index, monkeypatch):
    class Gone:
        def add(self, key, amount):
            raise RuntimeError("Broken pipe")

    with monkeypatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "_get_default_store", Gone)
        on_rank(1, index)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_store_alone(on_rank, index, shorter):
    child = os.fork()
    if not child:
        try:
            check_that_ranks_agree(Order(shorter.origin, 5, "", 4, 0), 3)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0) == (child, 0)
    on_rank(1, index)


def test_the_comparison_never_allocates_without_the_gil(tmp_path, monkeypatch):
    """Python's debugging allocator aborts on that. Otherwise it is a rare crash in any thread."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    program = f"""
import torch.distributed as dist
from yolo_data.order.ranks import Order, check_that_ranks_agree
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
dist.get_world_size = lambda: 2
for rank in (0, 1):
    dist.get_rank = lambda: rank
    check_that_ranks_agree(Order("data", 5 + rank, "", 4, 0), 2)
"""
    status, _, errors = finish(python("-c", program))
    assert status == 1 and "rank 1 has 6 samples, and rank 0 has 5" in errors
