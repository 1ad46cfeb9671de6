"""How the package's inner loops are compiled."""

from __future__ import annotations

import inspect
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

import numba

from yolo_data.devices.jit_cache import TolerantCache

Function = TypeVar("Function", bound=Callable[..., Any])
# Without Python's check for division by zero, a loop has no branch for each division.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def compiled(function: Function) -> Function:
    """Compile to code that runs without the GIL, and keep it on disk for the next run."""
    # Numba's cache watches only the function's own file, but goes by its name. So the name takes
    # a checksum of every file that a helper may be inlined from.
    here = Path(__file__)
    files = [
        here,
        here.with_name("jit_cache.py"),  # It decides the form of the saved files.
        *sorted(here.with_name("simd").glob("*.py")),
        *sorted(Path(inspect.getfile(function)).parent.glob("*.py")),
    ]
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba found no folder to write to, as in a read-only container.
        dispatcher._cache = TolerantCache(function)  # Where `cache=True` puts Numba's own.
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper into its callers. It may not allocate, and so counts no references."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(no_cfunc_wrapper=True, **options, **_OPTIONS)(function))
