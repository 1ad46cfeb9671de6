"""Full servers, stalled calls and dead actors. Servers listen on loopback, and Ray is a mock."""

import sys
import warnings
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.helpers import config
from tests.service.serving import (
    ask,
    assert_same_batches,
    assert_serves,
    connect,
    eventually,
    local_batches,
    remote,
    serving,
    ticket,
)
from yolo_data import DataError
from yolo_data.service import RemoteLoader, clients
from yolo_data.service.access import Credentials
from yolo_data.service.clients import ClientStream
from yolo_data.service.connection import Connection
from yolo_data.service.protocol import FullError, Ticket, UnavailableError, decoded
from yolo_data.service.ray_pool import _ActorLocator

flight = pytest.importorskip("pyarrow.flight")
CFG = config(32)


@pytest.mark.filterwarnings("ignore:.*turned a client away")
@pytest.mark.parametrize("flag", ["max-clients", "max-memory-gb"])
def test_a_full_server_makes_a_client_wait_until_another_is_idle(data, clock, monkeypatch, flag):
    with serving(data, CFG) as address, remote(address) as loader:
        list(loader)
        needed_gb = ask(address, "statistics")["reserved_bytes"] / 1e9
    limit = {"max_clients": 1} if flag == "max-clients" else {"max_memory_gb": 1.5 * needed_gb}
    code = FullError.CLIENTS if flag == "max-clients" else FullError.MEMORY
    with serving(data, CFG, **limit) as address, remote(address) as first:
        batches = list(first)
        with closing(Connection(address, Credentials(), 60)) as second:
            request = decoded(Ticket, ticket(address), "client")
            with pytest.raises(FullError, match=f"^it is full.*{flag}") as caught:  # noqa: SIM117
                with second.reply_to(request) as chunks:
                    list(chunks)
        assert caught.value.code == code
        monkeypatch.setattr(ClientStream, "idle_seconds", 6)  # Each client now yields to the other.
        assert_serves(address, data, CFG)
        batches += [batch for _ in range(4) for batch in first]  # It lost only work done ahead.
        assert_same_batches(batches, local_batches(data, CFG, 5))


def test_a_client_that_could_never_fit_is_told_at_once(data):
    with serving(data, CFG, max_memory_gb=1e-5) as address, remote(address) as loader:
        with pytest.raises(DataError, match=r"needs .* GB, and --max-memory-gb is 1e-05"):
            list(loader)
        assert ask(address, "statistics")["clients"] == 0


def test_a_client_that_vanishes_is_forgotten(data, clock):
    with serving(data, CFG) as address, connect(address) as client:
        assert len(client.do_get(flight.Ticket(ticket(address))).read_all()) == 4
        assert ask(address, "statistics")["reserved_bytes"]
        clock.now += 61
        eventually(lambda: ask(address, "statistics")["reserved_bytes"] == 0)


def test_a_client_that_stops_reading_holds_up_no_other(data):
    cfg = config(256)
    with serving(data, cfg) as address, connect(address) as client:
        reader = client.do_get(flight.Ticket(ticket(address, stop=None, count=1000)))
        try:
            reader.read_chunk()
            assert_serves(address, data, cfg)
            assert ask(address, "statistics")["batches"] < 1000
        finally:
            reader.cancel()


@pytest.mark.filterwarnings("ignore:.*turned a client away")
def test_calls_that_are_left_open_are_limited_for_each_client_and_in_all(data):
    with serving(data, config(256), max_clients=2) as address, connect(address) as client:

        def call(name):
            request = ticket(address, client=name, stop=None, count=1000)
            return client.do_get(flight.Ticket(request))

        readers = [call("first") for _ in range(4)]
        try:
            with pytest.raises(flight.FlightUnavailableError, match="this client has 4 calls"):
                call("first")
            readers += [call("second") for _ in range(4)]
            with pytest.raises(flight.FlightUnavailableError, match="full, with 8 calls"):
                call("third")
        finally:
            for reader in readers:
                reader.cancel()


def test_both_sides_warn_once_that_a_server_is_full(data, clock, monkeypatch):
    refusals, stream_for = [], clients.Clients.stream_for

    def refusing_twice(self, request):
        try:
            return stream_for(self, request)
        except FullError as error:
            refusals.append(error)
            if len(refusals) == 2:
                clock.now += 6  # The other client is then idle.
            raise

    monkeypatch.setattr(clients.Clients, "stream_for", refusing_twice)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with serving(data, config(32), max_clients=1) as address, connect(address) as other:
            other.do_get(flight.Ticket(ticket(address))).read_all()
            with RemoteLoader(address, device="cpu") as loader:
                assert len([*loader, *loader]) == 12
    messages = [str(each.message) for each in caught if "--max-clients" in str(each.message)]
    assert len(refusals) == len(messages) == 2
    assert messages[0].startswith("The server") and messages[1].startswith(address)


@pytest.mark.filterwarnings("ignore:The server turned")
def test_the_calls_of_a_stopped_client_expire(data, clock):
    with serving(data, config(256), max_clients=1) as address, connect(address) as client:

        def is_served(seconds_later=0):
            clock.now += seconds_later
            try:
                return len(client.do_get(flight.Ticket(ticket(address, client="new"))).read_all())
            except flight.FlightUnavailableError:
                return False

        request = flight.Ticket(ticket(address, stop=None, count=1000))
        with connect(address) as stopped:
            readers = [stopped.do_get(request) for _ in range(4)]
            try:
                assert not is_served()
                eventually(lambda: is_served(seconds_later=21))
            finally:
                for reader in readers:
                    reader.cancel()


def test_a_call_that_the_server_is_working_on_does_not_expire(clock, monkeypatch):
    monkeypatch.setattr(clients, "_CALLS_PER_CLIENT", 1)
    in_progress = clients.Calls(max_clients=2)

    def messages():
        clock.now += 21
        with pytest.raises(UnavailableError, match="this client has"):
            in_progress.check_limits("a")
        yield "message"

    for _ in in_progress.counted("a", messages()):
        clock.now += 21
        in_progress.check_limits("a")


@pytest.mark.parametrize(
    ("release", "name", "outcome"),
    [
        ("2.10", "RayActorError", DataError),
        ("2.10", "GetTimeoutError", UnavailableError),
        ("installed", "ActorDiedError", DataError),
        ("installed", "ActorUnschedulableError", DataError),
        ("installed", "ActorUnavailableError", UnavailableError),
        ("installed", "RaySystemError", UnavailableError),
    ],
)
def test_only_an_actor_that_is_gone_for_good_fails_at_once(monkeypatch, release, name, outcome):
    exceptions = SimpleNamespace(**vars(pytest.importorskip("ray.exceptions")))
    if release == "2.10":
        for later in ("ActorDiedError", "ActorUnavailableError"):
            vars(exceptions).pop(later, None)
    if not hasattr(exceptions, name):
        pytest.skip(f"this Ray has no {name}")
    arguments = {"ActorUnavailableError": ("why", None), "ActorDiedError": (), "RayActorError": ()}
    error = getattr(exceptions, name)(*arguments.get(name, ["why"]))
    monkeypatch.setitem(
        sys.modules, "ray", Mock(exceptions=exceptions, get=Mock(side_effect=error))
    )
    with pytest.raises(outcome):
        _ActorLocator("Ray actor 0", Mock()).locate(Credentials(), 1)
