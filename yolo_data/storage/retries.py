"""Telling a passing error from a lasting one, and trying again for a stated time."""

from __future__ import annotations

import errno
import random
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from yolo_data.errors import StorageError
from yolo_data.redaction import redacted
from yolo_data.storage.paths import Link, public_part
from yolo_data.support.log import logger
from yolo_data.support.wording import printable

Result = TypeVar("Result")
DEFAULT_SECONDS = 120.0  # An NFS server that restarts refuses its clients for 90 s.
_FIRST_CONTACT_SECONDS = 5.0  # Then an address that takes no connection is held to be mistyped.
POLL_SECONDS = 0.5
_NOTICE_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_MOST_RATE_LIMITED_SECONDS = 1800.0  # For one request. The limits of the Hugging Face Hub last 300.
# These are facts about one file. Any other error is the drive's or the network's, and may pass.
_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
_LASTING = {*_NO_SUCH_FILE, errno.EACCES, errno.EPERM, errno.EINVAL, errno.ESPIPE, errno.EBADMSG}
_JITTER = random.SystemRandom()  # It leaves the program's own random numbers alone.


class RateLimitError(OSError):
    """A store has said for how many seconds it will take no more requests."""

    def __init__(self, seconds: float) -> None:
        super().__init__(errno.EIO, f"the store's rate limit is reached, for {seconds:.0f} s")
        self.seconds = seconds


class NoConnectionError(OSError):
    """A server's name is unknown, or nothing takes a connection at its address."""


def is_lasting(error: OSError) -> bool:
    return error.errno in _LASTING


def damage_error(reason: str) -> OSError:
    """Return a lasting error, for bytes that were read but are not the right ones."""
    return OSError(errno.EBADMSG, reason)


@dataclass(eq=False)
class _Pending:
    """A request that has not succeeded yet."""

    since: float
    file: object
    reason: str = "it does not answer"
    excused_seconds: float = 0.0  # Spent waiting for a rate limit. The timeout leaves them out.
    pause: float = _FIRST_PAUSE  # Seconds before the next attempt.

    @property
    def counted_since(self) -> float:
        return self.since + self.excused_seconds


class Retrier:
    """Runs requests to storage on any thread, and knows which has been waiting the longest."""

    def __init__(self, seconds: float = DEFAULT_SECONDS) -> None:
        self.seconds = seconds
        self.is_cancelled = False  # Set when nobody wants the results any more.
        self._pending: dict[int, _Pending] = {}  # By thread.
        self._noticed_at = float("-inf")
        self._overdue: _Pending | None = None

    def run(
        self, file: object, request: Callable[..., Result], *arguments: Any, is_first: bool = False
    ) -> Result:
        """Raise a lasting OSError at once, and StorageError for one that does not pass in time.

        `file` is what a message calls the request. A request that `is_first` opens a dataset on a
        server that has not answered yet. It is given up early if no attempt gets a connection.
        """
        thread = threading.get_ident()
        pending = self._pending[thread] = _Pending(time.monotonic(), file)
        try:
            while True:
                try:
                    return request(*arguments)
                except OSError as error:
                    if is_lasting(error):
                        raise
                    pending.reason = str(error.strerror or error).rstrip(".")
                    is_first = is_first and isinstance(error, NoConnectionError)
                    if isinstance(error, RateLimitError):
                        self._wait_for_rate_limit(pending, error.seconds)
                seconds = min(self.seconds, _FIRST_CONTACT_SECONDS) if is_first else self.seconds
                left = pending.counted_since + seconds - time.monotonic()
                if left <= 0 and is_first:
                    raise StorageError(
                        f"Cannot reach {_shown(file)}: {pending.reason}. "
                        "Check the URL and the network."
                    )
                if left <= 0 or self.is_cancelled:
                    raise self._timeout_error(pending)
                self._log_if_slow(pending)
                time.sleep(min(pending.pause * _JITTER.uniform(0.5, 1), left))
                pending.pause = min(2 * pending.pause, _LONGEST_PAUSE)
        finally:
            self._pending.pop(thread, None)

    def restart_timeout(self) -> None:
        """Give this thread's request its whole time again, since it has made progress."""
        pending = self._pending[threading.get_ident()]
        pending.since, pending.excused_seconds, pending.pause = time.monotonic(), 0.0, _FIRST_PAUSE

    def check_overdue(self) -> StorageError | None:
        """Log a request that takes long. Return the error for one that is stuck past its time."""
        requests = self._pending.copy().values()
        oldest = min(requests, key=lambda each: each.counted_since, default=None)
        if oldest is None:
            return None
        self._log_if_slow(oldest)
        if time.monotonic() - oldest.counted_since <= self.seconds:
            return None
        # It must be seen twice, since the whole process may only have been suspended.
        seen_before, self._overdue = self._overdue, oldest
        return self._timeout_error(oldest) if seen_before is oldest else None

    def _wait_for_rate_limit(self, pending: _Pending, seconds: float) -> None:
        """A limit that would last too long is left to the timeout, as any other failure is."""
        if pending.excused_seconds + seconds > _MOST_RATE_LIMITED_SECONDS:
            return
        pending.excused_seconds += seconds
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self.is_cancelled:
            self._log_if_slow(pending)
            time.sleep(min(left, POLL_SECONDS))

    def _log_if_slow(self, pending: _Pending) -> None:
        now = time.monotonic()
        waited = now - pending.since
        if waited > _NOTICE_SECONDS and now - self._noticed_at > 3 * _NOTICE_SECONDS:
            self._noticed_at = now
            name = printable(_shown(pending.file))
            logger.warning("Still waiting for %s after %.0f s: %s.", name, waited, pending.reason)

    def _timeout_error(self, pending: _Pending) -> StorageError:
        seconds = self.seconds + pending.excused_seconds
        return StorageError(
            f"Cannot read {_shown(pending.file)} after trying for {seconds:g} s: {pending.reason}. "
            "Check the drive or the store, or raise dataset.storage_timeout."
        )


def _shown(file: object) -> str:
    return public_part(file) if isinstance(file, Link) else redacted(str(file))
