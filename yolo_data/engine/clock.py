"""How long the loader's threads spend in each stage, and where they decode."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Iterator

STAGES = ("plan", "read", "decode", "render")


class StageClock:
    """Counts elapsed time and not processor time, so that waiting for a drive or a GPU shows."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.decoded = {"host": 0, "gpu": 0}  # Images.

    @contextmanager
    def running(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        self.seconds[stage] += elapsed  # No lock: a fork could copy it held. A race costs little.

    @property
    def gpu_decoded_share(self) -> float:
        return self.decoded["gpu"] / max(sum(self.decoded.values()), 1)
