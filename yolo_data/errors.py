"""What the package raises and warns with."""

from __future__ import annotations

import warnings


class DataError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class DataWarning(UserWarning):
    """The run goes on, but not quite with the data or settings that were asked for."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)
