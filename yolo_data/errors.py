"""What the package raises and warns with."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from typing import Iterator


class DataError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class StorageError(DataError):
    """A drive or a store does not give its files. That says nothing about the dataset itself."""


class DataWarning(UserWarning):
    """The run goes on, but not quite with the data or settings that were asked for."""


def closed_loader_error() -> DataError:
    return DataError("The loader has been closed.")


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


@contextmanager
def ignoring_bad_input() -> Iterator[None]:
    """Pass over a file that is unfit, but never over one that could not be read."""
    try:
        yield
    except StorageError:
        raise
    except DataError:
        pass
