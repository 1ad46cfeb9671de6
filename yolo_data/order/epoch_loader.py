"""The base class of every loader: its passes, its position, its ranks and its saved state."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Generator, Generic, Iterator, Mapping, TypeVar

from yolo_data.errors import DataError, closed_loader_error, warn
from yolo_data.order.ranks import Order, Ranks, check_that_epochs_agree, check_that_ranks_agree
from yolo_data.order.share import EpochShare, Position
from yolo_data.order.state import Identity, position_in, saved_state
from yolo_data.support.arguments import check_function, whole_number
from yolo_data.support.wording import counted

# Ranks compare their epochs at this batch of a pass. One rank alone may take fewer, to plot them.
_EPOCH_CHECK_BATCH = 50
Item = TypeVar("Item")
Self = TypeVar("Self", bound="EpochLoader[Any]")


def unchanged(batch: Any) -> Any:
    """The `collate_fn` for items that are whole batches already."""
    return batch


class EpochLoader(ABC, Generic[Item]):
    """Hands out one epoch at a time, and counts only the batches that it has handed out.

    A subclass sets `_share`, and supplies `_batches` and `_identity`.
    """

    _share: EpochShare | None  # None for a wrapped loader whose order is unknown.

    def __init__(
        self,
        is_training: bool,
        ranks: Ranks | None = None,
        seed: int = 0,
        transform: Callable[[Item], Any] | None = None,
    ) -> None:
        """Without `ranks`, the loader ignores `torch.distributed`."""
        if transform is not None:
            check_function("transform", transform, "a function of one batch")
        self._is_training, self._transform = is_training, transform
        self._seed = whole_number("seed", seed, 0)
        self._ranks, self._has_checked_ranks = ranks, False
        self._share_changes = 0
        self._progress = Progress(Position(0, 0), is_training)
        self._loaded_position: Position | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None

    @abstractmethod
    def _batches(self, start: Position) -> Generator[Item, None, None]:
        """Yield an epoch from `start` on. It may be closed early, or left at its last batch."""

    @abstractmethod
    def _identity(self) -> Identity:
        """Return all that decides the samples, in values fit for JSON."""

    def _source_and_fingerprint(self) -> tuple[str, str]:
        """Return a name for the data and a digest of it, which the ranks compare."""
        return "the data", ""

    def _repr_details(self) -> str:
        return ""

    def _take_share(self, share: EpochShare) -> bool:
        """Make the batches of `share` from now on, and say whether that changes anything."""
        has_changed = share != self._share
        self._share = share
        return has_changed

    @property
    def epoch(self) -> int:
        """The epoch reached. It advances with its last batch, or with the pass after a `break`."""
        return self._progress.position.epoch

    @property
    def sampler(self: Self) -> Self:
        """The loader itself, for trainers that call `loader.sampler.set_epoch(epoch)`.

        Lightning does, and loads no state from a checkpoint that was saved between epochs.
        """
        return self

    # Accelerate's `skip_first_batches` builds a new DataLoader from the next four attributes.
    collate_fn = staticmethod(unchanged)
    prefetch_factor = None

    @property
    def batch_sampler(self) -> _StepSampler:
        """A stand-in for trainers that expect a DataLoader. It yields an epoch's steps."""
        return _StepSampler(self, extra_steps=len(self.dataset) if self._is_resuming else 0)

    @property
    def dataset(self) -> _BatchDataset:
        """A stand-in for trainers that expect a DataLoader. Its length is an epoch's samples."""
        return _BatchDataset(self._pass_from, self._share.image_count if self._share else len(self))

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        self._follow_process_group()
        assert self._share
        return self._share.steps

    def __repr__(self) -> str:
        text = f"{type(self).__name__} of {len(self)} batches"
        if share := self._share:
            text += f" of {share.batch_size} samples"
            if share.world_size > 1:
                text += f", rank {share.rank} of {share.world_size}"
        position = self._progress.position
        return f"<{text}, at step {position.step} of epoch {position.epoch}{self._repr_details()}>"

    def __iter__(self) -> Iterator[Item]:
        """Go through an epoch. A pass that is broken off counts, unless it took a single batch."""
        batches = self._pass()
        next(batches)  # The pass is now open, and will clean up even if no batch is asked for.
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a loaded state's epoch keeps its position."""
        epoch = whole_number("epoch", epoch, 0)
        reached, start = self._progress.position, self._progress.epoch_start
        if reached.earlier and epoch == reached.epoch + 1 and reached.step > start.step:
            warn(
                f"Epoch {reached.epoch} was resumed with another batch size or world size, and is "
                f"ended {counted(len(self) - reached.step, 'batch')} early, so their samples are "
                "skipped. A trainer that counts steps must go on from state_dict()['step']."
            )
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as a small dict fit for JSON."""
        self._follow_process_group()
        return saved_state(self._identity(), self._progress.position)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass give the samples of the saved epoch that no rank had been handed.

        The batch size and the world size may have changed. A changed recipe, seed or dataset raises
        DataError, and with `strict=False` it only warns.
        """
        self._follow_process_group()
        position = position_in(state_dict, self._identity(), len(self), self._share, strict)
        self._loaded_position = position
        self._progress.jump_to(position)

    def close(self) -> None:
        """Stop all work ahead and free its memory. Batches already handed out stay valid."""
        if self._finalizer:
            self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call_on_close(self, shut_down: Callable[[], None]) -> None:
        """Have `shut_down` called when the loader is closed or dropped, or the program exits.

        `shut_down` must not refer to the loader, or the loader is never dropped.
        """
        self._finalizer = weakref.finalize(self, shut_down)

    @property
    def _is_closed(self) -> bool:
        return self._finalizer is not None and not self._finalizer.alive

    def _check_open(self) -> None:
        if self._is_closed:
            raise closed_loader_error()

    def _pass(self) -> Iterator[Any]:
        """Yield None, and then the batches."""
        this_pass = self._progress.open()
        try:
            yield None
            # The start is chosen only now, since Lightning calls `set_epoch` after `iter`.
            self._follow_process_group()
            start = self._progress.begin(this_pass)
            steps, share_changes = len(self), self._share_changes
            epoch_check_batch = min(_EPOCH_CHECK_BATCH, steps - start.step)
            self._check_open()
            with closing(self._batches(start)) as batches:
                for count, batch in enumerate(batches, 1):
                    if self._transform is not None:
                        batch = self._transform(batch)
                    this_pass.position = start.advanced(steps, count)
                    if count > 1:
                        self._progress.note_going_on(this_pass)
                        if count == epoch_check_batch:
                            self._check_epoch(start.epoch)
                    elif self._progress.note_first_batch(this_pass):
                        self._check_ranks()
                    yield batch
                    if self._share_changes != share_changes:
                        raise DataError(
                            "The process joined a group during this pass, which changed the "
                            "loader's share of the data. Start a new pass."
                        )
                    if count == 1:  # The caller has come back for more, so this is no mere look.
                        self._check_ranks()
                        self._progress.note_going_on(this_pass)
        finally:
            self._progress.close(this_pass)

    def _pass_from(self, step: int) -> Iterator[Item]:
        """Begin a pass at a trainer's `step`, unless a loaded state says where to begin."""
        if not self._is_resuming:
            if step >= len(self):
                return iter(())
            if step > 0:
                self._progress.jump_to(Position(self.epoch, step))
            if step == len(self) - 1:  # The trainer will ask for no second batch.
                self._progress.count_next_pass()
        return iter(self)

    @property
    def _is_resuming(self) -> bool:
        start = self._progress.next_start
        return start == self._loaded_position and start.step > 0

    def _follow_process_group(self) -> None:
        """Take the rank from a group that was made after the loader, as `ddp_spawn` makes it."""
        ranks = self._ranks.in_new_group() if self._ranks else None
        if ranks is None:
            return
        old_share = self._share
        assert old_share
        new_share = replace(old_share, rank=ranks.rank, world_size=ranks.world_size)
        has_changed = self._take_share(new_share)
        self._ranks, self._has_checked_ranks = ranks, False
        if has_changed:
            in_new_share = partial(new_share.position_from, old_share)
            self._progress.convert(in_new_share)
            if self._loaded_position:
                self._loaded_position = in_new_share(self._loaded_position)
            self._share_changes += 1

    def _check_ranks(self) -> None:
        """Compare the order with the other ranks', once. One rank alone may take a mere look."""
        if self._ranks is None or self._has_checked_ranks:
            return
        self._ranks.check_known()
        self._has_checked_ranks = True
        if self._ranks.world_size > 1:
            check_that_ranks_agree(self._epoch_order(), self._ranks.world_size)

    def _check_epoch(self, epoch: int) -> None:
        """Catch a rank that has broken off a pass by itself, and so is an epoch ahead."""
        chosen_epoch, self._progress.chosen_epoch = self._progress.chosen_epoch, None
        world_size = self._ranks.world_size if self._ranks else 1
        if chosen_epoch is not None and world_size > 1 and self._is_training:
            check_that_epochs_agree(self._epoch_order(), chosen_epoch, epoch, world_size)

    def _epoch_order(self) -> Order:
        assert self._share
        source, fingerprint = self._source_and_fingerprint()
        seed = self._seed if self._is_training else None
        return Order(source, self._share.image_count, fingerprint, self._share.batch_size, seed)


class _StepSampler:
    """A `batch_sampler` whose "indices" are steps, so that skipped batches are never made."""

    def __init__(self, loader: EpochLoader[Any], extra_steps: int) -> None:
        """`extra_steps` let a resumed pass reach its end, however many steps a trainer skips."""
        self.sampler, self.set_epoch, self._extra_steps = loader, loader.set_epoch, extra_steps

    def __len__(self) -> int:
        return len(self.sampler) + self._extra_steps

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class _BatchDataset:
    """A `dataset` that gives a whole batch for each step of a `_StepSampler`."""

    def __init__(self, pass_from: Callable[[int], Iterator[Any]], sample_count: int) -> None:
        self._pass_from, self._sample_count = pass_from, sample_count
        self._batches: Iterator[Any] = iter(())
        self._next_step: int | None = None

    def __len__(self) -> int:
        return self._sample_count

    def __getitems__(self, step: int) -> Any:
        if step != self._next_step:
            self._batches = self._pass_from(step)
        self._next_step = step + 1
        return next(self._batches)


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
