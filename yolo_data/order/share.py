"""Positions in an epoch, and the share of its samples that each rank takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted


class EpochPart(NamedTuple):
    """A part of an epoch that was handed out with another batch size or world size."""

    batch_size: int
    world_size: int
    steps_left: int  # When it was broken off.


class Position(NamedTuple):
    """Its methods take `steps`, the number of batches in an epoch.

    What `earlier` parts have left of an epoch takes that epoch's last steps. So every epoch ends at
    the same step, and only a rank's share has to know of the parts.
    """

    epoch: int
    step: int
    earlier: tuple[EpochPart, ...] = ()

    def batch_number(self, steps: int) -> int:
        """Count from the first batch of epoch 0."""
        return self.epoch * steps + self.step

    def advanced(self, steps: int, by: int = 1) -> Position:
        epoch, step = divmod(self.batch_number(steps) + by, steps)
        return Position(epoch, step, self.earlier if epoch == self.epoch else ())


def parts_in(rows: Any) -> tuple[EpochPart, ...]:
    """Read parts from JSON, or raise DataError."""
    if not isinstance(rows, (list, tuple)) or not all(
        isinstance(row, (list, tuple)) and len(row) == len(EpochPart._fields) for row in rows
    ):
        raise DataError(
            f"earlier must list rows of {', '.join(EpochPart._fields)}, not {quoted(rows)}."
        )
    return tuple(EpochPart(*map(whole_number, EpochPart._fields, row, repeat(1))) for row in rows)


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

    def first_step(self, earlier: Sequence[EpochPart]) -> int:
        """Return the step at which an epoch goes on after some parts."""
        return self.steps - self._of(self.remaining(earlier)).steps if earlier else 0

    def check(self, position: Position) -> None:
        if not self.first_step(position.earlier) <= position.step < self.steps:
            raise DataError(f"Step {position.step} is outside an epoch of {self.steps} steps.")

    def position_from(self, old: EpochShare, position: Position) -> Position:
        """Return the position in this share that has the same samples to come as one in `old`."""
        sizes, old_sizes = (self.batch_size, self.world_size), (old.batch_size, old.world_size)
        if sizes == old_sizes:
            return position
        epoch, step, earlier = position
        if step > old.first_step(earlier):
            earlier += (EpochPart(*old_sizes, old.steps - step),)
        elif earlier and earlier[-1][:2] == sizes:  # Back in the share that the epoch began in.
            return Position(epoch, self.steps - earlier[-1].steps_left, earlier[:-1])
        return Position(epoch, self.first_step(earlier), earlier)

    def ranges(self, start: Position, stop: int) -> list[tuple[int, int]]:
        """Return where in the whole epoch this rank's samples lie, up to step `stop`."""
        if not start.earlier:
            return [(self.first_sample(start.step), self.first_sample(stop))]
        rest = self.remaining(start.earlier)
        own = self._of(rest)
        first, last = (own.first_sample(own.steps - self.steps + s) for s in (start.step, stop))
        fill = np.arange(max(first, len(rest)), last) + (self.image_count - len(rest))
        places = np.append(rest[first:last], fill)
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return [(run.item(0), run.item(-1) + 1) for run in runs]

    def remaining(self, earlier: Sequence[EpochPart]) -> np.ndarray:
        """Return the places in the epoch, short of its fill, that earlier parts have left."""
        rest = np.arange(self.image_count)
        for batch_size, world_size, steps_left in earlier:
            part = replace(self._of(rest), batch_size=batch_size, world_size=world_size)
            if steps_left >= part.steps:
                raise DataError(f"{list(earlier)} are no parts of an epoch of this dataset.")
            rest = rest[part.steps_of_samples() >= part.steps - steps_left]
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
        own, size = self.remaining(start.earlier)[self.rank :: self.world_size], self.batch_size
        first = self.first_step(start.earlier)
        return [own[(step - first) * size :][:size] for step in range(start.step, self.steps)]
