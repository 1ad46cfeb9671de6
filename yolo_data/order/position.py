"""A batch's place in a run, and all the arithmetic on it."""

from __future__ import annotations

from itertools import repeat
from typing import Any, NamedTuple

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
