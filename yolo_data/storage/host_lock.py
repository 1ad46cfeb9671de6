"""A lock that the processes of one host take in turn, so that one does what all of them need."""

from __future__ import annotations

import fcntl
import os
import socket
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Iterator

PATTERN = "locks/*.????????.lock"


@contextmanager
def host_lock(cache: Path, name: str) -> Iterator[IO[bytes] | None]:
    """Give the lock's file, in which a holder may leave word for the next. A kill frees the lock.

    Where the cache folder cannot be written or locked, give None. Work is then only done twice.
    """
    host = zlib.crc32(os.fsencode(socket.gethostname()))  # Hosts may share a cache folder.
    path, held = cache / "locks" / f"{name}.{host:08x}.lock", None
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork would keep it past `close`.
            held = file
        yield held
