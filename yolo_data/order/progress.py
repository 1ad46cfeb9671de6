"""Where a loader has got to, and where its next pass begins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from yolo_data.order.share import Position


@dataclass(eq=False)
class Pass:
    """One iterator over a loader."""

    position: Position  # After the batches that the pass has handed out.
    start: Position | None = None  # Decided when the first batch is asked for.
    jumps: int = 0  # How many jumps the loader had made by then.
    is_under_way: bool = False  # Whether a second batch has been asked for.

    @property
    def next_epoch(self) -> Position:
        assert self.start
        return Position(self.start.epoch + 1, 0)


class Progress:
    """A loader's position, as its passes move it.

    A pass counts as an epoch even if it is broken off, unless it is a *look*: a pass that takes
    only the first batch, as `next(iter(loader))` does. A look leaves no trace. But some loops train
    by one look after another, so a look counts if it directly follows one. A *jump* is a move to
    another position by `set_epoch` or by a loaded state.
    """

    next_start: Position
    epoch_start: Position  # Of the epoch reached. Only resuming puts it past step 0.
    chosen_epoch: int | None  # From `set_epoch` or a state. None once the ranks have compared it.
    _reached: Position  # By the latest pass that counts.
    _current: Pass | None  # The open pass whose position a state holds.
    _has_looked: bool

    def __init__(self, start: Position, is_training: bool) -> None:
        self._is_training = is_training
        self._jumps = 0  # A pass that began before a jump no longer moves the position.
        self._begin_at(start)

    @property
    def position(self) -> Position:
        """The position that a saved state holds."""
        return self._current.position if self._current else self._reached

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
        """Count the next pass as an epoch, however short it is."""
        self._has_looked = True

    def convert(self, converted: Callable[[Position], Position]) -> None:
        """Convert every position, because an epoch now has another number of steps."""
        self._jumps, self._current = self._jumps + 1, None
        self._reached = converted(self._reached)
        self.next_start = converted(self.next_start)
        self.epoch_start = converted(self.epoch_start)

    def for_a_copy(self) -> Progress:
        """Return the progress of a copied loader. In test mode, a copy starts its split afresh."""
        position = self.position
        if not self._is_training and position != self.epoch_start:
            position = Position(position.epoch, 0)
        return Progress(position, self._is_training)

    def open(self) -> Pass:
        """Note that an iterator has been made."""
        opened = Pass(self.next_start)
        self._make_current_if_free(opened)
        return opened

    def begin(self, opened: Pass) -> Position:
        """Note that a pass is asked for its first batch, and return where it starts."""
        opened.start, opened.jumps = self.next_start, self._jumps
        opened.position = opened.start
        self._make_current_if_free(opened)
        return opened.start

    def note_first_batch(self, begun: Pass) -> bool:
        """Note a pass's first batch, and say whether the pass is already known to count."""
        if begun.jumps != self._jumps:
            return False
        follows_a_look, self._has_looked = self._has_looked, True
        if follows_a_look and self._current is begun:
            self._count(begun)
        elif follows_a_look:  # Within another pass, which keeps the position.
            self.next_start = begun.next_epoch
        return follows_a_look

    def note_going_on(self, begun: Pass) -> None:
        """Note that a pass has gone past its first batch, so that it moves the position."""
        if begun.jumps == self._jumps:
            self._count(begun)
            begun.is_under_way, self._has_looked = True, False
            self._current = None if begun.position == begun.next_epoch else begun

    def close(self, opened: Pass) -> None:
        if self._current is not opened:
            return
        self._current = None
        if opened.is_under_way:  # Any looks since its last batch were made within it.
            self.next_start, self._has_looked = opened.next_epoch, False

    def _begin_at(self, position: Position) -> None:
        self._reached = self.next_start = self.epoch_start = position
        self.chosen_epoch, self._current, self._has_looked = position.epoch, None, False

    def _make_current_if_free(self, opened: Pass) -> None:
        if self._current is None or self._current.start is None:
            self._current = opened

    def _count(self, begun: Pass) -> None:
        self._reached, self.next_start = begun.position, begun.next_epoch
        if self._is_training and begun.start and begun.position != self.next_start:
            self.epoch_start = begun.start
        else:
            self.epoch_start = Position(begun.position.epoch, 0)
