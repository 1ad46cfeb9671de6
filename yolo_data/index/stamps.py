"""Telling whether files have changed, from their sizes and times."""

from __future__ import annotations

import hashlib
import os
import time
from array import array
from typing import Sequence

_CLOCK_TICK_SECONDS = 0.02  # File times come from a coarse clock.


class Stamps:
    """Take them before reading the files, so that no edit can slip between."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._values = array("d")
        for path in paths:
            try:
                stat = os.stat(path)
                # The change time catches a copy that keeps the modification time.
                self._values.extend((stat.st_size, stat.st_mtime, stat.st_ctime))
            except OSError:
                self._values.extend((-1, 0, 0))
        self.last_change = max(self._values[2::3], default=0)
        # An edit within the tick of the last one would keep its time, so let that tick pass.
        if abs(time.time() - self.last_change) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._values).hexdigest()

    @property
    def sizes(self) -> list[int]:
        return list(map(int, self._values[::3]))
