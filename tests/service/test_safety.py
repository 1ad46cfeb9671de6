"""Tokens, TLS and the options of a server. Nothing listens or connects beyond loopback."""

import socket

import pytest

from tests.helpers import config, write
from tests.service.serving import (
    assert_serves,
    connect,
    remote,
    serving,
)
from tests.storage.stores import write_certificate
from yolo_data import DataError
from yolo_data.cli import main
from yolo_data.service.access import Certificate, Endpoint, Token

flight = pytest.importorskip("pyarrow.flight")
CFG = config(32)
SECRET = "correct-horse-battery"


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
        assert_serves(
            address, data, CFG, token_file=write(tmp_path / "token", f"\ufeff{SECRET}\r\n")
        )
        monkeypatch.setenv("YOLO_DATA_TOKEN", SECRET)
        assert_serves(address, data, CFG)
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
        assert_serves(address, data, CFG, token_file=token_file, tls_roots=cert)
