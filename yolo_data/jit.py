"""How the package's pixel loops are compiled.

Numba's cache notices a change only to the file of the function that Python calls. After an edit
to this file or to `simd.py`, delete the `__pycache__` folders.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
# Without Python's check for division by zero, a loop has no branch for each division.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def compiled(function: Function) -> Function:
    """Compile to code that runs without the GIL, and keep it on disk for the next run."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Numba found no folder to write to, as in a read-only container.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Compile a helper into its callers. It may not allocate, and so counts no references."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(no_cfunc_wrapper=True, **options, **_OPTIONS)(function))
