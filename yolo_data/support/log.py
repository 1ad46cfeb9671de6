"""The package's logger and progress bars, which show by default, and how to silence a call."""

from __future__ import annotations

import logging
import sys
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Iterator

from tqdm import tqdm

from yolo_data.redaction import redacted

logger = logging.getLogger("yolo_data")
# Like a log level, this changes no result. It is per thread, so that one quiet loader does not
# silence another.
_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """Without `verbose`, hide this thread's summaries and progress bars. Warnings still show."""
    token = _is_silenced.set(_is_silenced.get() or not verbose)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def is_verbose() -> bool:
    return not _is_silenced.get() and logger.getEffectiveLevel() <= logging.INFO


def inform(message: str) -> None:
    if is_verbose():
        logger.info("%s", message)


class _DefaultHandler(logging.Handler):
    """Writes to stderr, unless the program has a handler of its own for that."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if logger.handlers == [self] and sys.stderr not in streams and sys.stdout not in streams:
            print(f"{record.name}: {record.getMessage()}", file=sys.stderr)


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    return True


logger.addFilter(_redact)
logger.addHandler(_DefaultHandler())
logger.setLevel(logger.level or logging.INFO)  # The program may have set one before the import.


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.


_Bar.set_lock(threading.RLock())  # tqdm's default is a process lock, which needs /dev/shm.


def progress_bar(title: str, total: int | None, unit: str = " images") -> Any:
    """Return a bar that appears only once the work has taken a while."""
    return _Bar(
        total=total,
        desc=title,
        unit=unit,
        unit_scale=unit == "B",
        delay=0.5,
        mininterval=0.5,
        disable=not is_verbose(),
    )
