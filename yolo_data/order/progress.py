"""Where a loader has got to, and where its next pass begins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from yolo_data.order.share import Position


@dataclass(eq=False)
class Pass:
    """One iterator over a loader."""

    position: Position  # After the batches that it has handed out.
    start: Position | None = None  # It is decided when the first batch is asked for.
    jumps: int = 0  # Those that the loader had made by then.
    is_under_way: bool = False  # Whether it has been asked for a second batch.


class Progress:
    """A pass counts as an epoch even if it is broken off, unless it is a look.

    A look takes the first batch and no more, and leaves no trace. One that directly follows another
    is how some loops train, so that one counts.
    """

    next_start: Position
    epoch_start: Position  # Of the epoch reached. Only resuming puts it past step 0.
    chosen_epoch: int | None  # From `set_epoch` or a state. None once the ranks have compared it.
    _reached: Position  # By the latest pass that counts.
    _leader: Pass | None  # The open pass whose position a state holds.
    _has_looked: bool

    def __init__(self, start: Position, is_training: bool) -> None:
        self._is_training = is_training
        self._jumps = 0  # A pass that began before a jump no longer moves the position.
        self._begin_at(start)

    @property
    def position(self) -> Position:
        """What a state holds."""
        return self._leader.position if self._leader else self._reached

    def jump_to(self, position: Position) -> None:
        self._jumps += 1
        self._begin_at(position)

    def set_epoch(self, epoch: int) -> None:
        """Go to an epoch's start. For an epoch that is being resumed, that is where it resumes."""
        start = self.epoch_start if epoch == self.epoch_start.epoch else Position(epoch, 0)
        if epoch == self.position.epoch:
            self._begin_at(start)  # A pass over this epoch may go on.
        else:
            self.jump_to(start)

    def count_next_pass(self) -> None:
        """Do not take it for a look, however short it is."""
        self._has_looked = True

    def convert(self, converted: Callable[[Position], Position]) -> None:
        """Count in other steps from now on."""
        self._jumps, self._leader = self._jumps + 1, None
        self._reached, self.next_start, self.epoch_start = map(
            converted, (self._reached, self.next_start, self.epoch_start)
        )

    def for_a_copy(self) -> Progress:
        """A copy goes on as if it had loaded the state, but it validates on the whole split."""
        position = self.position
        if not self._is_training and position != self.epoch_start:
            position = Position(position.epoch, 0)
        return Progress(position, self._is_training)

    def open(self) -> Pass:
        opened = Pass(self.next_start)
        self._lead_if_free(opened)
        return opened

    def begin(self, opened: Pass) -> Position:
        opened.start, opened.jumps = self.next_start, self._jumps
        opened.position = opened.start
        self._lead_if_free(opened)
        return opened.start

    def note_first_batch(self, begun: Pass) -> bool:
        """Say whether the pass is already known to be no look."""
        if begun.jumps != self._jumps:
            return False
        follows_a_look, self._has_looked = self._has_looked, True
        if follows_a_look and self._leader is begun:
            self._keep(begun)
        elif follows_a_look:  # Within another pass, which keeps the position.
            self.next_start = _after(begun)
        return follows_a_look

    def note_going_on(self, begun: Pass) -> None:
        """The pass is past its first batch, so the position is its own."""
        if begun.jumps == self._jumps:
            self._keep(begun)
            begun.is_under_way, self._has_looked = True, False
            self._leader = None if begun.position == _after(begun) else begun

    def close(self, opened: Pass) -> None:
        if self._leader is not opened:
            return
        self._leader = None
        if opened.is_under_way:  # Any looks since its last batch were made within it.
            self.next_start, self._has_looked = _after(opened), False

    def _begin_at(self, position: Position) -> None:
        self._reached = self.next_start = self.epoch_start = position
        self.chosen_epoch, self._leader, self._has_looked = position.epoch, None, False

    def _lead_if_free(self, opened: Pass) -> None:
        if self._leader is None or self._leader.start is None:
            self._leader = opened

    def _keep(self, begun: Pass) -> None:
        self._reached, self.next_start = begun.position, _after(begun)
        if self._is_training and begun.start and begun.position != self.next_start:
            self.epoch_start = begun.start
        else:
            self.epoch_start = Position(begun.position.epoch, 0)


def _after(begun: Pass) -> Position:
    assert begun.start
    return Position(begun.start.epoch + 1, 0)
