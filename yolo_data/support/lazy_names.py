"""A package's names that are imported when they are first asked for, as PEP 562 allows."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable, Mapping


def lazy_names(
    package: str, module_by_name: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. The modules are named relative to it."""
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(module_by_name[name], package), name)
        return namespace[name]

    def names() -> list[str]:
        return sorted({*namespace, *module_by_name})

    return find, names
