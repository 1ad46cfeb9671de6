"""How the package's pixel loops are compiled."""

from __future__ import annotations

from typing import Any, Callable, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def fast(function: Function) -> Function:
    """Compile to code that runs without the GIL, and may reorder float arithmetic."""
    return _compile(function, fastmath=True)


def exact(function: Function) -> Function:
    """Compile to code that runs without the GIL, and rounds as it is written."""
    return _compile(function)


def inlined(function: Function) -> Function:
    """Compile into the caller, since a loop that makes a call is not vectorised."""
    return _compile(function, fastmath=True, forceinline=True)


def _compile(function: Function, **options: Any) -> Function:
    # Without Python's check for division by zero, LLVM can vectorise loops that divide.
    options.update(nogil=True, error_model="numpy")
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder to write to, as in a read-only container.
        return cast(Function, numba.njit(**options)(function))
