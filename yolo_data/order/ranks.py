"""Which rank this process is, of how many."""

from __future__ import annotations

import os
from typing import Any

import torch

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number


def rank_and_world_size(
    rank: int | None, world_size: int | None, is_training: bool
) -> tuple[int, int]:
    if not is_training and (rank is None or world_size is None):
        return 0, 1  # So that validating on one rank sees everything.
    found_rank, found_size = _ambient_rank()
    world_size = whole_number("world_size", found_size if world_size is None else world_size, 1)
    if rank is None:
        rank = found_rank if world_size > 1 else 0
    if rank is None:
        raise DataError(f"world_size is {world_size}, but no rank is set. Pass rank, or set RANK.")
    rank = whole_number("rank", rank, 0)
    if rank >= world_size:
        raise DataError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return rank, world_size


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _ambient_rank() -> tuple[Any, Any]:
    if has_process_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    texts = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or "1"
    rank, world_size = (int(text) if text and text.isdecimal() else text for text in texts)
    return rank, world_size
