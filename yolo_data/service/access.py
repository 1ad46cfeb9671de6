"""Who may talk to a server: addresses, the token and TLS files."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
import ssl
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolo_data.errors import DataError
from yolo_data.storage.files import Storage
from yolo_data.storage.locks import host_id
from yolo_data.storage.paths import StrPath
from yolo_data.support.atomic import written_atomically
from yolo_data.support.defaults import DEFAULT_PORT, LOOPBACK, TOKEN_VARIABLE
from yolo_data.support.wording import capitalised, quoted

_LAST_PORT = 65535
_TOKEN_LENGTH = 1024
_FILE_BYTES = 10_000_000
_HOST = r"[\w.-]+|\[[\da-fA-F:.]+\]"


@dataclass(frozen=True)
class Token:
    """The secret that a client must show with each call."""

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
                text = Storage().read_text_or_pipe(os.path.expanduser(file), _FILE_BYTES)
            except DataError as error:  # The name may be the token itself, given by mistake.
                reason = str(error).replace(os.path.expanduser(file), source, 1)
                raise DataError(capitalised(reason)) from None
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
        certificate = cls(*(Storage().read_bytes(file, _FILE_BYTES) for file in files))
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
    token: Token | None = None  # Without one, a server on loopback makes a token.
    certificate: Certificate | None = None
    no_tls: bool = False  # Whether it may serve a network without a certificate.

    def __post_init__(self) -> None:
        if not 0 <= self.port <= _LAST_PORT:
            raise DataError(f"The port must be from 0 to {_LAST_PORT}, not {self.port}.")
        if not re.fullmatch(_HOST, self._written_host):
            raise DataError(f"The host must be a name or an IP address, not {quoted(self.host)}.")
        _check_no_tls(self.no_tls)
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
        scheme = "grpc+tls" if self.certificate else "grpc"
        return f"{scheme}://{self._written_host}:{port}"

    @property
    def _written_host(self) -> str:
        is_ipv6 = self.host.count(":") > 1
        return f"[{self.host.strip('[]')}]" if is_ipv6 else self.host


@dataclass(frozen=True)
class Credentials:
    """What a client shows, and whom it trusts. A pickle leaves the token out."""

    token: Token | None = None
    tls_roots: bytes | None = field(default=None, repr=False)  # None takes gRPC's default.
    no_tls: bool = False  # Whether it may call another host without TLS.
    token_file: str | None = field(default=None, repr=False)  # None stands for the environment.

    def __post_init__(self) -> None:
        _check_no_tls(self.no_tls)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._with_token_from, (self.token_file, self.tls_roots, self.no_tls)

    @classmethod
    def _with_token_from(
        cls, file: StrPath | None, tls_roots: bytes | None, no_tls: bool
    ) -> Credentials:
        path = None if file is None else os.path.abspath(os.path.expanduser(file))
        return cls(Token.find(file), tls_roots, no_tls, path)

    @classmethod
    def read(
        cls, token_file: StrPath | None, roots_file: StrPath | None, no_tls: bool
    ) -> Credentials:
        roots = None
        if roots_file is not None:
            file = os.path.expanduser(roots_file)
            roots = Storage().read_bytes(file, _FILE_BYTES)
            try:  # gRPC would only fail to connect.
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
            except ssl.SSLError:
                raise DataError(f"{roots_file} holds no PEM certificate.") from None
        return cls._with_token_from(token_file, roots, no_tls)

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


def _check_no_tls(no_tls: Any) -> None:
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
    """`localhost` is the only name that counts. A lookup could differ when the server binds."""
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


def leave_token(token: Token, host: str, port: int) -> Path:
    """Write the token that a server on loopback has made, for its owner. Return the file.

    A token is good for one start of one server, and its file is named after that server's address.
    So no other host, and nobody who takes over a port, is sent a token that still opens anything.
    """
    for folder in _token_folders():
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(folder):
                file = folder / _token_file_name(host, port)
                with written_atomically(file) as draft:
                    draft.touch(0o600, exist_ok=False)
                    draft.write_text(token.secret)
                return file
    folders = " or ".join(map(str, _token_folders()))
    raise DataError(
        f"The server cannot keep its token in {folders}. Make one of them a folder that only you "
        f"can open, or set {TOKEN_VARIABLE} for it and its clients."
    )


def local_token(host: str, port: int) -> Token | None:
    """Return the token that this user's server at that address has left, if any."""
    if not is_loopback(host):
        return None
    for folder in _token_folders():
        with suppress(OSError, DataError):
            if _is_private(folder):
                return Token.find(folder / _token_file_name(host, port))
    return None


def _token_folders() -> list[Path]:
    """The cache folder will not do, since it may be shared. A container may have no home."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    return [Path(state, "yolo_data", "tokens"), Path(temporary, f"yolo_data-tokens-{os.geteuid()}")]


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    is_closed = not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and is_closed


def _token_file_name(host: str, port: int) -> str:
    address = ipaddress.ip_address(listening_host(host))
    return f"{host_id()}-{address}-{port}"  # Machines may share a home folder.
