"""A batch's place in a run, and all the arithmetic on it."""

from __future__ import annotations

from typing import NamedTuple


class Position(NamedTuple):
    """Its methods take `steps`, the number of batches in an epoch."""

    epoch: int
    step: int

    @classmethod
    def of_batch(cls, number: int, steps: int) -> Position:
        return cls(*divmod(number, steps))

    def batch_number(self, steps: int) -> int:
        """Count from the first batch of epoch 0."""
        return self.epoch * steps + self.step

    def advanced(self, steps: int, by: int = 1) -> Position:
        return self.of_batch(self.batch_number(steps) + by, steps)
