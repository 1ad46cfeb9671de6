"""What the package raises and warns with."""

from __future__ import annotations

import sys
import warnings
from contextlib import contextmanager
from typing import Iterator

from yolo_data.redaction import redacted, redacted_cause


class DataError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*_redacted_arguments(arguments))
        handled = sys.exc_info()[1]  # A traceback would print it, unredacted, above this error.
        if handled is not None and (cause := redacted_cause(handled)) is not handled:
            self.__cause__ = cause


class StorageError(DataError):
    """A drive or a store does not give its files. That says nothing about the dataset itself."""


class LostObjectsError(DataError):
    """The config would make background of many labelled objects."""


class DataWarning(UserWarning):
    """The run goes on, but not quite with the data or settings that were asked for."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*_redacted_arguments(arguments))


def _redacted_arguments(arguments: tuple[object, ...]) -> list[object]:
    return [redacted(each) if isinstance(each, str) else each for each in arguments]


def closed_loader_error() -> DataError:
    return DataError("The loader has been closed.")


def warn(message: str) -> None:
    warnings.warn(redacted(message), DataWarning, stacklevel=2)


@contextmanager
def ignoring_bad_input() -> Iterator[None]:
    """Suppress a DataError about bad input, but never a StorageError."""
    try:
        yield
    except StorageError:
        raise
    except DataError:
        pass
