"""The figures that both kinds of benchmark report."""

from __future__ import annotations

import resource
import sys
from typing import Any


def peak_memory_mb() -> float:
    """Return the most that this process has held at once."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux that figure starts at the parent process's own.
    with open("/proc/self/status") as status:
        kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return 1024 * kib / 1e6


def speed_rows(result: Any) -> dict[str, str]:
    images = f"{result.images} {'synthetic ' * result.synthetic}images"
    return {
        "Speed": f"{result.images_per_second:.1f} images/s ({images} in {result.seconds:.2f} s)",
        "First batch": f"{result.first_batch_seconds:.2f} s, "
        f"of which start-up {result.startup_seconds:.2f} s",
    }
