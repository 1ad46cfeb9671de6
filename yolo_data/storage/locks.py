"""File locks, by which processes share a cache folder. A kill frees them."""

from __future__ import annotations

import fcntl
import os
import socket
import threading
import weakref
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Iterator

from yolo_data.support.atomic import remove_folder_atomically
from yolo_data.support.log import logger

LOCK_PATTERN = "locks/*.????????.lock"
_NOTICE_SECONDS = 30.0


class Hold:
    """A shared lock that keeps a folder in place. It ends with the last reference to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):  # Where no lock can be made, nothing can be removed either.
            if folder.is_dir():
                descriptor = os.open(_readers_lock(folder), os.O_RDONLY | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, (self.folder,)  # Another process takes a new lock.


def remove_unless_held(folder: Path) -> None:
    """Raise BlockingIOError if anything still has a Hold on the folder."""
    with exclusive(_readers_lock(folder), wait=False):
        remove_folder_atomically(folder)
        _readers_lock(folder).unlink()


@contextmanager
def exclusive(lock: Path, *, wait: bool) -> Iterator[IO[bytes]]:
    """Lock a file and give it. Without `wait`, raise BlockingIOError if the lock is taken."""
    with open(lock, "a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork would keep the lock past `close`.


@contextmanager
def host_lock(cache: Path, name: str) -> Iterator[IO[bytes] | None]:
    """Make the processes of one host take turns, so that one does the work that all of them need.

    Give the lock's file, in which a holder may leave a message for the next. Where the cache folder
    cannot be written or locked, give None. Work is then only done twice.
    """
    path = cache / "locks" / f"{name}.{host_id()}.lock"
    file = None
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                file = stack.enter_context(exclusive(path, wait=False))
            except BlockingIOError:
                with _logging_a_long_wait(path):
                    file = stack.enter_context(exclusive(path, wait=True))
        yield file


def host_id() -> str:
    """Return eight hex digits for the names of files in a folder that hosts may share."""
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


@contextmanager
def _logging_a_long_wait(lock: Path) -> Iterator[None]:
    message = "Waiting for another process that is opening the same data, and holds %s."
    notice = threading.Timer(_NOTICE_SECONDS, logger.warning, [message, lock])
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def _readers_lock(folder: Path) -> Path:
    return folder.with_suffix(".readers.lock")
