"""Progress bars."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm

from yolo_data.support.log import is_verbose


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.


_Bar.set_lock(threading.RLock())  # tqdm's own is a process lock, which needs /dev/shm.


def progress_bar(title: str, total: int | None, unit: str = " images") -> Any:
    """Return a bar that appears only once the work has taken a while."""
    return _Bar(
        total=total,
        desc=title,
        unit=unit,
        unit_scale=unit == "B",
        delay=0.5,
        mininterval=0.5,
        disable=not is_verbose(),
    )
