"""Bad requests, plain Flight clients, and other versions of the protocol."""

import json
import pickle
from functools import partial

import pytest

from tests.helpers import config
from tests.service.serving import (
    ask,
    assert_serves,
    connect,
    local_batches,
    remote,
    serving,
    ticket,
)
from yolo_data import DataError
from yolo_data.service.protocol import VERSION

flight = pytest.importorskip("pyarrow.flight")
CFG = config(32)


def test_bad_requests_are_refused_and_the_server_goes_on(data):
    with serving(data, CFG, max_batch_size=8) as address, connect(address) as client:
        changed = partial(ticket, address)
        requests = {
            b"": "not valid JSON",
            pickle.dumps({"version": 1}): "not valid JSON",
            b"[" * 4000: "nested too deeply|not valid JSON",
            b"[]": "must be a JSON object",
            b" " * 8_000_000: "has 8000000 bytes, and may have 4096",
            changed(version=1): "protocol version 1",
            changed(path=str(data)): "must have the keys",
            changed(mode="../val"): "mode must be",
            changed(mode=["\ud800é" * 200]): "mode must be",
            changed(batch_size=9): "--max-batch-size is 8",
            changed(batch_size=True): "batch_size must be",
            changed(seed=0.5): "seed must be",
            changed(rank=1): "rank must be",
            changed(world_size=10**30): "world_size must be",
            changed(epoch=-1): "epoch must be",
            changed(client=[]): "client must be",
            changed(count=10**6): "count must be",
            changed(count=7): "stop must be",
            changed(stop=7): "outside an epoch of 6 steps",
            changed(step=6, stop=None): "outside an epoch",
        }
        for request, message in requests.items():
            with pytest.raises(flight.FlightServerError, match=message) as caught:
                client.do_get(flight.Ticket(request)).read_all()
            assert "Traceback" not in str(caught.value)
        with pytest.raises(flight.FlightServerError, match="The actions are"):
            list(client.do_action("shutdown"))
        with pytest.raises(flight.FlightUnavailableError, match="not the one described"):
            client.do_get(flight.Ticket(changed(digest="stale"))).read_all()
        assert ask(address, "statistics")["refusals"] == len(requests) + 1
        with pytest.raises(DataError, match="batch_size is 9, and --max-batch-size is 8"):
            remote(address, batch_size=9)
        assert_serves(address, data, CFG)


def test_any_flight_client_can_read_any_position(data):
    expected = local_batches(data, CFG, 2)
    with serving(data, CFG) as address, connect(address) as client:
        for step, stop, count in ((2, 4, 2), (3, 4, 1), (0, 6, 1), (5, 6, 1), (5, None, 3)):
            request = flight.Ticket(ticket(address, step=step, stop=stop, count=count))
            table = client.do_get(request).read_all().to_pydict()
            for name in expected[0]._fields:
                batches = [getattr(batch, name) for batch in expected[step : step + count]]
                assert table[name] == [row.flatten().tolist() for each in batches for row in each]


@pytest.mark.parametrize("version", [VERSION - 1, VERSION + 1])
def test_a_client_and_a_server_of_different_versions_refuse_each_other(data, monkeypatch, version):
    class OtherRelease(flight.FlightServerBase):
        def do_action(self, context, action):
            return [json.dumps({"version": version}).encode()]

    def as_another_release(message):
        return json.dumps({"version": version, **vars(message)}).encode()

    remedy = f"speaks protocol version {version}, and not {VERSION}. Install the same release"
    with OtherRelease("grpc://127.0.0.1:0") as server:  # noqa: SIM117
        with pytest.raises(DataError, match=f"The server {remedy}"):
            remote(f"grpc://127.0.0.1:{server.port}")
    monkeypatch.setattr("yolo_data.service.connection.encoded", as_another_release)
    with serving(data, CFG) as address, pytest.raises(DataError, match=f"The client {remedy}"):
        remote(address)
