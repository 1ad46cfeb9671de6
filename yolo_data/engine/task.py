"""A piece of work."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple


class Task(NamedTuple):
    run: Callable[[], Any]  # Safe beside any other call.
    finish: Callable[[Any], None]  # Takes the result, under the lock that the task was got under.
