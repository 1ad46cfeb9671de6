"""Positions in an epoch, and the share of its samples that each rank takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted


class EpochPart(NamedTuple):
    """A part of an epoch that was handed out with another batch size or world size."""

    batch_size: int
    world_size: int
    steps_left: int  # When the part was broken off.


class Position(NamedTuple):
    """Where a batch lies in a run. The methods take `steps`, the number of batches in an epoch.

    The samples that `earlier` parts have left of an epoch fill that epoch's last steps. So every
    epoch ends at the same step, and only `EpochShare` has to know of the parts.
    """

    epoch: int
    step: int
    earlier: tuple[EpochPart, ...] = ()

    def batch_number(self, steps: int) -> int:
        """Count the batches before this one, from the start of epoch 0."""
        return self.epoch * steps + self.step

    def advanced(self, steps: int, by: int = 1) -> Position:
        epoch, step = divmod(self.batch_number(steps) + by, steps)
        return Position(epoch, step, self.earlier if epoch == self.epoch else ())


@dataclass(frozen=True)
class EpochShare:
    """One rank's contiguous range of samples. All ranks take the same number of steps.

    Samples are numbered by their order in the whole epoch. Numbers from `image_count` on stand for
    the samples that fill up the last batches.
    """

    image_count: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def steps(self) -> int:
        return -(-self.image_count // (self.batch_size * self.world_size))

    def first_sample(self, step: int) -> int:
        """Return the number of the sample with which this rank's batch `step` begins."""
        return (self.rank * self.steps + step) * self.batch_size

    def first_step(self, earlier: Sequence[EpochPart]) -> int:
        """Return the step at which an epoch goes on after its `earlier` parts."""
        if not earlier:
            return 0
        return self.steps - replace(self, image_count=len(self.remaining(earlier))).steps

    def check(self, position: Position) -> None:
        if not self.first_step(position.earlier) <= position.step < self.steps:
            raise DataError(f"Step {position.step} is outside an epoch of {self.steps} steps.")

    def position_after(self, old: EpochShare, position: Position) -> Position:
        """Return the position in this share that has the same samples to come as one in `old`."""
        if (self.batch_size, self.world_size) == (old.batch_size, old.world_size):
            return position
        epoch, step, earlier = position
        if step > old.first_step(earlier):
            earlier += (EpochPart(old.batch_size, old.world_size, old.steps - step),)
        return Position(epoch, self.first_step(earlier), earlier)

    def position_from(self, old: EpochShare, position: Position) -> Position:
        """Like `position_after`, but undo a change of share after which no batch was taken.

        A state may be loaded before the process joins its group. The ranks then get the very
        batches that they would have had without the interruption.
        """
        epoch, step, earlier = position
        sizes = (self.batch_size, self.world_size)
        if earlier and sizes != (old.batch_size, old.world_size):
            last = earlier[-1]
            if sizes == (last.batch_size, last.world_size) and step <= old.first_step(earlier):
                return Position(epoch, self.steps - last.steps_left, earlier[:-1])
        return self.position_after(old, position)

    def ranges(self, start: Position, stop: int) -> list[tuple[int, int]]:
        """Return the ranges of the numbers of this rank's samples, from `start` to step `stop`."""
        if not start.earlier:
            return [(self.first_sample(start.step), self.first_sample(stop))]
        remaining = self.remaining(start.earlier)
        share = replace(self, image_count=len(remaining))  # As if they were a whole epoch.
        first_step = self.steps - share.steps
        begin = share.first_sample(start.step - first_step)
        end = share.first_sample(stop - first_step)
        fillers = np.arange(max(begin, len(remaining)), end) + (self.image_count - len(remaining))
        numbers = np.append(remaining[begin:end], fillers)
        pieces = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        return [(piece.item(0), piece.item(-1) + 1) for piece in pieces]

    def remaining(self, earlier: Sequence[EpochPart]) -> np.ndarray:
        """Return the numbers of the samples that the `earlier` parts have left, without fillers."""
        numbers = np.arange(self.image_count)
        for batch_size, world_size, steps_left in earlier:
            part = type(self)(len(numbers), batch_size, world_size=world_size)
            if steps_left >= part.steps:
                raise DataError(f"{list(earlier)} are no parts of an epoch of this dataset.")
            numbers = numbers[part.steps_of_samples() >= part.steps - steps_left]
        return numbers

    def steps_of_samples(self) -> np.ndarray:
        """Return, for each sample of the epoch, the step at which its rank hands it out."""
        return np.arange(self.image_count) // self.batch_size % self.steps


class DealtShare(EpochShare):
    """Each step's samples are dealt to the ranks in turn, which spreads the fillers over them."""

    def steps_of_samples(self) -> np.ndarray:
        return np.arange(self.image_count) // (self.batch_size * self.world_size)

    def batches(self, start: Position) -> list[np.ndarray]:
        """Return the numbers of the samples in each batch from `start` on. Some may be short."""
        numbers, size = self.remaining(start.earlier)[self.rank :: self.world_size], self.batch_size
        first = self.first_step(start.earlier)
        return [numbers[(step - first) * size :][:size] for step in range(start.step, self.steps)]


def parts_in(rows: Any) -> tuple[EpochPart, ...]:
    """Read a position's `earlier` from JSON, or raise DataError."""
    names = EpochPart._fields
    if not isinstance(rows, (list, tuple)) or not all(
        isinstance(row, (list, tuple)) and len(row) == len(names) for row in rows
    ):
        raise DataError(f"earlier must list rows of {', '.join(names)}, not {quoted(rows)}.")
    return tuple(
        EpochPart(*(whole_number(name, value, 1) for name, value in zip(names, row)))
        for row in rows
    )
