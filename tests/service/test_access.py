"""The token that a server makes for itself, and the rule of TLS. All sockets are on loopback."""

import os
import pickle
import stat
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.helpers import config
from tests.service.serving import (
    ask,
    assert_same_batches,
    connect,
    local_batches,
    remote,
    serving,
    token_of,
)
from yolo_data import DataError
from yolo_data.cli import main
from yolo_data.config import loader_settings
from yolo_data.service import access, ray_pool
from yolo_data.service.access import Credentials, Endpoint, Token, host_and_port
from yolo_data.service.clients import ServerLimits
from yolo_data.service.connection import Connection
from yolo_data.service.protocol import UnavailableError

flight = pytest.importorskip("pyarrow.flight")
CFG = config(32)
OTHER_HOSTS = ["192.0.2.1", "[2001:db8::1]", "0.0.0.0", "localhost.invalid", "127.0.0.1.invalid"]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return access._token_folders()


@pytest.fixture
def calls(monkeypatch):
    """Put a recorder of addresses and headers in place of Flight's client, so nothing connects."""
    recorded = []

    def client(address, **options):
        def do_action(action, headers):
            recorded.append((address, [value.decode() for _, value in headers]))
            return []

        return SimpleNamespace(do_action=do_action, close=lambda: None)

    monkeypatch.setattr(flight, "FlightClient", client)
    monkeypatch.setattr(flight, "FlightCallOptions", lambda timeout, headers: headers)
    return recorded


def test_a_server_makes_a_token_that_only_its_owner_can_read(data, folders, monkeypatch, capfd):
    with serving(data, CFG) as address:
        (file,) = folders[0].iterdir()
        secret = file.read_text()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
        with connect(address, shows_token=False) as stranger:
            for call in (stranger.list_actions, lambda: list(stranger.do_action("health"))):
                with pytest.raises(flight.FlightUnauthenticatedError):
                    call()
        with monkeypatch.context() as other_user, pytest.raises(DataError, match="needs a token"):
            other_user.setenv("XDG_STATE_HOME", str(data / "absent"))
            remote(address)
        monkeypatch.setenv("YOLO_DATA_TOKEN", "for-the-servers-of-a-cluster")
        with remote(address.replace("127.0.0.1", "localhost")) as loader:
            assert_same_batches(loader, local_batches(data, CFG))
            assert secret.encode() not in pickle.dumps(loader)
    assert not file.exists()
    printed = str(capfd.readouterr())
    assert str(file) in printed and secret not in printed


def test_a_client_waits_for_the_token_of_a_server_that_has_restarted(data):
    with serving(data, CFG) as address:
        earlier_token, connection = token_of(address), Connection(address, Credentials(), 60)
    with serving(data, CFG, endpoint=Endpoint(port=host_and_port(address)[1])), closing(connection):
        assert token_of(address) != earlier_token
        with pytest.raises(UnavailableError, match="restarted"):
            connection.act("health")
        assert ask(address, "health")["ok"]


def test_a_server_asks_clients_to_wait_until_its_token_is_written(data, monkeypatch):
    from yolo_data.service import server

    def leave_token(token, host, port):
        with pytest.raises(UnavailableError, match="starting"):
            ask(f"grpc://{host}:{port}", "health")
        return access.leave_token(token, host, port)

    monkeypatch.setattr(server, "leave_token", leave_token)
    with serving(data, CFG) as address:
        assert ask(address, "health")["ok"]


def test_a_token_is_kept_only_in_a_private_folder(data, folders, monkeypatch):
    folders[0].mkdir(parents=True)
    folders[0].chmod(0o755)
    with serving(data, CFG) as address:
        assert [len(os.listdir(folder)) for folder in folders] == [0, 1]
        assert ask(address, "health")["ok"]
    folders[1].chmod(0o777)
    with pytest.raises(DataError, match=r"cannot keep its token.*YOLO_DATA_TOKEN"):  # noqa: SIM117
        with serving(data, CFG):
            pass


def test_a_token_that_was_found_goes_only_to_its_own_socket(calls):
    token = Token.new()
    access.leave_token(token, "127.0.0.1", 5)
    sockets = ["127.0.0.1:6", "127.0.0.2:5", "[::1]:5", *(f"{host}:5" for host in OTHER_HOSTS)]
    addresses = [f"{scheme}://{each}" for each in sockets for scheme in ("grpc", "grpc+tls")]
    for address in (*addresses, "grpc://localhost:5"):
        Connection(address, Credentials(no_tls=True), 1).act("health")
    assert calls == [(each, []) for each in addresses] + [("grpc://127.0.0.1:5", [token.header])]


@pytest.mark.parametrize("host", OTHER_HOSTS)
def test_a_client_calls_another_host_only_with_tls_or_no_tls(host, calls):
    with pytest.raises(DataError, match=r"has no TLS.*no_tls=True"):
        remote(f"grpc://{host}:5")
    with pytest.raises(DataError, match="no_tls must be True or False"):
        remote(f"grpc://{host}:5", no_tls="false")
    assert not calls
    for scheme, no_tls in (("grpc", True), ("grpc+tls", False)):
        with pytest.raises(DataError, match="not valid JSON"):  # The recorder's empty answer.
            remote(f"{scheme}://{host}:5", no_tls=no_tls)
        assert calls[-1][0] == f"{scheme}://{host}:5"


def test_the_command_serves_another_host_only_with_tls_or_no_tls(monkeypatch, capsys):
    monkeypatch.setenv("YOLO_DATA_TOKEN", "given")
    command = ["serve", "--data", "absent", "--host", "192.0.2.1"]  # No data, so it never listens.
    for flags, message in (([], "needs TLS"), (["--no-tls"], "does not exist")):
        assert main([*command, *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("no_tls", [False, True])
def test_an_actor_of_a_cluster_secures_its_server(data, folders, monkeypatch, no_tls):
    pytest.importorskip("cryptography")
    node = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    monkeypatch.setitem(sys.modules, "ray.util", node)
    endpoint, limits = Endpoint(port=0, no_tls=no_tls), ServerLimits()
    served = ray_pool.ServedData(data, loader_settings(CFG), "cpu", None)
    actor = ray_pool._ServerActor(lambda: served, False, endpoint, False, limits)
    with closing(actor._server):
        found = actor.access_or_problem()
        assert found.address.startswith("grpc://" if no_tls else "grpc+tls://")
        assert ask(found.address, "health", Credentials(found.token, found.tls_roots))["ok"]
        with pytest.raises(DataError, match="needs a token"):
            ask(found.address, "health", Credentials(None, found.tls_roots))
    assert found.token.secret not in repr(found)
