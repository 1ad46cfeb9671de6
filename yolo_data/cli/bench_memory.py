"""The memory that a benchmark reports."""

from __future__ import annotations

import resource
import sys


def peak_memory_mb() -> float:
    """Return the most that this process has held at once."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux that figure starts at the parent process's own.
    with open("/proc/self/status") as status:
        kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return 1024 * kib / 1e6
