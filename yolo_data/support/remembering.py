"""Remembering a function's results for the length of one task, and no longer."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, TypeVar, cast

from yolo_data.support.context import holding

Function = TypeVar("Function", bound=Callable[..., Any])
_RESULTS: ContextVar[dict[Any, Any] | None] = ContextVar("results", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Let `remembered` functions keep their results until the outermost such block ends."""
    outer = _RESULTS.get()
    with holding(_RESULTS, {} if outer is None else outer):
        yield


def remembered(function: Function) -> Function:
    """Callers share a result, so none may change it."""

    @functools.wraps(function)
    def recall(*arguments: Any) -> Any:
        results, key = _RESULTS.get(), (function, arguments)
        if results is None:
            return function(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return cast(Function, recall)
