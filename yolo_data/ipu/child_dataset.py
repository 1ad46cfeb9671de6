"""The dataset that PopTorch's child process runs."""

from __future__ import annotations

import contextlib
import io
import itertools
import multiprocessing.util
import os
import pickle
import signal
import traceback
import warnings
from typing import Any, Callable, Generator, Iterator

import torch

from yolo_data.errors import DataError, DataWarning
from yolo_data.ipu.epoch_runner import CheckedBatch, EpochRunner
from yolo_data.ipu.slots import ChildMessage, SlotWriter
from yolo_data.order.position import EpochPart, Position
from yolo_data.redaction import redacted_cause
from yolo_data.support.log import verbosity


class ChildDataset(torch.utils.data.IterableDataset):
    """Yields slots from the position last asked for, through epoch after epoch.

    PopTorch thus sees no epoch end, and keeps its ring full across them. It raises nothing,
    since the parent would lose the error or wait for ever: it sends it.
    """

    def __init__(
        self,
        make_loader: Callable[..., Any],
        share: dict[str, int],
        run: dict[str, Any],
        borrowed: tuple[Any, ...],
    ) -> None:
        # The child starts later, but must make the loader that these would make now.
        self._pickled_maker = _pickled_maker(make_loader)
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._keywords, self._run, self._borrowed = share, run, borrowed
        self._request = torch.zeros(3, dtype=torch.int64).share_memory_()
        self.earlier: tuple[
            EpochPart, ...
        ] = ()  # For every request. It is fixed once the child starts.
        # The rest changes only in the child.
        self._runner: EpochRunner | None = None
        self._writer = SlotWriter()
        self._warnings: dict[tuple[type, str], Warning] = {}

    def request(self, epoch: int, step: int, warnings_seen: int) -> None:
        """In the parent, say where the child's next pass begins."""
        self._request.copy_(torch.tensor([epoch, step, warnings_seen]))

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        # Warnings that came with batches which the parent discarded are sent again.
        epoch, step, sent = self._request.tolist()
        try:
            with contextlib.closing(self._stream(epoch, step)) as stream:
                while True:
                    with self._recording_warnings():
                        batch, tensors, boxes_cut, borrowed = next(stream)
                    news, sent = self._warnings_from(sent), len(self._warnings)
                    message = ChildMessage(news, batch, boxes_cut)
                    yield from self._writer.slots(message, tensors, borrowed)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failure, trace = _portable(error, RuntimeError), traceback.format_exc()
        message = ChildMessage(self._warnings_from(sent), error=failure, traceback=trace)
        yield from self._writer.slots(message)

    def _stream(self, epoch: int, step: int) -> Generator[CheckedBatch, None, None]:
        self._runner = self._runner or self._open()
        yield from self._runner.batches(self._run, Position(epoch, step, self.earlier))
        for later in itertools.count(epoch + 1):
            yield from self._runner.batches(self._run, Position(later, 0))

    def _open(self) -> EpochRunner:
        # Ctrl-C would end the child with status 0, which leaves a parent that goes on spinning.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        # The parent has made this loader once, and shown what it says as it starts.
        with warnings.catch_warnings(), verbosity(False), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            loader = pickle.loads(self._pickled_maker)(**self._keywords)
        runner = EpochRunner(loader, self._keywords["batch_size"], self._borrowed)
        multiprocessing.util.Finalize(None, runner.close, exitpriority=0)  # atexit does not run.
        return runner

    @contextlib.contextmanager
    def _recording_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            try:
                yield
            finally:
                for record in caught:
                    key = record.category, str(record.message)
                    self._warnings.setdefault(key, _portable(record.message, UserWarning))

    def _warnings_from(self, first: int) -> list[Warning]:
        return list(itertools.islice(self._warnings.values(), first, None))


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
    with contextlib.suppress(Exception):
        if str(pickle.loads(pickle.dumps(exception))) == str(exception):
            return exception
    return substitute(f"{type(exception).__name__}: {exception}")
