"""How many bytes a pixel cache may take when the config does not say."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import psutil
import torch

_SHARE = 0.4  # Of what is free. A training and a validation cache together still leave some.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_budget(device: torch.device) -> float:
    if device.type == "cuda":
        return _SHARE * torch.cuda.mem_get_info(device)[0]
    # A container is killed at its own limit, however much the machine has free.
    limits = [Path(file).read_text().strip() for file in _CONTAINER_LIMITS if os.path.isfile(file)]
    free = min([psutil.virtual_memory().available, *map(int, filter(str.isdecimal, limits))])
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # Each keeps a cache of its own.
    return _SHARE * free / max(int(local_ranks) if local_ranks.isdecimal() else 1, 1)


def disk_budget(file: Path) -> float:
    """Count what `file` already takes as free, so that its budget is the same in every run."""
    file.parent.mkdir(parents=True, exist_ok=True)
    return _SHARE * (
        shutil.disk_usage(file.parent).free + (disk_bytes(file) if file.exists() else 0)
    )


def disk_bytes(file: Path) -> int:
    """Return what a file really takes, which for a sparse one is less than its size."""
    return file.lstat().st_blocks * 512
