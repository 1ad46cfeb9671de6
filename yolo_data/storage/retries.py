"""Telling a passing error from a lasting one, and trying again for a stated time."""

from __future__ import annotations

import errno
import random
import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, TypeVar

from yolo_data.errors import StorageError
from yolo_data.redaction import redacted
from yolo_data.storage.paths import Link, public_part
from yolo_data.support.context import holding
from yolo_data.support.log import logger
from yolo_data.support.wording import printable

Result = TypeVar("Result")
DEFAULT_SECONDS = 120.0  # An NFS server that restarts refuses its clients for 90 s.
POLL_SECONDS = 0.5
_NOTICE_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
# These are facts about one file. Any other error is the drive's or the network's, and may pass.
_LASTING = frozenset(
    getattr(errno, name)
    for name in (
        *("ENOENT", "ENOTDIR", "EISDIR", "EACCES", "EPERM"),
        *("ELOOP", "ENAMETOOLONG", "EINVAL", "ESPIPE", "EBADMSG"),
    )
)
_JITTER = random.SystemRandom()  # It leaves the program's own random numbers alone.


def damage_error(reason: str) -> OSError:
    """Return a lasting error, for bytes that were read but are not the right ones."""
    return OSError(errno.EBADMSG, reason)


class Retrier:
    """Runs requests to storage on any thread, and knows which has been waiting the longest."""

    def __init__(self, seconds: float = DEFAULT_SECONDS) -> None:
        self.seconds = seconds
        self.is_cancelled = False  # Set when nobody wants the results any more.
        self._requests: dict[int, list[Any]] = {}  # By thread: its start, file and latest error.
        self._noticed_at = float("-inf")
        self._overdue: list[Any] | None = None

    def run(self, file: object, request: Callable[..., Result], *arguments: Any) -> Result:
        """Raise a lasting OSError at once, and StorageError for one that does not pass in time.

        `file` is what a message calls the request.
        """
        thread, pause = threading.get_ident(), _FIRST_PAUSE
        state = self._requests[thread] = [time.monotonic(), file, "it does not answer"]
        try:
            while True:
                try:
                    return request(*arguments)
                except OSError as error:
                    if error.errno in _LASTING:
                        raise
                    state[2] = str(error.strerror or error).rstrip(".")
                left = state[0] + self.seconds - time.monotonic()
                if left <= 0 or self.is_cancelled:
                    raise self._given_up(state)
                self._notice(state)
                time.sleep(min(pause * _JITTER.uniform(0.5, 1), left))
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._requests.pop(thread, None)

    def check_overdue(self) -> StorageError | None:
        """Name a request that takes long. Return the error for one that is stuck past its time."""
        state = min(self._requests.copy().values(), key=lambda each: each[0], default=None)
        if state is None:
            return None
        self._notice(state)
        if time.monotonic() - state[0] <= self.seconds:
            return None
        # It must be seen twice, since the whole process may only have been suspended.
        seen_before, self._overdue = self._overdue, state
        return self._given_up(state) if seen_before is state else None

    def _notice(self, state: list[Any]) -> None:
        (since, file, reason), now = state, time.monotonic()
        if now - since > _NOTICE_SECONDS and now - self._noticed_at > 3 * _NOTICE_SECONDS:
            self._noticed_at = now
            name = printable(_shown(file))
            logger.warning("Still waiting for %s after %.0f s: %s.", name, now - since, reason)

    def _given_up(self, state: list[Any]) -> StorageError:
        return StorageError(
            f"Cannot read {_shown(state[1])} after trying for {self.seconds:g} s: {state[2]}. "
            "Check the drive or the store, or raise dataset.storage_timeout."
        )


def _shown(file: object) -> str:
    return public_part(file) if isinstance(file, Link) else redacted(str(file))


_CURRENT = ContextVar("retrier", default=Retrier())  # noqa: B039


def with_retries(file: object, request: Callable[..., Result], *arguments: Any) -> Result:
    return _CURRENT.get().run(file, request, *arguments)


@contextmanager
def using(retrier: Retrier) -> Iterator[None]:
    with holding(_CURRENT, retrier):
        yield


@contextmanager
def watching(seconds: float) -> Iterator[None]:
    """For the caller's own thread. If a drive holds that, only another thread can name the file."""
    retrier, is_done = Retrier(seconds), threading.Event()

    def watch() -> None:
        while not is_done.wait(POLL_SECONDS):
            retrier.check_overdue()

    watcher = threading.Thread(target=watch, name="yolo_data-watch", daemon=True)
    watcher.start()
    try:
        with using(retrier):
            yield
    finally:
        retrier.is_cancelled = True
        is_done.set()
        watcher.join()
