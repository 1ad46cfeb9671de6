"""Passing batches from PopTorch's child process to its parent.

PopTorch has a ring of shared buffers, whose slots hold only a flat list of fixed tensors. So each
of our slots is an envelope of bytes, and then the batch's tensors. The envelope holds a pickled
message, in which those tensors are only numbers. A message that outgrows the envelope goes on in
the next slots. Both ends are processes of one program, so nothing foreign is ever unpickled.
"""

from __future__ import annotations

import atexit
import io
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import struct
import threading
import traceback
import warnings
from contextlib import closing, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterator, Sequence

import numpy as np
import torch

from yolo_data.devices.memory import SpareBuffers
from yolo_data.errors import DataError, DataWarning
from yolo_data.ipu.epoch_runner import CheckedBatch, EpochRunner
from yolo_data.ipu.options import import_poptorch
from yolo_data.order.share import EpochPart, Position
from yolo_data.order.state import Identity
from yolo_data.redaction import redacted_cause
from yolo_data.support.log import verbosity

Tensors = Sequence[torch.Tensor]
_HEADER = struct.Struct("q")  # The bytes of the message that are in this slot or still to come.
_SMALLEST_ENVELOPE = 1 << 16
_LARGE_BYTES = 1 << 20  # New pages for such a tensor take several times as long as its copy.
_GRACE_SECONDS = 1.5  # PopTorch itself would wait 20 s for a child that is stuck.
_POLL_MS = 5  # Of the child, while the ring is full. PopTorch's 0.1 keeps a core busy.


