"""Importing a library that only one of the package's extras installs."""

from __future__ import annotations

import importlib
from typing import Any


class MissingExtraError(ImportError):
    """The command line shows it as it does a DataError."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"Cannot import {module} ({error}). It comes with the {extra!r} extra: "
            f"pip install 'yolo_data[{extra}]'",
            name=module,
        ) from error
