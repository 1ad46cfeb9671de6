"""The life cycle of a loader whose batches are made ahead, by its threads or by servers."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Callable, ClassVar, Generator, Protocol, TypeVar

from yolo_data.batch import Batch
from yolo_data.engine.builder import Delivery
from yolo_data.engine.problems import ProblemReporter
from yolo_data.errors import closed_loader_error
from yolo_data.order.epoch_loader import EpochLoader
from yolo_data.order.share import Position

Item = TypeVar("Item")
Self = TypeVar("Self")


class Unchanging:
    """A record that is never written to, so that a deep copy may share it."""

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self


class CopyableLoader(EpochLoader[Item]):
    """A copy takes every attribute but the working parts, which it makes afresh."""

    _WORKING_PARTS: ClassVar[tuple[str, ...]]  # The names of those attributes.

    @property
    @abstractmethod
    def boxes_cut(self) -> int:
        """A copy goes on from this count, so that it does not warn of cut boxes again."""

    @abstractmethod
    def _remake_working_parts(self, boxes_cut: int) -> None:
        """Set those attributes in a copy, without repeating the original's messages."""

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: part for name, part in vars(self).items() if name not in self._WORKING_PARTS}
        progress = self._progress.for_a_copy()
        return {**kept, "_progress": progress, "_boxes_cut_so_far": self.boxes_cut}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._remake_working_parts(vars(self).pop("_boxes_cut_so_far"))


class Producer(Protocol):
    """Makes batches ahead of the caller, from one position onwards and through every epoch."""

    @property
    def position(self) -> Position:
        """The epoch and step of the batch that `take` returns next."""

    def start(self) -> None: ...

    def take(self) -> Delivery: ...

    def rest(self) -> None:
        """Be told that a pass has ended. It may then stop by itself, to free its memory."""

    def resume(self) -> bool:
        """End a rest, and say whether it can still make batches."""

    def stop(self) -> None: ...


class Lookahead:
    """It must not refer to its loader, whose finalizer closes it."""

    def __init__(
        self, producer_at: Callable[[Position], Producer], steps: int, problems: ProblemReporter
    ) -> None:
        self._new_producer, self._steps, self._problems = producer_at, steps, problems
        self._idle: Producer | None = None  # Already at work on the epoch after the last pass.
        self._producers: set[Producer] = set()
        self._is_closed = False

    def batches(self, start: Position) -> Generator[Batch, None, None]:
        self._check_open()
        producer = self._producer_at(start)
        try:
            for _ in range(start.step + 1, self._steps):
                yield self._take(producer)
            batch = self._take(producer)
        except BaseException:  # Also `break`, which closes the generator.
            self._stop(producer)
            raise
        self._stop(self._idle)
        producer.rest()
        self._idle = producer
        yield batch

    def close(self) -> None:
        self._is_closed = True
        for producer in list(self._producers):
            producer.stop()

    def _check_open(self) -> None:
        if self._is_closed:
            raise closed_loader_error()

    def _take(self, producer: Producer) -> Batch:
        self._check_open()
        delivery = producer.take()
        self._problems.report(delivery)
        return delivery.batch

    def _producer_at(self, position: Position) -> Producer:
        idle, self._idle = self._idle, None
        if idle and idle.position == position and idle.resume():
            return idle
        self._stop(idle)
        producer = self._new_producer(position)
        self._producers.add(producer)
        producer.start()
        return producer

    def _stop(self, producer: Producer | None) -> None:
        if producer:
            producer.stop()
            self._producers.discard(producer)