class Ring:
    """The parent's end. It gives the batch at any position, and has those that come next ready."""

    def __init__(self, options: Any, dataset: ChildDataset, steps: int) -> None:
        self._options, self._dataset, self._steps = options, dataset, steps
        self._loader: Any = None  # Made on first use, since it starts to load at once.
        self._slots: Iterator[Any] = iter(())
        self._position: Position | None = None  # Of the next batch in the ring.
        self._children: set[Any] = set()
        self._warnings_seen = 0
        self._spares: dict[int, SpareBuffers] = {}  # For copies of tensors, by their bytes.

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
        self._position, self._warnings_seen, self._spares = None, 0, {}
        children, self._children = self._children, set()
        if loader is not None:
            atexit.unregister(self.stop)
            killer = threading.Timer(_GRACE_SECONDS, _kill, [children])
            with suppress(RuntimeError):  # Some Pythons start no thread while they exit.
                killer.start()
            loader.terminate()
            killer.cancel()

    def forget_a_dead_child(self) -> None:
        """Drop a child that has died between passes. PopTorch would fail, or wait for ever."""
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
            atexit.register(self.stop)  # This comes before PopTorch's handler, which would wait.
        self._slots = iter(self._loader)

    def _start(self, others: list[Any]) -> Any:
        poptorch = import_poptorch()
        try:
            return poptorch.DataLoader(
                self._options,
                self._dataset,
                batch_size=None,  # The dataset's batches are whole,
                drop_last=False,  # padded,
                auto_distributed_partitioning=False,  # and already this process's share.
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
        """Unpack the next message, from as many slots as it takes."""
        pickled = io.BytesIO()
        is_whole = False
        try:
            while not is_whole:
                envelope, *tensors = next(self._slots)
                content = envelope.numpy().data
                (bytes_left,) = _HEADER.unpack_from(content)
                is_whole = pickled.write(content[_HEADER.size :][:bytes_left]) == bytes_left
        except (AssertionError, StopIteration) as error:
            raise RuntimeError(
                "PopTorch's loading process ended without a report. It may have been killed for "
                "lack of memory. The next pass starts another."
            ) from redacted_cause(error)
        pickled.seek(0)
        return _Unpickler(pickled, tensors, self._spares).load()


class ChildDataset(torch.utils.data.IterableDataset):
    """The child's end. It yields slots from the position last asked for, epoch after epoch.

    PopTorch thus sees no end of an epoch, and keeps its ring full. An error is sent in a slot and
    never raised, since the parent would lose it or wait for ever.
    """

    def __init__(
        self,
        make_loader: Callable[..., Any],
        keywords: dict[str, int],
        identity: Identity,
        borrowed: tuple[Any, ...],
    ) -> None:
        # The child starts later, but must make the loader that these would make now.
        self._pickled_maker = _pickled_maker(make_loader)
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._keywords, self._identity, self._borrowed = keywords, identity, borrowed
        self._request = torch.zeros(3, dtype=torch.int64).share_memory_()
        self.earlier: tuple[EpochPart, ...] = ()  # Of every request, until the child is restarted.
        # The attributes below change only in the child.
        self._runner: EpochRunner | None = None
        self._writer = _SlotWriter()
        self._warnings: dict[tuple[type, str], Warning] = {}

    def request(self, epoch: int, step: int, warnings_seen: int) -> None:
        """In the parent, say where the child's next pass begins."""
        self._request.copy_(torch.tensor([epoch, step, warnings_seen]))

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        # Warnings that came with batches which the parent discarded are sent again.
        epoch, step, sent = self._request.tolist()
        try:
            with closing(self._stream(epoch, step)) as stream:
                while True:
                    with self._recording_warnings():
                        batch, tensors, boxes_cut, borrowed = next(stream)
                    new_warnings, sent = [*self._warnings.values()][sent:], len(self._warnings)
                    message = ChildMessage(new_warnings, batch, boxes_cut)
                    yield from self._writer.slots(message, tensors, borrowed)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failure, trace = _portable(error, RuntimeError), traceback.format_exc()
        message = ChildMessage([*self._warnings.values()][sent:], error=failure, traceback=trace)
        yield from self._writer.slots(message)

    def _stream(self, epoch: int, step: int) -> Generator[CheckedBatch, None, None]:
        self._runner = self._runner or self._open()
        yield from self._runner.batches(self._identity, Position(epoch, step, self.earlier))
        for later in itertools.count(epoch + 1):
            yield from self._runner.batches(self._identity, Position(later, 0))

    def _open(self) -> EpochRunner:
        # Ctrl-C would end the child with status 0, which leaves a parent that goes on spinning.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        # The parent has made this loader once, and shown what it says as it starts.
        with warnings.catch_warnings(), verbosity(False), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            loader = pickle.loads(self._pickled_maker)(**self._keywords)
        runner = EpochRunner(loader, self._keywords["batch_size"], self._borrowed)
        multiprocessing.util.Finalize(None, runner.close, exitpriority=0)  # atexit does not run.
        return runner

    @contextmanager
    def _recording_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            try:
                yield
            finally:
                for record in caught:
                    key = record.category, str(record.message)
                    self._warnings.setdefault(key, _portable(record.message, UserWarning))


@dataclass(frozen=True)
class ChildMessage:
    """What the child sends at one step: a batch or an error, and any new warnings."""

    warnings: Sequence[Warning]
    batch: Any = None
    boxes_cut: int = 0
    error: BaseException | None = None
    traceback: str = ""


class ChildError(Exception):
    """The cause of an error from the child. Its text is the traceback there."""


class _SlotWriter:
    """Packs messages into slots. The first one fixes the size of every envelope."""

    def __init__(self) -> None:
        self._capacity = 0
        self._tensors: Tensors = ()

    def slots(
        self, message: ChildMessage, tensors: Tensors = (), borrowed: Tensors = ()
    ) -> Iterator[list[Any]]:
        """Yield a message's slots. The reader copies each tensor out, unless it is `borrowed`."""
        file = io.BytesIO()
        _Pickler(file, tensors, borrowed).dump(message)
        pickled = memoryview(file.getvalue())
        self._capacity = self._capacity or max(_SMALLEST_ENVELOPE, 2 * len(pickled))
        self._tensors = tensors or self._tensors  # An error must fill a whole slot too.
        for start in range(0, len(pickled), self._capacity):
            content = _HEADER.pack(len(pickled) - start) + pickled[start : start + self._capacity]
            envelope = np.zeros(_HEADER.size + self._capacity, np.uint8)
            envelope[: len(content)] = np.frombuffer(content, np.uint8)
            yield [torch.from_numpy(envelope), *self._tensors]


class _Pickler(pickle.Pickler):
    """Writes each of a slot's tensors as its number there, and whether it is borrowed."""

    def __init__(self, file: io.BytesIO, tensors: Tensors, borrowed: Tensors) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        borrowed_ids = set(map(id, borrowed))
        self._references = {
            id(tensor): (number, id(tensor) in borrowed_ids)
            for number, tensor in enumerate(tensors)
        }

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        return self._references.get(id(value))


class _Unpickler(pickle.Unpickler):
    """Copies a slot's tensors out of the ring, if possible into memory that was used before."""

    def __init__(self, file: io.BytesIO, tensors: Tensors, spares: dict[int, SpareBuffers]) -> None:
        super().__init__(file)
        self._tensors, self._spares = tensors, spares

    def persistent_load(self, reference: tuple[int, bool]) -> torch.Tensor:
        number, is_borrowed = reference
        tensor = self._tensors[number]
        if is_borrowed:
            return tensor
        size = tensor.numel() * tensor.element_size()
        if size < _LARGE_BYTES or not tensor.is_contiguous():
            return tensor.clone()
        if size not in self._spares:
            self._spares[size] = SpareBuffers((size,), np.uint8, most_kept=2)
        return self._spares[size].tensor().view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _kill(children: set[Any]) -> None:
    for child in children:
        child.kill()


def _pickled_maker(make_loader: Callable[..., Any]) -> bytes:
    try:
        return pickle.dumps(make_loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise DataError(
            "The loader is made in another process, but its make_loader or augment cannot be "
            f"pickled ({error}). Use a top-level class or function, with functools.partial, or "
            "pass asynchronous=False."
        ) from redacted_cause(error)


def _portable(exception: Any, substitute: type) -> Any:
    """Return the exception if it survives pickling, else a `substitute` with its name and text."""
    with suppress(Exception):
        if str(pickle.loads(pickle.dumps(exception))) == str(exception):
            return exception
    return substitute(f"{type(exception).__name__}: {exception}")
