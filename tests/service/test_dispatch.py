"""Sharing work between servers, simulated without threads or sockets."""

import random

import numpy as np
import pytest

from tests.helpers import config, recipe_of
from yolo_data.order.share import EpochShare
from yolo_data.plan import Planner
from yolo_data.service.dispatch import Dispatch, block_cuts


@pytest.mark.parametrize("seed", range(40))
def test_every_batch_arrives_once_and_within_the_window_whatever_fails(seed):
    rng = random.Random(seed)
    world_size, servers, room = rng.randint(1, 3), rng.randint(1, 5), rng.choice([0, 3, 50, 999])
    sizes = rng.randint(1, 3000), rng.choice([7, 16, 600])
    share = EpochShare(*sizes, rng.randrange(world_size), world_size)
    wanted = rng.randrange(2 * share.steps)
    dispatch, end = Dispatch(share, 512, wanted, servers, room), wanted + 3 * share.steps
    calls, held, dead = {}, set(), set()
    for tick in range(200_000):
        server, now = rng.randrange(servers), tick / 100
        if wanted in held and rng.random() < 0.5:
            held.remove(wanted)
            wanted += 1
        if wanted == end:
            return
        if server in dead:
            continue
        if calls.get(server) and rng.random() < 0.03:  # Only a call can fail.
            dispatch.failed(server, rng.random(), now)
            calls.pop(server, None)
            dead |= {server} if len(dead) < servers - 1 and rng.random() < 0.3 else set()
        elif calls.get(server):
            number = calls[server].pop(0)
            assert wanted <= number < wanted + max(room, 1) and number not in held
            held.add(number)
            dispatch.arrived(server)
        elif claim := dispatch.claim(server, wanted, now):
            calls[server] = list(range(claim.first, claim.first + claim.size))
            if servers > 1:
                assert claim.first + claim.size <= claim.stop
                assert claim.first // share.steps == (claim.stop - 1) // share.steps
    pytest.fail("The caller waits for ever.")


def simulated_rate(servers, room):
    """Each server makes one batch a tick, and the caller takes batches as soon as it can."""
    dispatch, held, wanted = Dispatch(EpochShare(5120, 32), 512, 0, servers, room), set(), 0
    for tick in range(1000):
        for server in range(servers):
            claim = dispatch.claim(server, wanted, tick)
            if claim and claim.size:
                held.add(claim.first)
                dispatch.arrived(server)
        while wanted in held:
            wanted += 1
    return wanted / 1000


@pytest.mark.parametrize("servers", [1, 2, 4])
def test_a_block_of_room_for_each_further_server_keeps_all_busy(servers):
    assert simulated_rate(servers, 16 * (servers - 1) + 4) > 0.97 * servers
    assert simulated_rate(servers, 4) < 1.3


def test_a_server_that_sat_on_its_work_rests_unless_it_is_the_only_one():
    dispatch = Dispatch(EpochShare(5120, 32), 512, 0, 2, 99)
    assert [dispatch.claim(server, 0, 0).first for server in (0, 1)] == [0, 16]
    dispatch.failed(0, 20, 20)
    assert dispatch.claim(0, 0, 21) is None
    assert dispatch.claim(1, 0, 21).first == 0
    assert dispatch.claim(0, 0, 61).first == 16
    dispatch.failed(0, 20, 81), dispatch.failed(1, 0, 81)
    assert dispatch.claim(0, 0, 82).first == 0


@pytest.mark.parametrize(("batch_size", "most"), [(1, 1.0), (16, 1.04), (64, 1.15)])
def test_cuts_follow_the_planners_blocks(batch_size, most):
    share = EpochShare(64 * 157, batch_size)
    planner = Planner(np.full((share.image_count, 2), 32), recipe_of(config(32), True), 0)
    cuts = block_cuts(share, 512)
    ranges = (planner.batches(share, 0, a, 999, b) for a, b in zip([0, *cuts], cuts))
    decodes = sum(len(np.unique(next(plans).samples.image_ids)) for plans in ranges)
    assert len(cuts) == 20 and decodes <= most * share.image_count
