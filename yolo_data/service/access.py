"""Who may talk to a server: addresses, the token and TLS files."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
import ssl
from dataclasses import dataclass, field
from typing import Any

from yolo_data.errors import DataError
from yolo_data.storage.files import read_bytes, read_text_or_pipe
from yolo_data.storage.textfiles import StrPath
from yolo_data.support.defaults import DEFAULT_PORT, LOOPBACK, TOKEN_VARIABLE
from yolo_data.support.wording import quoted

_LAST_PORT = 65535
_TOKEN_LENGTH = 1024
_FILE_BYTES = 10_000_000
_HOST = r"[\w.-]+|\[[\da-fA-F:.]+\]"


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)  # So that no log or traceback shows it.

    @classmethod
    def new(cls) -> Token:
        return cls(secrets.token_hex(32))

    @classmethod
    def find(cls, file: StrPath | None) -> Token | None:
        """Read the file if one is named, else the environment."""
        if file is None:
            source, text = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
            if not text:
                return None
        else:
            source = "the token file"
            try:
                text = read_text_or_pipe(os.path.expanduser(file), _FILE_BYTES)
            except DataError as error:  # The name may be the token itself, given by mistake.
                reason = str(error).replace(os.path.expanduser(file), source, 1)
                raise DataError(reason[0].upper() + reason[1:]) from None
        if not re.fullmatch(rf"[!-~]{{1,{_TOKEN_LENGTH}}}", text.strip()):
            raise DataError(
                f"A token is one word of at most {_TOKEN_LENGTH} ASCII characters, "
                f"and {source} holds something else."
            )
        return cls(text.strip())

    @property
    def header(self) -> str:
        return f"Bearer {self.secret}"

    def is_in(self, header: str) -> bool:
        """Compare digests in constant time, so that not even the length leaks."""
        ours, theirs = (hashlib.sha256(text.encode()).digest() for text in (self.header, header))
        return hmac.compare_digest(ours, theirs)


@dataclass(frozen=True)
class Certificate:
    """A server's side of TLS, in PEM."""

    chain: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, chain_file: StrPath | None, key_file: StrPath | None) -> Certificate | None:
        if chain_file is None and key_file is None:
            return None
        if chain_file is None or key_file is None:
            raise DataError("TLS needs both a certificate and its key.")
        files = os.path.expanduser(chain_file), os.path.expanduser(key_file)
        certificate = cls(*(read_bytes(file, _FILE_BYTES) for file in files))
        try:  # gRPC would say only that it could not start.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*files, password="")
        except ssl.SSLError:
            raise DataError(
                f"{chain_file} and {key_file} are not a PEM certificate and its unencrypted key."
            ) from None
        return certificate


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, and what it asks of its clients."""

    host: str = LOOPBACK
    port: int = DEFAULT_PORT  # 0 takes any free one.
    token: Token | None = None  # Without one, a server on loopback makes its own.
    certificate: Certificate | None = None
    no_tls: bool = False  # Whether it may serve a network without a certificate.

    def __post_init__(self) -> None:
        if not 0 <= self.port <= _LAST_PORT:
            raise DataError(f"The port must be from 0 to {_LAST_PORT}, not {self.port}.")
        if not re.fullmatch(_HOST, self._written_host):
            raise DataError(f"The host must be a name or an IP address, not {quoted(self.host)}.")
        _check_switch(self.no_tls)
        if self.no_tls and self.certificate:
            raise DataError("A certificate turns TLS on, and --no-tls or no_tls is set. Keep one.")
        if is_loopback(self.host):
            return
        if not self.token:
            raise DataError(
                f"Other machines could reach {self.host}, so it needs a token. "
                f"Set {TOKEN_VARIABLE}, or name a token file."
            )
        if not self.certificate and not self.no_tls:
            raise DataError(
                f"Other machines could reach {self.host}, so it needs TLS. Give --tls-cert and "
                "--tls-key. If nobody else can watch the network, pass --no-tls instead."
            )

    def address(self, port: int) -> str:
        return f"grpc{'+tls' if self.certificate else ''}://{self._written_host}:{port}"

    @property
    def _written_host(self) -> str:
        return f"[{self.host.strip('[]')}]" if self.host.count(":") > 1 else self.host


@dataclass(frozen=True)
class Credentials:
    """What a client shows, and whom it trusts."""

    token: Token | None = None
    tls_roots: bytes | None = field(default=None, repr=False)  # None takes gRPC's default.
    no_tls: bool = False  # Whether it may call another host without TLS.

    def __post_init__(self) -> None:
        _check_switch(self.no_tls)

    @classmethod
    def read(
        cls, token_file: StrPath | None, roots_file: StrPath | None, no_tls: bool
    ) -> Credentials:
        if roots_file is None:
            return cls(Token.find(token_file), None, no_tls)
        file = os.path.expanduser(roots_file)
        roots = read_bytes(file, _FILE_BYTES)
        try:  # gRPC would only fail to connect.
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        except ssl.SSLError:
            raise DataError(f"{roots_file} holds no PEM certificate.") from None
        return cls(Token.find(token_file), roots, no_tls)

    def check(self, address: str) -> None:
        """Refuse an address to which the token and the images would travel in the clear."""
        if has_tls(address):
            return
        if self.tls_roots:
            raise DataError(f"tls_roots is set, but {address} has no TLS. Use grpc+tls://.")
        if not self.no_tls and not is_loopback(host_and_port(address)[0]):
            raise DataError(
                f"{address} has no TLS, so the network would see the token and the images. Use "
                "grpc+tls://. If the server was started with --no-tls, pass no_tls=True."
            )


def _check_switch(no_tls: Any) -> None:
    """The text "false", as from the environment, would otherwise turn TLS off."""
    if not isinstance(no_tls, bool):
        raise DataError(f"no_tls must be True or False, not {quoted(no_tls)}.")


def has_tls(address: str) -> bool:
    return address.startswith("grpc+tls://")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.partition("://")[2].rpartition(":")
    return host.strip("[]").lower(), int(port)


def listening_host(host: str) -> str:
    """`localhost` also stands for ::1, where another user could listen on the same port."""
    return LOOPBACK if host == "localhost" else host.strip("[]")


def is_loopback(host: str) -> bool:
    """No other name is looked up, since its answer could differ when the server binds."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def checked_address(address: Any) -> str:
    pattern = rf"(grpc(?:\+tls|\+tcp)?://(?:{_HOST}):(\d{{1,5}}))/?"
    match = re.fullmatch(pattern, address.strip(), re.ASCII) if isinstance(address, str) else None
    if not match or not 0 < int(match[2]) <= _LAST_PORT:
        may_hold_token = re.search("[@?]", repr(address))
        fault = "with no token in it" if may_hold_token else f"not {quoted(address)}"
        raise DataError(f"An address is grpc://HOST:PORT or grpc+tls://HOST:PORT, {fault}.")
    return match[1]
