"""Servers in this process that hang, fail, stay away or come back changed."""

import socket
import threading
from contextlib import ExitStack

import pytest

from tests.helpers import config, write_dataset
from tests.service.serving import (
    assert_same_batches,
    eventually,
    local_batches,
    remote,
    serving,
)
from yolo_data import DataError, DataWarning
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.service.access import Endpoint
from yolo_data.service.connection import Connection

pytestmark = pytest.mark.slow

pytest.importorskip("pyarrow.flight")
CFG = config(32)


@pytest.mark.filterwarnings("ignore:A request failed", "ignore:.*has sent no batch")
@pytest.mark.parametrize("fault", ["raises", "blocks"])
def test_work_leaves_a_server_that_answers_but_cannot_make_batches(data, monkeypatch, fault):
    cfg, decode, mended = config(32), HostDecoder.decode, threading.Event()
    broken = write_dataset(data.parent / fault, 23)
    tries = []

    def faulty_decode(self, image_id, *arguments):
        if self.index.path(image_id).startswith(str(broken)):
            tries.append(image_id)
            if fault == "raises":
                raise MemoryError
            mended.wait()
        return decode(self, image_id, *arguments)

    monkeypatch.setattr(HostDecoder, "decode", faulty_decode)
    with serving(broken, cfg) as bad, serving(data, cfg) as good:
        try:
            with remote([bad, good], timeout=6) as loader:
                batches = list(loader)
                eventually(lambda: tries)
                batches += [batch for _ in range(7) for batch in loader]
                mended.set()
        finally:
            mended.set()
    assert_same_batches(batches, local_batches(data, cfg, 8))


@pytest.mark.filterwarnings("ignore:.*has sent no batch")
def test_servers_that_hang_together_do_not_each_sit_on_the_same_work(data, monkeypatch):
    from yolo_data.service.server import Server

    hung, mended, tickets = set(), threading.Event(), []
    answer, stream_for, reply_to = Server._answer, Server.do_get, Connection.reply_to

    def unless_hung(method):
        def call(server, *arguments):
            if server.address in hung:
                mended.wait()
            return method(server, *arguments)

        return call

    monkeypatch.setattr(Server, "_answer", unless_hung(answer))
    monkeypatch.setattr(Server, "do_get", unless_hung(stream_for))
    monkeypatch.setattr(
        Connection, "reply_to", lambda self, t: tickets.append((self, t)) or reply_to(self, t)
    )
    with ExitStack() as stack:
        addresses = [stack.enter_context(serving(data, CFG)) for _ in range(5)]
        loader = stack.enter_context(remote(addresses, timeout=6, buffer_gb=1e-9))
        stack.callback(mended.set)
        batches = iter(loader)
        taken = [next(batches)]
        eventually(lambda: len({connection.address for connection, _ in tickets}) == 5)
        last_needed, _ = max(tickets, key=lambda pair: pair[1].epoch)
        hung.update(set(addresses) - {last_needed.address})
        del tickets[:]
        taken += [*batches, *loader, *loader]
    assert_same_batches(taken, local_batches(data, CFG, 3))
    assert sum(connection.address in hung for connection, _ in tickets) <= 2


def test_a_server_that_stays_away_is_named_once(data, clock, capsys):
    with socket.socket() as closed, serving(data, CFG) as address:
        closed.bind(("127.0.0.1", 0))
        absent = f"grpc://127.0.0.1:{closed.getsockname()[1]}"
        with remote([address, absent], timeout=300) as loader, pytest.warns(DataWarning) as caught:
            list(loader)
            assert not len(caught)
            clock.now += 301
            eventually(lambda: list(loader) and len(caught))
            list(loader)
    assert f"from {address}, {absent} (not up yet)." in capsys.readouterr().err
    assert [str(each.message).partition(" (")[0] for each in caught] == [
        f"{absent} has sent no batch for 300 s"
    ]


def test_a_batch_that_outlasts_a_call_still_arrives(data, monkeypatch):
    expected, decode, calls = local_batches(data, CFG), HostDecoder.decode, set()
    reply_to = Connection.reply_to

    def slow_decode(self, image_id, *arguments):
        eventually(lambda: len(calls) > 1)
        return decode(self, image_id, *arguments)

    monkeypatch.setattr(HostDecoder, "decode", slow_decode)
    monkeypatch.setattr(
        Connection, "reply_to", lambda self, t: calls.add(self) or reply_to(self, t)
    )
    with serving(data, CFG) as address, remote(address, timeout=6) as loader:
        assert_same_batches(loader, expected)


def test_a_server_that_restarts_with_another_recipe_is_refused(data):
    with serving(data, CFG) as address:
        loader = remote(address)
        list(loader)
    endpoint = Endpoint(port=int(address.rpartition(":")[2]))
    refusal = pytest.raises(DataError, match=r"after a restart.* scale is 0\.5 and 0\.1")
    with serving(data, config(32, scale=0.1), endpoint=endpoint), loader, refusal:
        for _ in range(9):
            list(loader)
