"""How many bytes a pixel cache may take when the config does not say."""

from __future__ import annotations

import math
import os
import shutil
from pathlib import Path

import psutil
import torch

_SHARE = 0.4  # Of what is free. A training and a validation cache together still leave some.
_CONTAINER_LIMITS = (  # For cgroup versions 2 and 1.
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
_UNRECLAIMABLE = ("anon", "shmem", "rss")  # Keys of memory.stat, in either version.


def memory_budget(device: torch.device) -> float:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _SHARE * (torch.cuda.mem_get_info(device)[0] + spare)
    # A container is killed at its own limit, however much the machine has free.
    rooms = (_room_in_container(file) for file in _CONTAINER_LIMITS if file.is_file())
    free = min([psutil.virtual_memory().available, *rooms])
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # Each keeps a cache of its own.
    return _SHARE * free / max(int(local_ranks) if local_ranks.isdecimal() else 1, 1)


def _room_in_container(limit_file: Path) -> float:
    limit, stat_file = limit_file.read_text().strip(), limit_file.with_name("memory.stat")
    rows = map(str.split, stat_file.read_text().splitlines() if stat_file.is_file() else [])
    used = sum(int(row[1]) for row in rows if row[0] in _UNRECLAIMABLE)
    return max(int(limit) - used, 0) if limit.isdecimal() else math.inf


def disk_budget(file: Path) -> float:
    """Count what `file` already takes as free, so that its budget is the same in every run."""
    file.parent.mkdir(parents=True, exist_ok=True)
    return _SHARE * (
        shutil.disk_usage(file.parent).free + (disk_bytes(file) if file.exists() else 0)
    )


def disk_bytes(file: Path) -> int:
    """Return what a file really takes, which for a sparse one is less than its size."""
    return file.lstat().st_blocks * 512
