"""Checking the Loader's arguments, and finding those that were left out."""

from __future__ import annotations

import operator
import os
from typing import Any

import torch

from yolo_data.errors import DataError, warn
from yolo_data.wording import counted

_OLDEST_GPU = (7, 0)  # Triton compiles for nothing older.


def whole_number(name: str, value: Any, lowest: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= lowest:
            return operator.index(value)
    except TypeError:
        pass
    raise DataError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")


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
    """Return a device that the loader can draw on."""
    chosen = plain_device(device)
    obstacle = _drawing_obstacle(chosen) if chosen.type == "cuda" else None
    if obstacle is None:
        return chosen
    if device != "auto":
        raise DataError(f"Cannot use the device '{device}', since {obstacle}. Use 'cpu' or 'auto'.")
    warn(f"The loader will draw on the CPU, since {obstacle}.")
    return torch.device("cpu")


def plain_device(device: str | torch.device) -> torch.device:
    """Return the CPU, or a GPU that exists, with its number."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise DataError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if parsed.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        found = f"only {counted(count, 'GPU')}" if count else "no GPU"
        raise DataError(
            f"Cannot use the device '{device}', since torch finds {found}. Use 'cpu' or 'auto'."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if parsed.index is None else parsed.index
    )


def _drawing_obstacle(device: torch.device) -> str | None:
    if not has_triton():
        return "the kernel needs Triton 3, which comes with torch 2.4 and later on Linux"
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "the GPU is too old for Triton"
    import triton

    try:  # This builds Triton's driver, which takes a C compiler and Python's headers.
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton does not start ({str(error).partition(chr(10))[0]})"
    return None


def has_triton() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return int(triton.__version__.split(".")[0]) >= 3
