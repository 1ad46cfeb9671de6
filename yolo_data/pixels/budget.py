"""How many bytes a pixel cache may take."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from yolo_data.pixels.host_room import host_room
from yolo_data.storage.cache_folder import disk_bytes
from yolo_data.storage.private_folders import make_private_folder

GB = 1e9
_SHARE = 0.4  # Of what is free. A training and a validation cache together still leave some.
_LARGEST_SHARE = 0.9  # Whatever is asked for, the pool and the model need some too.


@dataclass(frozen=True)
class Budget:
    byte_count: float
    is_cut: bool = False  # Whether the host's room has made it less than was asked for.

    def fitting(self, image_bytes: np.ndarray) -> int:
        """Count the first images that fit."""
        return int(np.searchsorted(np.cumsum(image_bytes), self.byte_count, side="right"))


def ram_budget(asked: float, room: float, is_shared: bool) -> Budget:
    """Bound a cache on a host that has `room` bytes. `asked` is 0 if the config does not say."""
    if asked:
        most = _LARGEST_SHARE * room
        return Budget(min(asked, most), is_cut=asked > most)
    return Budget(_SHARE * room / (1 if is_shared else local_ranks()))


def memory_budget(device: torch.device) -> float:
    """Return the default bound for memory that one process keeps to itself."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _SHARE * (torch.cuda.mem_get_info(device)[0] + spare)
    return ram_budget(0, host_room(), is_shared=False).byte_count


def local_ranks(default: int = 1) -> int:
    """Count this host's ranks, if the launcher tells."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(text) if text.isdecimal() else default, 1)


def disk_budget(file: Path) -> float:
    """Count what `file` already takes as free, so that its budget is the same in every run."""
    make_private_folder(file.parent)
    return _SHARE * (
        shutil.disk_usage(file.parent).free + (disk_bytes(file) if file.exists() else 0)
    )
