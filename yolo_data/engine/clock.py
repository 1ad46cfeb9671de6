"""How much processor time each stage takes."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Iterator

STAGES = ("plan", "decode", "render")


class StageClock:
    """Counts each thread's own processor time, which waiting for the GIL does not inflate."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def running(self, stage: str) -> Iterator[None]:
        start = time.thread_time()
        yield
        elapsed = time.thread_time() - start
        self.seconds[stage] += (
            elapsed  # No lock: a fork could copy it held, and a race costs little.
        )
