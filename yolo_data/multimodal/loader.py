"""Epochs of equal batches from any dataset and collate, and masks that follow the epoch."""

from __future__ import annotations

import copy
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Generator, Mapping, Tuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from yolo_data.errors import DataError
from yolo_data.multimodal.arguments import generator
from yolo_data.order.epoch_loader import EpochLoader, unchanged
from yolo_data.order.ranks import Ranks
from yolo_data.order.share import DealtShare, Position
from yolo_data.order.state import Identity
from yolo_data.plan.random_streams import RandomStreams, Stream
from yolo_data.support.arguments import whole_number
from yolo_data.support.imports import MissingExtraError

_Task = Tuple[int, np.ndarray]  # An epoch, and the indices of one batch.
_BAD_INPUT = (DataError, MissingExtraError, pickle.UnpicklingError)


class BatchLoader(EpochLoader[Any]):
    """Gives each sample once an epoch, in the same number of full batches on every rank.

    Args:
        dataset: Map-style. Its `set_epoch`, if it has one, is called in the process that reads it.
            Its `fingerprint`, if it has one, is a text that a saved state must match.
        collate: Called as `collate(items, batch_size=batch_size)`, to fill the last batch.
        shuffle: By `seed` and the epoch. Give all ranks the same seed.
        num_workers: Spawned processes, which last until `close`. With 0, the caller does the work.
        rank, world_size: As for `Loader`, where `shuffle` stands for train mode.
    """

    _share: DealtShare

    def __init__(
        self,
        dataset: Any,
        collate: Callable[..., Any],
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        ranks = Ranks.find(rank, world_size, shuffle)
        super().__init__(bool(shuffle), ranks, seed)
        if not len(dataset):
            raise DataError("The dataset is empty.")
        batch_size = whole_number("batch_size", batch_size, 1)
        self._share = DealtShare(len(dataset), batch_size, ranks.rank, ranks.world_size)
        self._worker_count = whole_number("num_workers", num_workers, 0)
        self._maker = _BatchMaker(dataset, collate, batch_size)
        self._idle: list[DataLoader[Any]] = []

    def close(self) -> None:
        """Stop the workers. Another pass would start new ones."""
        self._idle = []

    def _batches(self, start: Position) -> Generator[Any, None, None]:
        order = self._order(start.epoch)
        tasks = [(start.epoch, order[positions]) for positions in self._share.batches(start)]
        if not self._worker_count:
            yield from map(self._maker.batch, tasks)
            return
        idle = self._idle  # `close` replaces the list, so that a pass which ends later keeps none.
        workers = idle.pop() if idle else self._new_workers()
        sampler: Any = workers.sampler
        sampler[:] = tasks
        # Workers serve again after a `break`, but not after an error.
        with suppress(GeneratorExit):
            for batch in workers:
                if isinstance(batch, _BAD_INPUT):
                    raise copy.copy(batch)  # A reference cycle would keep the workers alive.
                yield batch
        idle[:] = [workers]

    def _source_and_fingerprint(self) -> tuple[str, str]:
        return f"the {type(self._maker.dataset).__name__}", ""

    def _order(self, epoch: int) -> np.ndarray:
        count = self._share.image_count
        if not self._is_training:
            return np.arange(count)
        return RandomStreams(self._seed, epoch, 0).permutation(Stream.ORDER, count)

    def _new_workers(self) -> DataLoader[Any]:
        return DataLoader(
            self._maker,
            batch_size=None,
            sampler=[],
            collate_fn=unchanged,
            num_workers=self._worker_count,
            multiprocessing_context="spawn",
            persistent_workers=True,
            generator=torch.Generator(),  # Else torch uses its global one.
        )

    @cached_property
    def _contents(self) -> str | None:
        """The dataset's fingerprint, which is slow, and so is found only once a state needs it."""
        return getattr(self._maker.dataset, "fingerprint", None)

    def _identity(self) -> Identity:
        share = self._share
        return {
            "samples": share.image_count,
            "batch_size": share.batch_size,
            "world_size": share.world_size,
            "seed": self._seed,
            "mode": "train" if self._is_training else "test",
            "contents": self._contents,
        }


@dataclass(frozen=True)
class _BatchMaker(torch.utils.data.Dataset[Any]):
    dataset: Any
    collate: Callable[..., Any]
    batch_size: int

    def __getitem__(self, task: _Task) -> Any:
        """Run in a worker. torch would bury the message of a raised error under a traceback."""
        try:
            return self.batch(task)
        except _BAD_INPUT as error:
            return error

    def batch(self, task: _Task) -> Any:
        epoch, indices = task
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if len(indices):
            items = [self.dataset[index] for index in indices.tolist()]
            return self.collate(items, batch_size=self.batch_size)
        # The other ranks have the last samples. A collate needs one to learn the shapes from.
        items = [self.dataset[0]]
        batch = self.collate(items, batch_size=self.batch_size + 1)
        return _without(batch, self.collate(items, batch_size=1))


def _without(batch: Any, head: Any) -> Any:
    """Cut from each part of `batch` the leading rows that `head` has."""
    if isinstance(batch, Mapping):
        return {key: _without(value, head[key]) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_without, batch, head))
    return batch[len(head) :]


class SeededDataset(Dataset[Any]):
    """Its random numbers depend on a sample's position, and not on the worker that makes it.

    A generator that is copied into workers repeats itself, so only a seed is kept from `rng`.
    """

    def __init__(self, rng: np.random.Generator | None) -> None:
        self._seed = None if rng is None else int(generator(rng).integers(2**63))
        if self._seed is not None:
            self._share_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's masks, for this process and for the workers that it has started."""
        epoch = whole_number("epoch", epoch, 0)
        if self._seed is None:  # The masks are random, so the epoch is not needed.
            return
        if self._epoch_owner == os.getpid():
            self._epoch.share_memory_().fill_(epoch)  # A deep copy is not shared yet.
        else:  # Another rank, or a BatchLoader's worker, must not change its parent's epoch.
            self._share_epoch(epoch)

    def _share_epoch(self, epoch: int) -> None:
        """Keep the epoch in shared memory, where persistent workers see it change."""
        self._epoch = torch.tensor(epoch, device="cpu").share_memory_()
        self._epoch_owner = os.getpid()

    def _rng_for(self, index: int) -> np.random.Generator:
        key = None if self._seed is None else [self._seed, int(self._epoch), index]
        return np.random.default_rng(key)
