"""The parts of a DataLoader, for code that takes one apart and builds another from them.

Accelerate does that to skip batches. Here an "index" is a step, and its "item" is a whole batch, so
the batches that are skipped are never made.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator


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


def unchanged(batch: Any) -> Any:
    """The `collate_fn`."""
    return batch
