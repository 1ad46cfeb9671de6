"""What a case is given, and what it returns."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Callable, NamedTuple

from harness.contenders import UNCACHED, config
from harness.floor import Decoder
from harness.inputs import Copy
from harness.timing import exhaust, timed

from cases.files import KINDS, dataset_of
from yolo_data import Loader

Measurement = Callable[[], float]  # It does the work, and returns items per second.


class Comparison(NamedTuple):
    work: str
    ours: Measurement
    other_name: str
    other: Measurement
    unit: str = "images/s"  # Or "ms" for one item.
    is_slow: bool = False  # Then it is measured only once.


@dataclass(frozen=True)
class Bench:
    options: Namespace
    stack: ExitStack  # It is closed after the case.

    def dataset(self, kind: str, files: int | None = None) -> Copy:
        options = self.options
        return dataset_of(kind, options.data, options.scratch, files or options.files)

    def loader(self, kind: str, keys=None, recipe=None, data=None, **arguments) -> Loader:
        """Make one without a pixel cache. `data` is another place that holds the same files."""
        cfg = config({**UNCACHED, "dataset.task": KINDS[kind].task, **(keys or {})}, recipe)
        arguments.setdefault("batch_size", self.options.batch_size)
        data = data or self.dataset(kind).folder
        return Loader(data, cfg, device="cpu", verbose=False, **arguments)

    def calls(self, work: Callable, items: int = 1) -> Measurement:
        work()  # To warm up.
        return lambda: timed(work, self.options.seconds, items=items).rate

    def epochs(self, make_loader: Callable) -> Measurement:
        """Each trial has a new loader, since one that was kept would work ahead between trials."""

        def measure():
            with make_loader() as loader:
                exhaust(loader)
                samples = len(loader) * loader.batch_size
                # A loader works ahead, which would make a very short timing look too fast.
                seconds, epochs = 2 * self.options.seconds, self.options.epochs
                return timed(lambda: exhaust(loader), seconds, epochs, samples).rate

        return measure

    def decoder(self, kind: str, image_size: int | None = 640, items: int = 0) -> Measurement:
        copy = self.dataset(kind)
        return self.calls(Decoder(copy.images, image_size), items or copy.files)

    def per_call(self, work: str, ours: Callable, other_name: str, other: Callable, items=1):
        return Comparison(work, self.calls(ours, items), other_name, self.calls(other, items), "ms")
