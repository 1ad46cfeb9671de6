"""Importing libraries late or not at all, since some are optional and some take seconds."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable, Mapping


class MissingExtraError(ImportError):
    """An optional library is missing. The command line shows this as it does a DataError."""


def import_extra(module: str, extra: str) -> Any:
    """Import a library that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"Cannot import {module} ({error}). It comes with the {extra!r} extra: "
            f"pip install 'yolo_data[{extra}]'",
            name=module,
        ) from error


def lazy_names(
    package: str, module_by_name: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a `__getattr__` and a `__dir__` that import a package's names on demand (PEP 562).

    The modules are named relative to the package.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(module_by_name[name], package), name)
        return namespace[name]

    def names() -> list[str]:
        return sorted({*namespace, *module_by_name})

    return find, names


def is_tensor(value: Any) -> bool:
    """Recognise a tensor without importing torch. None can exist until someone has."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_iterable_dataset(value: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, data.IterableDataset)
