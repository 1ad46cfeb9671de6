"""Which rank this process is, and its share of an epoch."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number


@dataclass(frozen=True)
class EpochShare:
    """One rank's contiguous range of samples. All ranks take the same number of steps."""

    image_count: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def steps(self) -> int:
        return -(-self.image_count // (self.batch_size * self.world_size))

    def first_sample(self, step: int) -> int:
        """Return the place in the whole epoch at which this rank's batch `step` begins."""
        return (self.rank * self.steps + step) * self.batch_size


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
