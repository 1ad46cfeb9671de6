"""Which rank this process is, of how many."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number


@dataclass(frozen=True)
class Ranks:
    """A loader's rank and world size, and what is needed to find them again."""

    rank: int
    world_size: int
    arguments: tuple[int | None, int | None, bool]  # Those of `find`.
    group: tuple[int, int] | None  # The rank and size in the process group, if there was one.
    awaits_group: bool = False  # A launcher has started several processes, but named no rank.

    @classmethod
    def find(cls, rank: int | None, world_size: int | None, is_training: bool) -> Ranks:
        arguments, group = (rank, world_size, is_training), _place_in_group()
        if not is_training and (rank is None or world_size is None):
            return cls(0, 1, arguments, group)  # So that validating on one rank sees everything.
        found_rank, found_size = group or _place_in_environment()
        size = whole_number("world_size", found_size if world_size is None else world_size, 1)
        if rank is None:
            rank = found_rank if size > 1 else 0
        if rank is None and world_size is None and "LOCAL_RANK" in os.environ:
            return cls(0, 1, arguments, group, awaits_group=True)  # Lightning's `ddp` does this.
        if rank is None:
            raise DataError(f"world_size is {size}, but no rank is set. Pass rank, or set RANK.")
        rank = whole_number("rank", rank, 0)
        if rank >= size:
            raise DataError(f"rank must be below world_size, which is {size}, not {rank}.")
        return cls(rank, size, arguments, group)

    def in_new_group(self) -> Ranks | None:
        """Find them again, if the process has joined a group since. Leaving one changes nothing."""
        if _place_in_group() in (None, self.group):
            return None
        return Ranks.find(*self.arguments)

    def check_known(self) -> None:
        if self.awaits_group:
            raise DataError(
                "WORLD_SIZE names several processes, but no rank is set. Join the process group "
                "before you train, or pass rank and world_size."
            )


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _place_in_group() -> tuple[int, int] | None:
    if not has_process_group():
        return None
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _place_in_environment() -> tuple[Any, Any]:
    texts = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or "1"
    rank, world_size = (int(text) if text and text.isdecimal() else text for text in texts)
    return rank, world_size
