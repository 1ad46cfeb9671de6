"""Tokens, TLS, bad requests and limits. Nothing here listens or connects beyond loopback."""

import json
import pickle
import socket
import threading
from contextlib import ExitStack, closing
from functools import partial

import pytest

from tests.helpers import config, write, write_dataset
from tests.service.serving import (
    ask,
    assert_same_batches,
    connect,
    eventually,
    local_batches,
    serving,
    ticket,
)
from tests.storage.stores import write_certificate
from yolo_data import DataError, DataWarning
from yolo_data.cli import main
from yolo_data.pixels.decoder import HostDecoder
from yolo_data.service import RemoteLoader
from yolo_data.service.access import Certificate, Credentials, Endpoint, Token
from yolo_data.service.client_stream import ClientStream
from yolo_data.service.connection import Connection
from yolo_data.service.protocol import VERSION, FullError, Ticket, decoded

flight = pytest.importorskip("pyarrow.flight")
remote = partial(RemoteLoader, device="cpu")
CFG = config(32)
SECRET = "correct-horse-battery"


def assert_serves(address, data, cfg=CFG, **arguments):
    with remote(address, **arguments) as loader:
        assert_same_batches(loader, local_batches(data, cfg))


def test_a_wrong_token_is_refused_and_never_shown(data, tmp_path, monkeypatch, capfd):
    with serving(data, CFG, endpoint=Endpoint(port=0, token=Token(SECRET))) as address:
        with pytest.raises(DataError, match="needs a token"):
            remote(address)
        for wrong in (SECRET[:-1], SECRET + "x", SECRET.upper()):
            monkeypatch.setenv("YOLO_DATA_TOKEN", wrong)
            with pytest.raises(DataError, match="refused the token") as caught:
                remote(address)
            assert "horse" not in str(caught.value).lower()
        with connect(address, shows_token=False) as client:
            for call in (
                lambda: client.do_get(flight.Ticket(b"{}")).read_all(),
                lambda: list(client.do_action("statistics")),
                client.list_actions,
            ):
                with pytest.raises(flight.FlightUnauthenticatedError):
                    call()
        # A file comes before the environment, and may be saved by any editor.
        assert_serves(address, data, token_file=write(tmp_path / "token", f"\ufeff{SECRET}\r\n"))
        monkeypatch.setenv("YOLO_DATA_TOKEN", SECRET)
        assert_serves(address, data)
    assert "horse" not in f"{capfd.readouterr()}{Endpoint(token=Token(SECRET))}".lower()


@pytest.mark.parametrize(
    "content", ["", "\n", "horse battery", "horsé", "horse".encode("utf-16"), None]
)
def test_a_bad_token_file_is_an_error_that_shows_no_token(tmp_path, content):
    file = tmp_path / "horse"  # As if the token itself had been given for the file's name.
    if content is not None:
        write(file, content)
    with pytest.raises(DataError, match="token file") as caught:
        Token.find(file)
    assert "hors" not in str(caught.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.invalid", "0"])
def test_any_address_but_loopback_needs_a_token_and_tls(host):
    token, certificate = Token(SECRET), Certificate(b"", b"")
    with pytest.raises(DataError, match="needs a token"):
        Endpoint(host, no_tls=True)  # It only checks. No socket is opened.
    with pytest.raises(DataError, match=r"needs TLS.*--no-tls"):
        Endpoint(host, token=token)
    with pytest.raises(DataError, match="Keep one"):
        Endpoint(host, 1, token, certificate, no_tls=True)
    assert Endpoint(host, 1, token, certificate).address(1).startswith("grpc+tls://")
    assert Endpoint(host, 1, token, no_tls=True).address(1).startswith("grpc://")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.8.8", "localhost", "[::1]"])
def test_loopback_needs_neither(host):
    assert Endpoint(host).address(5) == Endpoint(host.strip("[]")).address(5) == f"grpc://{host}:5"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", "127.0.0.1:80"], "host must be"),
        (["--port", "65536"], "port must be"),
        (["--tls-key", __file__], "both a certificate and its key"),
        (["--tls-cert", __file__, "--tls-key", __file__], "not a PEM certificate"),
        (["--max-clients", "0"], "max_clients must be"),
        (["--max-memory-gb", "-1"], "max_memory_gb must be"),
        (["--token", SECRET], "Unknown option --token."),
    ],
)
def test_the_command_refuses_bad_options_before_it_reads_or_listens(capsys, arguments, message):
    assert main(["serve", "--data", "absent", *arguments]) == 1
    errors = capsys.readouterr().err
    assert message in errors and SECRET not in errors


def test_a_port_in_use_is_named(data, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(data), "--device", "cpu", "--port", str(port)]) == 1
    assert f"error: Cannot listen on grpc://127.0.0.1:{port}." in capsys.readouterr().err


def test_tls_serves_only_clients_that_trust_the_certificate(data, tmp_path):
    (cert, key), (other, _) = (write_certificate(tmp_path / name) for name in ("ours", "other"))
    with pytest.raises(DataError, match="not a PEM certificate and its"):
        Certificate.read(other, key)
    endpoint = Endpoint(port=0, token=Token(SECRET), certificate=Certificate.read(cert, key))
    token_file = write(tmp_path / "token", SECRET)
    with serving(data, CFG, endpoint=endpoint) as address:
        assert address.startswith("grpc+tls://")
        plain_address = address.replace("+tls", "")
        with pytest.raises(DataError, match="has no TLS"):  # The token would go in the clear.
            remote(plain_address, token_file=token_file, tls_roots=cert)
        for target, roots in ((address, other), (plain_address, None)):
            with pytest.raises(DataError, match="No server answered"):
                remote(target, token_file=token_file, tls_roots=roots, timeout=0.5)
        assert_serves(address, data, token_file=token_file, tls_roots=cert)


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
        assert_serves(address, data)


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
        assert_serves(address, data)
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
