"""Full servers, stalled calls and dead actors. Servers listen on loopback, and Ray is a mock."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.helpers import config
from tests.service.serving import connect, eventually, serving, ticket
from yolo_data import DataError
from yolo_data.service import RemoteLoader, clients
from yolo_data.service.access import Credentials
from yolo_data.service.protocol import FullError, UnavailableError
from yolo_data.service.ray_pool import _ActorLocator

flight = pytest.importorskip("pyarrow.flight")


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
