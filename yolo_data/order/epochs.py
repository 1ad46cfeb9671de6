"""What every loader shares, wherever its batches are made: the position, and how it moves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any, Callable, Generator, Generic, Iterator, Mapping, TypeVar

from yolo_data.errors import DataError, warn
from yolo_data.order.position import EpochPart, Position
from yolo_data.order.share import EpochShare
from yolo_data.order.state import position_in, saved_state
from yolo_data.order.torch_parts import PassBatches, PassSteps, unchanged
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import counted, quoted

Item = TypeVar("Item")
Self = TypeVar("Self", bound="EpochLoader[Any]")
_HARMLESS_RESTARTS = 2  # A peek or two at the first batch is usual.


class EpochLoader(ABC, Generic[Item]):
    """Hands out one epoch at a time, and counts only the batches that it has handed out."""

    _earlier: tuple[EpochPart, ...] = ()  # Of the current epoch.
    _loaded: Position | None = None

    def __init__(self, is_training: bool, transform: Callable[[Item], Any] | None = None) -> None:
        if transform is not None and not callable(transform):
            raise DataError(f"transform must be a function of one batch, not {quoted(transform)}.")
        self._transform = transform
        self._warns_of_restarts = is_training
        self._states_loaded = 0
        self._move_to(Position(0, 0))

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work and free its memory."""

    @abstractmethod
    def _batches(self, start: Position) -> Generator[Item, None, None]:
        """Yield the rest of an epoch. It may be closed early, or never resumed after its end."""

    @abstractmethod
    def _run(self) -> dict[str, Any]:
        """Name all that decides the samples, in values fit for JSON."""

    @property
    @abstractmethod
    def _epoch_share(self) -> EpochShare | None:
        """How the ranks share an epoch, if that is known."""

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

    @property
    def batch_sampler(self) -> PassSteps:
        """Accelerate's `skip_first_batches` builds on this and on the next three attributes."""
        return PassSteps(self, spare=len(self.dataset) * self._is_resuming)

    @property
    def dataset(self) -> PassBatches:
        """A stand-in for trainers that expect a DataLoader. Its length is an epoch's samples."""
        share = self._epoch_share
        return PassBatches(self._pass_from, share.image_count if share else len(self))

    collate_fn, prefetch_factor = staticmethod(unchanged), None

    def __repr__(self) -> str:
        share = self._epoch_share
        size = f" of {share.batch_size} samples" if share else ""
        rank = (
            f", rank {share.rank} of {share.world_size}" if share and share.world_size > 1 else ""
        )
        position = f"at step {self._step} of epoch {self._epoch}"
        return (
            f"<{type(self).__name__} of {len(self)} batches{size}{rank}, {position}{self._about()}>"
        )

    def __iter__(self) -> Iterator[Item]:
        """Run through the current epoch. A pass that is broken off leaves the epoch unchanged."""
        self._count_restart()
        self._step = self._first_step  # Now, for a state that is taken before the first batch.
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a loaded state's epoch keeps its position."""
        epoch = whole_number("epoch", epoch, 0)
        if self._earlier and epoch == self._epoch + 1 and self._step > self._first_step:
            warn(
                f"Epoch {self._epoch} was resumed with another batch size or world size, and is "
                f"ended {counted(len(self) - self._step, 'batch')} early, so their samples are "
                "skipped. A trainer that counts steps must go on from state_dict()['step']."
            )
        self._move_to(self._start if epoch == self._epoch else Position(epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as a small dict fit for JSON."""
        return saved_state(self._run(), self._start._replace(step=self._step))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass give the samples of the saved epoch that no rank had been handed.

        The batch size and the world size may have changed. A changed recipe, seed or dataset raises
        DataError, and with `strict=False` it only warns.
        """
        self._move_to(position_in(state_dict, self._run(), len(self), self._epoch_share, strict))
        self._loaded, self._states_loaded = self._start, self._states_loaded + 1

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pass(self) -> Iterator[Item]:
        # The position is read at the first batch, since Lightning calls `set_epoch` after `iter`.
        start, self._step = self._start, self._first_step
        states_loaded = self._states_loaded
        with closing(self._batches(start)) as batches:
            for step, batch in enumerate(batches, start.step):
                if self._transform is not None:
                    batch = self._transform(batch)
                # A position that was set during this pass is for the next one.
                if (self._epoch, self._states_loaded) == (start.epoch, states_loaded):
                    following = Position(start.epoch, step).advanced(len(self))
                    if following.epoch == start.epoch:
                        self._step = following.step
                    else:
                        self._move_to(following)
                yield batch

    def _pass_from(self, step: int) -> Iterator[Item]:
        """A state that has been loaded knows better than a trainer's count of steps."""
        if not self._is_resuming:
            if step >= len(self):
                return iter(())
            self._move_to(Position(self._epoch, step))
        return self._pass()

    @property
    def _is_resuming(self) -> bool:
        return self._start == self._loaded and self._first_step > 0

    def _about(self) -> str:
        """Return the end of its `repr`."""
        return ""

    @property
    def _start(self) -> Position:
        return Position(self._epoch, self._first_step, self._earlier)

    def _move_to(self, position: Position) -> None:
        self._epoch, step, self._earlier = position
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
