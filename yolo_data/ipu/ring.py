"""The parent's end of PopTorch's asynchronous loader."""

from __future__ import annotations

import atexit
import multiprocessing
import threading
import warnings
from contextlib import suppress
from typing import Any, Iterator

from yolo_data.errors import DataError
from yolo_data.ipu.child_dataset import ChildDataset
from yolo_data.ipu.sdk import import_poptorch
from yolo_data.ipu.slots import ChildMessage, Copier, read_message
from yolo_data.order.position import Position
from yolo_data.redaction import redacted_cause

_GRACE_SECONDS = 1.5  # PopTorch itself would wait 20 s for a child that is stuck.
_POLL_MS = 5  # Of the child, while the ring is full. PopTorch's 0.1 keeps a core busy.


class ChildError(Exception):
    """The cause of an error from the child. Its text is the traceback there."""


class Ring:
    """Gives the batch at any position. Taken in order, even across epochs, it is already there."""

    def __init__(self, options: Any, dataset: ChildDataset, steps: int) -> None:
        self._options, self._dataset, self._steps = options, dataset, steps
        self._loader: Any = None  # Made on first use, since it starts to load at once.
        self._slots: Iterator[Any] = iter(())
        self._position: Position | None = None  # Of the next batch in the ring.
        self._children: set[Any] = set()
        self._warnings_seen = 0
        self._copier = Copier()

    def take(self, position: Position) -> ChildMessage:
        try:
            if self._position != position:
                self._seek(position)
            message = self._read()
        except BaseException:  # Also Ctrl-C, after which the ring's state is unknown.
            self.stop()
            raise
        self._position = position.advanced(self._steps)
        self._warnings_seen += len(message.warnings)
        if message.error is not None:
            self.stop()
        for warning in message.warnings:
            warnings.warn(warning, stacklevel=2)
        if message.error is not None:
            raise message.error from ChildError(f"In PopTorch's process:\n{message.traceback}")
        return message

    def stop(self) -> None:
        """End the child. A later `take` starts another."""
        loader, self._loader, self._slots = self._loader, None, iter(())
        self._position, self._warnings_seen, self._copier = None, 0, Copier()
        children, self._children = self._children, set()
        if loader is not None:
            atexit.unregister(self.stop)
            killer = threading.Timer(_GRACE_SECONDS, _kill, [children])
            with suppress(RuntimeError):  # Some Pythons start no thread while they exit.
                killer.start()
            loader.terminate()
            killer.cancel()

    def forget_a_dead_child(self) -> None:
        """PopTorch would fail, or wait for ever, for its answer."""
        if not all(child.is_alive() for child in self._children):
            self.stop()

    def _seek(self, position: Position) -> None:
        if position.earlier != self._dataset.earlier:
            self.stop()
            self._dataset.earlier = position.earlier
        self._dataset.request(position.epoch, position.step, self._warnings_seen)
        if self._loader is None:
            others = multiprocessing.active_children()
            self._loader = self._start(others)
            self._children = set(multiprocessing.active_children()).difference(others)
            atexit.register(self.stop)  # It then runs before PopTorch's own, which would wait.
        self._slots = iter(self._loader)

    def _start(self, others: list[Any]) -> Any:
        poptorch = import_poptorch()
        try:
            return poptorch.DataLoader(
                self._options,
                self._dataset,
                batch_size=None,  # The dataset's batches are whole,
                drop_last=False,  # padded,
                auto_distributed_partitioning=False,  # and this process's own.
                num_workers=0,
                mode=poptorch.DataLoaderMode.Async,
                async_options={
                    "load_indefinitely": False,
                    "miss_sleep_time_in_ms": _POLL_MS,
                    # A fork can hang in torch's threads, and FileSystem would copy the request.
                    "sharing_strategy": poptorch.SharingStrategy.ForkServer,
                },
            )
        except (poptorch.Error, ConnectionError, FileNotFoundError) as error:
            raise DataError(
                "PopTorch's loading process did not start, and has printed why. The script needs "
                'an `if __name__ == "__main__":` guard, and /dev/shm needs room for three '
                "batches. asynchronous=False needs neither."
            ) from redacted_cause(error)
        except BaseException:
            # After Ctrl-C here, PopTorch has no hold on its child, and Python would wait at exit.
            for child in set(multiprocessing.active_children()).difference(others):
                child.terminate()
                child.join()
            raise

    def _read(self) -> ChildMessage:
        try:
            return read_message(self._slots, self._copier)
        except (AssertionError, StopIteration) as error:
            raise RuntimeError(
                "PopTorch's loading process ended without a report. It may have been killed for "
                "lack of memory. The next pass starts another."
            ) from redacted_cause(error)


def _kill(children: set[Any]) -> None:
    for child in children:
        child.kill()
