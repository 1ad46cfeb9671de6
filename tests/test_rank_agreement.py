"""Ranks whose indexes differ are told so. One process plays each rank in turn, on a real store."""

import copy
import os
import socket
from dataclasses import replace

import pytest
import torch.distributed as dist

from tests.helpers import config, write_dataset
from yolo_data import DataWarning, Loader, open_index
from yolo_data.order.agreement import warn_if_ranks_differ


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return open_index(write_dataset(tmp_path_factory.mktemp("data"), 8))


@pytest.fixture(scope="module")
def shorter(index):
    return replace(index.select(images=list(range(5))), origin=index.origin)


@pytest.fixture
def on_rank(tmp_path, monkeypatch):
    """Return a function that takes a first batch as one of three ranks, and gives the loader."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)

    def run(rank, index, **arguments):
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        loader = Loader(index, config(32), device="cpu", **arguments)
        next(iter(loader))
        return loader

    yield run
    dist.destroy_process_group()


def test_a_rank_with_other_images_is_told_once(on_rank, index, shorter):
    on_rank(2, index)
    on_rank(0, index)
    with pytest.warns(DataWarning, match="rank 1 has 5 images, and rank 2 has 8.*likely cause"):
        loader = on_rank(1, shorter)
    on_rank(2, index)  # A second comparison by rank 1 would meet this one.
    list(loader)
    list(copy.copy(loader))


def test_a_rank_with_other_boxes_is_told(on_rank, index):
    on_rank(0, index)
    with pytest.warns(DataWarning, match="rank 0 has 8, with other sizes or boxes"):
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
            warn_if_ranks_differ(shorter, 3)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    on_rank(1, index)
