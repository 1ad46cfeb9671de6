"""Which rank this process is, and its share of an epoch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np
import torch

from yolo_data.errors import DataError
from yolo_data.order.position import Leg, Position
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

    def first_step(self, earlier: Sequence[Leg]) -> int:
        """Return the step at which an epoch goes on after some legs."""
        return self.steps - self._of(self.rest(earlier)).steps if earlier else 0

    def check(self, position: Position) -> None:
        if not self.first_step(position.earlier) <= position.step < self.steps:
            raise DataError(f"Step {position.step} is outside an epoch of {self.steps} steps.")

    def ranges(self, start: Position, stop: int) -> list[tuple[int, int]]:
        """Return where in the whole epoch this rank's samples lie, up to step `stop`."""
        if not start.earlier:
            return [(self.first_sample(start.step), self.first_sample(stop))]
        rest = self.rest(start.earlier)
        own = self._of(rest)
        first, last = (own.first_sample(own.steps - self.steps + s) for s in (start.step, stop))
        fill = np.arange(max(first, len(rest)), last) + (self.image_count - len(rest))
        places = np.append(rest[first:last], fill)
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return [(run.item(0), run.item(-1) + 1) for run in runs]

    def rest(self, earlier: Sequence[Leg]) -> np.ndarray:
        """Return the places in the epoch, short of its fill, that some legs have not handed out."""
        rest = np.arange(self.image_count)
        for batch_size, world_size, steps_left in earlier:
            leg = replace(self._of(rest), batch_size=batch_size, world_size=world_size)
            if steps_left >= leg.steps:
                raise DataError(f"{list(earlier)} are no parts of an epoch of this dataset.")
            rest = rest[leg.steps_of_samples() >= leg.steps - steps_left]
        return rest

    def steps_of_samples(self) -> np.ndarray:
        """Return the step in which some rank hands out each place of the epoch."""
        return np.arange(self.image_count) // self.batch_size % self.steps

    def _of(self, rest: np.ndarray) -> EpochShare:
        return replace(self, image_count=len(rest))


class DealtShare(EpochShare):
    """Each step's samples are dealt to the ranks in turn, which spreads the fillers over them."""

    def steps_of_samples(self) -> np.ndarray:
        return np.arange(self.image_count) // (self.batch_size * self.world_size)

    def batches(self, start: Position) -> list[np.ndarray]:
        """Return the places in the epoch of each batch from `start` on. Some may be short."""
        own, size = self.rest(start.earlier)[self.rank :: self.world_size], self.batch_size
        first = self.first_step(start.earlier)
        return [own[(step - first) * size :][:size] for step in range(start.step, self.steps)]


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
