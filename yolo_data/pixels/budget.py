"""How many bytes a pixel cache may take, of the memory or the disk that is free."""

from __future__ import annotations

import math
import os
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Iterator

import numpy as np
import psutil

from yolo_data.errors import warn
from yolo_data.storage.cache_folder import disk_bytes

if TYPE_CHECKING:
    import torch

GB = 1e9
_SHARE = 0.4  # Of what is free. A training and a validation cache together still leave some.
_LARGEST_SHARE = 0.9  # Whatever is asked for, the pool and the model need some too.
_CUT = (
    "The budget is cut to the memory that the host, its cgroup limits and other caches leave "
    "free, so a higher dataset.cache_budget_gb has no effect."
)
_PROCESS = Path("/proc/self")
_OVERCOMMIT, _NEVER_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory"), "2"
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # The last is version 1's.
# Keys of memory.stat that count a cgroup with all those below it, in versions 1 and 2.
_UNRECLAIMABLE_V1, _UNRECLAIMABLE_V2 = ("total_rss", "total_shmem"), ("anon", "shmem")


@dataclass(frozen=True)
class Budget:
    byte_count: float
    is_cut: bool = False  # Whether the host's free memory has made it less than was asked for.

    def fitting(self, image_bytes: np.ndarray) -> int:
        """Count the first images that fit."""
        return int(np.searchsorted(np.cumsum(image_bytes), self.byte_count, side="right"))

    def warn_if_partial(self, kind: str, image_bytes: np.ndarray, count: int) -> None:
        """Warn if a cache under this budget holds only the first `count` images."""
        if count < len(image_bytes):
            cause = _CUT if self.is_cut else "dataset.cache_budget_gb sets the budget."
            warn(
                f"The {kind} cache holds {count} of {len(image_bytes)} images: all would take "
                f"{image_bytes.sum() / GB:.3g} GB, and its budget is {self.byte_count / GB:.3g} "
                f"GB. The rest are decoded every epoch. {cause}"
            )


def ram_budget(asked_bytes: float, free_bytes: float, is_shared: bool) -> Budget:
    """Bound a cache on the host. `asked_bytes` is 0 if the config does not say."""
    if asked_bytes:
        most = _LARGEST_SHARE * free_bytes
        return Budget(min(asked_bytes, most), is_cut=asked_bytes > most)
    return Budget(_SHARE * free_bytes / (1 if is_shared else local_ranks()))


def memory_budget(device: torch.device) -> float:
    """Return the default bound for memory that one process keeps to itself."""
    if device.type == "cuda":
        import torch  # `yolo-data cache` needs the other budgets, and no torch.

        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _SHARE * (torch.cuda.mem_get_info(device)[0] + spare)
    return ram_budget(0, free_host_memory(), is_shared=False).byte_count


def local_ranks(default: int = 1) -> int:
    """Count this host's ranks, if the launcher tells."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(text) if text.isdecimal() else default, 1)


def disk_budget(file: Path) -> float:
    """Return the default bound for a cache file. Its present size counts as free."""
    taken = disk_bytes(file) if file.exists() else 0  # So the budget is the same in every run.
    return _SHARE * (shutil.disk_usage(file.parent).free + taken)


def free_host_memory() -> float:
    """Return the bytes that this process may still take, before the host or a cgroup runs out."""
    return float(min([psutil.virtual_memory().available, *map(_free_bytes_in, _cgroup_folders())]))


def is_address_space_limited() -> bool:
    """Say whether allocations can fail while memory is free, as they do under `ulimit -v`."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    has_limit = any(limit != resource.RLIM_INFINITY for limit in limits)
    return has_limit or _lines(_OVERCOMMIT) == [_NEVER_OVERCOMMIT]


def _cgroup_folders() -> Iterator[Path]:
    """Yield this process's memory cgroup, and each one above it that is mounted."""
    paths = {}  # By the type of file system.
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, _lines(_PROCESS / "mountinfo")):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or "memory" in options):
            # A container mounts only its part of the tree.
            root, top = PurePosixPath(fields[3]), Path(fields[4])
            below = paths[kind].parts[len(root.parts) :] if root in paths[kind].parents else ()
            yield from (top.joinpath(*below[:depth]) for depth in range(len(below) + 1))


def _free_bytes_in(cgroup: Path) -> float:
    stat = {key: int(value) for key, value in map(str.split, _lines(cgroup / "memory.stat"))}
    texts = [line for name in _LIMIT_FILES for line in _lines(cgroup / name)]
    limits = [int(text) for text in texts if text.isdecimal()]
    # Version 1 also reports the least limit above it, which a container could not see.
    limit = min([stat.get("hierarchical_memory_limit", math.inf), *limits])
    keys = _UNRECLAIMABLE_V1 if "total_rss" in stat else _UNRECLAIMABLE_V2
    return max(limit - sum(stat.get(key, 0) for key in keys), 0)


def _lines(file: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in file.read_bytes().splitlines()]
    except OSError:  # Which files there are depends on the system and on the version of cgroups.
        return []
