"""The file in which a server on loopback leaves the token that it made, for its owner's clients.

A token is good for one run of one server, and its file is named after that server's address. So no
other host, and nobody who takes over a port, is ever sent a token that still opens anything.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import stat
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from yolo_data.errors import DataError
from yolo_data.service.access import Token, is_loopback, listening_host
from yolo_data.support.defaults import TOKEN_VARIABLE


def leave_token(token: Token, host: str, port: int) -> Path:
    """Write the token in the first folder that can be made private, and return its file."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(folder):
                with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as stream:
                    stream.write(token.secret)
                return Path(stream.name).replace(folder / _file_name(host, port))
    raise DataError(
        f"The server cannot keep its token in {' or '.join(map(str, _folders()))}. Make one of "
        f"them a folder that only you can open, or set {TOKEN_VARIABLE} for it and its clients."
    )


def local_token(host: str, port: int) -> Token | None:
    """Return the token that this user's server at that address has left, if any."""
    if not is_loopback(host):
        return None
    for folder in _folders():
        with suppress(OSError, DataError):
            if _is_private(folder):
                return Token.find(folder / _file_name(host, port))
    return None


def _folders() -> list[Path]:
    """The cache folder will not do, since it may be shared. A container may have no home."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    return [Path(state, "yolo_data", "tokens"), Path(temporary, f"yolo_data-tokens-{os.geteuid()}")]


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    is_closed = not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and is_closed


def _file_name(host: str, port: int) -> str:
    machine = zlib.crc32(os.fsencode(socket.gethostname()))  # Machines may share a home folder.
    return f"{machine:08x}-{ipaddress.ip_address(listening_host(host))}-{port}"
