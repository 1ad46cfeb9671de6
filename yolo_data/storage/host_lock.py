"""A lock that the processes of one host take in turn, so that one does what all of them need."""

from __future__ import annotations

import fcntl
import os
import socket
import threading
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Iterator

from yolo_data.support.log import logger

PATTERN = "locks/*.????????.lock"
_NOTICE_SECONDS = 30.0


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
            _wait_for(file, path)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork would keep it past `close`.
            held = file
        yield held


def _wait_for(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        message = "Waiting for another process that is opening the same data, and holds %s."
        notice = threading.Timer(_NOTICE_SECONDS, logger.warning, [message, path])
        notice.start()
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        finally:
            notice.cancel()
