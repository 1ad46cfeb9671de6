"""The base class of every loader: its passes, its position, its ranks and its saved state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing
from functools import partial
from typing import Any, Callable, Generator, Generic, Iterator, Mapping, TypeVar

from yolo_data.errors import DataError, warn
from yolo_data.order.progress import Progress
from yolo_data.order.ranks import Order, Ranks, check_that_epochs_agree, check_that_ranks_agree
from yolo_data.order.share import EpochShare, Position
from yolo_data.order.state import position_in, saved_state
from yolo_data.support.arguments import whole_number
from yolo_data.support.wording import counted, quoted

_LONG_PASS = 50  # In batches. One rank alone may take fewer, for example to draw them.
Item = TypeVar("Item")
Self = TypeVar("Self", bound="EpochLoader[Any]")


def unchanged(batch: Any) -> Any:
    """The `collate_fn`."""
    return batch


class EpochLoader(ABC, Generic[Item]):
    """Hands out one epoch at a time, and counts only the batches that it has handed out."""

    _loaded: Position | None = None
    _ranks: Ranks | None = None  # None where `torch.distributed` has no say.
    _has_checked_ranks = False
    _share_changes = 0

    def __init__(self, is_training: bool, transform: Callable[[Item], Any] | None = None) -> None:
        if transform is not None and not callable(transform):
            raise DataError(f"transform must be a function of one batch, not {quoted(transform)}.")
        self._transform = transform
        self._progress = Progress(Position(0, 0), is_training)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        self._follow_process_group()
        assert self._epoch_share
        return self._epoch_share.steps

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
        """The epoch reached. It advances with its last batch, or with the pass after a `break`."""
        return self._progress.position.epoch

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
        steps, share, (epoch, step, _) = len(self), self._epoch_share, self._progress.position
        size = f" of {share.batch_size} samples" if share else ""
        rank = (
            f", rank {share.rank} of {share.world_size}" if share and share.world_size > 1 else ""
        )
        position = f"at step {step} of epoch {epoch}"
        return f"<{type(self).__name__} of {steps} batches{size}{rank}, {position}{self._about()}>"

    def __iter__(self) -> Iterator[Item]:
        """Run through an epoch. A pass that is broken off counts, unless it is a single look."""
        batches = self._pass()
        next(batches)  # It is now open, and will clean up even if no batch is ever asked for.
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
        return saved_state(self._run(), self._progress.position)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass give the samples of the saved epoch that no rank had been handed.

        The batch size and the world size may have changed. A changed recipe, seed or dataset raises
        DataError, and with `strict=False` it only warns.
        """
        self._follow_process_group()
        self._loaded = position_in(state_dict, self._run(), len(self), self._epoch_share, strict)
        self._progress.jump_to(self._loaded)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pass(self) -> Iterator[Any]:
        """Yield None, and then the batches."""
        opened = self._progress.open()
        try:
            yield None
            # Only now, since Lightning calls `set_epoch` after `iter`.
            self._follow_process_group()
            start, steps, changes = self._progress.begin(opened), len(self), self._share_changes
            long_pass = min(_LONG_PASS, steps - start.step)
            with closing(self._batches(start)) as batches:
                for count, batch in enumerate(batches, 1):
                    if self._transform is not None:
                        batch = self._transform(batch)
                    opened.position = start.advanced(steps, count)
                    if count > 1:
                        self._progress.note_going_on(opened)
                    elif self._progress.note_first_batch(opened):
                        self._check_ranks()
                    if count == long_pass and count > 1:
                        self._check_epoch(start.epoch)
                    yield batch
                    if self._share_changes != changes:
                        raise DataError(
                            "The process joined a group during this pass, which changed the "
                            "loader's share of the data. Start a new pass."
                        )
                    if count == 1:
                        self._check_ranks()
                        self._progress.note_going_on(opened)
        finally:
            self._progress.close(opened)

    def _pass_from(self, step: int) -> Iterator[Item]:
        """A state that has been loaded knows better than a trainer's count of steps."""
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
        return start == self._loaded and start.step > 0

    def _about(self) -> str:
        """Return the end of its `repr`."""
        return ""

    def _take_ranks(self, ranks: Ranks) -> bool:
        """Make the batches of these ranks from now on, and say whether that changed anything."""
        return False

    def _epoch_order(self) -> Order | None:
        """Name what the ranks must agree on, to divide an epoch between them."""
        return None

    def _follow_process_group(self) -> None:
        """A loader is often made before the group is, as with Lightning's `ddp_spawn`."""
        ranks = self._ranks.in_new_group() if self._ranks else None
        if ranks is None:
            return
        old_share = self._epoch_share
        has_changed = self._take_ranks(ranks)
        self._ranks, self._has_checked_ranks = ranks, False
        if has_changed:
            assert old_share and self._epoch_share
            converted = partial(self._epoch_share.position_from, old_share)
            self._progress.convert(converted)
            self._loaded = converted(self._loaded) if self._loaded else None
            self._share_changes += 1

    def _check_ranks(self) -> None:
        """It waits for a pass that is no look, since one rank alone may look at any loader."""
        if self._ranks is None or self._has_checked_ranks:
            return
        self._ranks.check_known()
        self._has_checked_ranks = True
        if self._ranks.world_size > 1 and (order := self._epoch_order()):
            check_that_ranks_agree(order, self._ranks.world_size)

    def _check_epoch(self, epoch: int) -> None:
        """A rank that has broken off a pass by itself would stay an epoch ahead of the others."""
        chosen, self._progress.chosen_epoch = self._progress.chosen_epoch, None
        if chosen is None or self._ranks is None or self._ranks.world_size == 1:
            return
        order = self._epoch_order()
        if order and order.seed is not None:
            check_that_epochs_agree(order, chosen, epoch, self._ranks.world_size)


class PassSteps:
    """The `batch_sampler`."""

    def __init__(self, loader: Any, spare: int) -> None:
        """`spare` further steps let a resumed pass end by itself, however many are skipped."""
        self.sampler, self.set_epoch, self._spare = loader, loader.set_epoch, spare

    def __len__(self) -> int:
        return len(self.sampler) + self._spare

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class PassBatches:
    """The `dataset`."""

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
