"""The life cycle of a loader whose batches are made ahead, by its threads or by servers."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Callable, ClassVar, Generator, Protocol, TypeVar

import torch

from yolo_data.batch import Batch
from yolo_data.devices.choice import chosen_device
from yolo_data.engine.builder import Delivery
from yolo_data.engine.problems import ProblemReporter
from yolo_data.errors import closed_loader_error
from yolo_data.order.epoch_loader import EpochLoader
from yolo_data.order.ranks import Ranks
from yolo_data.order.share import EpochShare, Position

Self = TypeVar("Self")


class PrefetchingLoader(EpochLoader[Batch]):
    """The base class of Loader and RemoteLoader.

    Threads, locks and memory all belong to a `Lookahead`, which a subclass makes and passes to
    `_start`. A copy of the loader gets a new one, and so does a loader whose rank or GPU changes.
    """

    _share: EpochShare
    _NOT_COPIED: ClassVar[tuple[str, ...]] = ()  # The attributes that `_restart` sets anew.

    def __init__(
        self,
        is_training: bool,
        ranks: Ranks,
        seed: int,
        transform: Callable[[Batch], Any] | None,
        device: str | torch.device,
    ) -> None:
        super().__init__(is_training, ranks, seed, transform)
        self._asked_device, self._device = device, chosen_device(device)

    @abstractmethod
    def _restart(self, share: EpochShare, device: torch.device) -> None:
        """Call `_start` with a new Lookahead, without repeating the loader's first messages."""

    @property
    def device(self) -> torch.device:
        """Where the batches lie."""
        return self._device

    @property
    def batch_size(self) -> int:
        """The samples per batch on this rank."""
        return self._share.batch_size

    @property
    def boxes_cut(self) -> int:
        """How many boxes, in the batches handed out, did not fit `dataset.max_bbox_per_scale`."""
        return self._lookahead.problems.boxes_cut

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_lookahead", "_finalizer", *self._NOT_COPIED)
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**state, "_progress": self._progress.for_a_copy(), "boxes_cut": self.boxes_cut}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        chosen_device(self._device)  # A pickle may be loaded on a host without that GPU.
        self._restart(self._share, self._device)
        # The count goes on, so that the copy does not warn of cut boxes again.
        self._lookahead.problems.boxes_cut = vars(self).pop("boxes_cut")

    def _start(self, lookahead: Lookahead, share: EpochShare, device: torch.device) -> None:
        self._lookahead, self._share, self._device = lookahead, share, device
        self._call_on_close(lookahead.close)

    def _batches(self, start: Position) -> Generator[Batch, None, None]:
        return self._lookahead.batches(start, self._share.steps)

    def _take_share(self, share: EpochShare) -> bool:
        device = self._device
        if device.type == "cuda":  # A rank chooses its GPU as it joins the group.
            device = chosen_device(self._asked_device)
        if self._is_closed or (share, device) == (self._share, self._device):
            return False
        close_old_lookahead, boxes_cut = self._finalizer, self.boxes_cut
        assert close_old_lookahead
        self._restart(share, device)
        self._lookahead.problems.boxes_cut = boxes_cut
        close_old_lookahead()  # Last, so that the new one finds the pixel cache still in memory.
        return True


class SharedByCopies:
    """A record that is never written to, so that a deep copy of its loader may share it."""

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self


class Producer(Protocol):
    """Makes batches ahead of the caller, from one position onwards and through every epoch."""

    @property
    def position(self) -> Position:
        """The epoch and step of the batch that `take` returns next."""

    def start(self) -> None: ...

    def take(self) -> Delivery: ...

    def pause(self) -> None:
        """Note that a pass has ended. The producer may then stop by itself, to free its memory."""

    def resume(self) -> bool:
        """End a pause, and say whether the producer can still make batches."""

    def stop(self) -> None: ...


class Lookahead:
    """Gives each pass a producer, and keeps the last one at work between epochs.

    It must not refer to its loader, whose finalizer closes it.
    """

    def __init__(
        self,
        new_producer: Callable[[Position], Producer],
        problems: ProblemReporter,
        free_memory: Callable[[], None] | None = None,
    ) -> None:
        self._new_producer, self.problems, self._free_memory = new_producer, problems, free_memory
        self._paused: Producer | None = None  # Already at work on the epoch after the last pass.
        self._producers: set[Producer] = set()
        self._is_closed = False

    def batches(self, start: Position, steps: int) -> Generator[Batch, None, None]:
        """Yield an epoch of so many `steps`, from `start` on."""
        producer = self._producer_at(start)
        try:
            for _ in range(start.step + 1, steps):
                yield self._take(producer)
            last_batch = self._take(producer)
        except BaseException:  # Also `break`, which closes the generator.
            self._stop(producer)
            raise
        # The pass ends before its last batch is handed out, since a caller may never come back.
        self._stop(self._paused)
        producer.pause()
        self._paused = producer
        yield last_batch

    def close(self) -> None:
        self._is_closed = True
        for producer in list(self._producers):
            producer.stop()
        if self._free_memory:
            self._free_memory()

    def _take(self, producer: Producer) -> Batch:
        if self._is_closed:
            raise closed_loader_error()
        delivery = producer.take()
        self.problems.report(delivery)
        return delivery.batch

    def _producer_at(self, position: Position) -> Producer:
        paused, self._paused = self._paused, None
        if paused and paused.position == position and paused.resume():
            return paused
        self._stop(paused)
        producer = self._new_producer(position)
        self._producers.add(producer)
        producer.start()
        return producer

    def _stop(self, producer: Producer | None) -> None:
        if producer:
            producer.stop()
            self._producers.discard(producer)
