"""Full servers, stalled calls and dead actors. Servers listen on loopback, and Ray is a mock."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.helpers import config, write_dataset
from tests.service.serving import connect, eventually, serving, ticket
from yolo_data import DataError
from yolo_data.service import RemoteLoader, calls, clients
from yolo_data.service.access import Credentials
from yolo_data.service.protocol import UnavailableError
from yolo_data.service.ray_pool import _ActorLocator

flight = pytest.importorskip("pyarrow.flight")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 23)


def test_both_sides_warn_once_that_a_server_is_full(data, monkeypatch):
    refusals, make_room = [], clients.Clients._make_room

    def refusing_twice(self, byte_count):
        monkeypatch.setattr(clients, "_YIELD_SECONDS", 1e9 if len(refusals) < 2 else 0)
        try:
            make_room(self, byte_count)
        except UnavailableError as error:
            refusals.append(str(error))
            raise

    monkeypatch.setattr(clients.Clients, "_make_room", refusing_twice)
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
def test_the_calls_of_a_stopped_client_expire(data, monkeypatch):
    monkeypatch.setattr(calls, "_EXPIRY_SECONDS", 1e9)
    monkeypatch.setattr(clients, "_YIELD_SECONDS", 0)
    with serving(data, config(256), max_clients=1) as address, connect(address) as client:

        def is_served():
            try:
                return len(client.do_get(flight.Ticket(ticket(address, client="new"))).read_all())
            except flight.FlightUnavailableError:
                return False

        request = flight.Ticket(ticket(address, stop=None, count=1000))
        with connect(address) as stopped:
            readers = [stopped.do_get(request) for _ in range(4)]
            try:
                assert not is_served()
                monkeypatch.setattr(calls, "_EXPIRY_SECONDS", 0.2)
                eventually(is_served)
            finally:
                for reader in readers:
                    reader.cancel()


def test_a_call_that_the_server_is_working_on_does_not_expire(monkeypatch):
    monkeypatch.setattr(calls, "_EXPIRY_SECONDS", -1)
    monkeypatch.setattr(calls, "_CALLS_PER_CLIENT", 1)
    in_progress = calls.Calls(max_clients=2)

    def messages():
        with pytest.raises(UnavailableError, match="this client has"):
            in_progress.check_room("a")
        yield "message"

    for _ in in_progress.counted("a", messages()):
        in_progress.check_room("a")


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
