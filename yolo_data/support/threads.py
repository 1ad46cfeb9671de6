"""Ending threads."""

from __future__ import annotations

import threading
import time
from typing import Iterable


def join_within(seconds: float, threads: Iterable[threading.Thread]) -> None:
    """Wait for all of them together, and give up on any that is stuck."""
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))
