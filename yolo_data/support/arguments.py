"""Checking the Loader's arguments, and finding those that were left out."""

from __future__ import annotations

import operator
import os
from typing import Any

import torch
from yacs.config import CfgNode

from yolo_data.devices.obstacles import gist_of
from yolo_data.errors import DataError, warn
from yolo_data.support.cores import usable_cores
from yolo_data.support.wording import counted


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= lowest:
            return operator.index(value)
    except TypeError:
        pass
    raise DataError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")


def thread_count(num_workers: int | None, cfg: CfgNode) -> int:
    if num_workers is None:
        num_workers = min(cfg.system.num_workers, usable_cores())
    return max(whole_number("num_workers", num_workers, 0), 1)


def chosen_shard(rank: int | None, world_size: int | None, is_training: bool) -> tuple[int, int]:
    """Return the rank and the world size."""
    if not is_training and (rank is None or world_size is None):
        return 0, 1  # So that validating on one rank sees everything.
    found_rank, found_size = _ambient_shard()
    world_size = whole_number("world_size", found_size if world_size is None else world_size, 1)
    if rank is None:
        rank = found_rank if world_size > 1 else 0
    if rank is None:
        raise DataError(f"world_size is {world_size}, but no rank is set. Pass rank, or set RANK.")
    rank = whole_number("rank", rank, 0)
    if rank >= world_size:
        raise DataError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return rank, world_size


def _ambient_shard() -> tuple[Any, Any]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    texts = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or "1"
    rank, world_size = (int(text) if text and text.isdecimal() else text for text in texts)
    return rank, world_size


def chosen_device(device: str | torch.device) -> torch.device:
    """Return a device that exists, with its number if it is a GPU."""
    if device == "auto":
        return _best_device()
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda", "mps"):
        raise DataError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {device!r}.")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type == "mps":
        count = int(torch.backends.mps.is_available())
    else:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        found = f"only {counted(count, 'GPU')}" if count else "no such GPU"
        raise DataError(
            f"Cannot use the device '{device}', since torch finds {found}. Use 'cpu' or 'auto'."
        )
    current = torch.cuda.current_device() if parsed.type == "cuda" else 0
    return torch.device(parsed.type, current if parsed.index is None else parsed.index)


def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:  # Torch also finds a card that it has no kernels for, or that another process has taken.
        return torch.ones(1, device="cuda").device
    except RuntimeError as error:
        warn(f"Batches stay on the CPU, since torch cannot use the GPU: {gist_of(error)}")
        return torch.device("cpu")
