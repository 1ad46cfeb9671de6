"""How much more memory this process may take before the host or a cgroup runs out."""

from __future__ import annotations

import math
import os
import resource
from pathlib import Path, PurePosixPath
from typing import Iterator

import psutil

_PROCESS = Path("/proc/self")
_OVERCOMMIT, _NEVER_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory"), "2"
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # The last is version 1's.
# Keys of memory.stat that count a cgroup with all those below it, in versions 1 and 2.
_UNRECLAIMABLE_V1, _UNRECLAIMABLE_V2 = ("total_rss", "total_shmem"), ("anon", "shmem")


def host_room() -> float:
    """Return bytes. A job is killed at any limit above it, however much the machine has free."""
    return float(min([psutil.virtual_memory().available, *map(_room_in, _cgroup_folders())]))


def is_address_space_limited() -> bool:
    """Say whether allocations can fail while memory is free, as they do under `ulimit -v`."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    has_limit = any(limit != resource.RLIM_INFINITY for limit in limits)
    return has_limit or _lines(_OVERCOMMIT) == [_NEVER_OVERCOMMIT]


def _cgroup_folders() -> Iterator[Path]:
    """Yield this process's memory cgroup, and each one above it that is mounted."""
    own = {}  # By the type of file system.
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, _lines(_PROCESS / "mountinfo")):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "memory" in options):
            # A container mounts only its own part of the tree.
            root, top = PurePosixPath(fields[3]), Path(fields[4])
            below = own[kind].parts[len(root.parts) :] if root in own[kind].parents else ()
            yield from (top.joinpath(*below[:depth]) for depth in range(len(below) + 1))


def _room_in(cgroup: Path) -> float:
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
