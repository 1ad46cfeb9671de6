"""What every loader shares, wherever its batches are made: the position, and how it moves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any, Callable, Generator, Generic, Iterator, Mapping, TypeVar

from yolo_data.errors import DataError, warn
from yolo_data.order.position import Position
from yolo_data.order.state import position_in, saved_state
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import quoted

Item = TypeVar("Item")
Self = TypeVar("Self", bound="EpochLoader[Any]")
_HARMLESS_RESTARTS = 2  # A peek or two at the first batch is usual.


class EpochLoader(ABC, Generic[Item]):
    """Hands out one epoch at a time, and counts only the batches that it has handed out."""

    def __init__(self, is_training: bool, transform: Callable[[Item], Any] | None = None) -> None:
        if transform is not None and not callable(transform):
            raise DataError(f"transform must be a function of one batch, not {quoted(transform)}.")
        self._transform = transform
        self._warns_of_restarts = is_training
        self._states_loaded = 0
        self._move_to(0, 0)

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work and free its memory."""

    @abstractmethod
    def _batches(self, epoch: int, step: int) -> Generator[Item, None, None]:
        """Yield an epoch from `step` on. It may be closed early, or never resumed after its end."""

    @abstractmethod
    def _run(self) -> dict[str, Any]:
        """Name all that decides the samples, in values fit for JSON."""

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It advances as an epoch's last batch is handed out."""
        return self._epoch

    @property
    def sampler(self: Self) -> Self:
        """The loader itself, for trainers that call `loader.sampler.set_epoch(epoch)`.

        Lightning does, and loads no state from a checkpoint that was saved between epochs.
        """
        return self

    batch_sampler = sampler  # Lightning reads this from whatever has a `sampler`.

    def __iter__(self) -> Iterator[Item]:
        """Run through the current epoch. A pass that is broken off leaves the epoch unchanged."""
        self._count_restart()
        self._step = self._first_step  # Now, for a state that is taken before the first batch.
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a loaded state's epoch keeps its position."""
        epoch = whole_number("epoch", epoch, 0)
        self._move_to(epoch, self._first_step if epoch == self._epoch else 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as a small dict fit for JSON."""
        return saved_state(self._run(), self._epoch, self._step)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass begin with the batch that would have followed the saved position."""
        self._move_to(*position_in(state_dict, self._run(), len(self)))
        self._states_loaded += 1

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pass(self) -> Iterator[Item]:
        # The position is read at the first batch, since Lightning calls `set_epoch` after `iter`.
        epoch, self._step = self._epoch, self._first_step
        states_loaded = self._states_loaded
        with closing(self._batches(epoch, self._first_step)) as batches:
            for step, batch in enumerate(batches, self._first_step):
                if self._transform is not None:
                    batch = self._transform(batch)
                # A position that was set during this pass is for the next one.
                if (self._epoch, self._states_loaded) == (epoch, states_loaded):
                    following = Position(epoch, step).advanced(len(self))
                    if following.epoch == epoch:
                        self._step = following.step
                    else:
                        self._move_to(*following)
                yield batch

    def _move_to(self, epoch: int, step: int) -> None:
        self._epoch = epoch
        self._first_step = step  # Where a pass over this epoch begins. Only resuming moves it.
        self._step = step  # Where the latest pass has got to.
        self._restarts = 0

    def _count_restart(self) -> None:
        self._restarts += self._step > self._first_step
        if self._restarts > _HARMLESS_RESTARTS and self._warns_of_restarts:
            self._warns_of_restarts = False
            warn(
                f"Epoch {self._epoch} keeps being broken off and begun again, so it repeats "
                "the same batches. Call loader.set_epoch(epoch) before each pass."
            )
