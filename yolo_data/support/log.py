"""The package's logger, whose messages show by default, and how one call is made quiet."""

from __future__ import annotations

import logging
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator

from yolo_data.redaction import redacted
from yolo_data.support.context import holding

logger = logging.getLogger("yolo_data")
_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """Without `verbose`, hide this thread's summaries and progress bars. Warnings still show."""
    with holding(_is_silenced, _is_silenced.get() or not verbose):
        yield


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
