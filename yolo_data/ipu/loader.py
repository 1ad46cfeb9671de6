"""Loaders whose batches fit one call of a PopTorch model."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any, Callable, Generator, Sequence

import numpy as np
import torch

from yolo_data.batch import Batch
from yolo_data.config import Config, loader_settings
from yolo_data.engine.hook import Hook
from yolo_data.errors import DataError
from yolo_data.index import Index
from yolo_data.ipu.epoch_runner import CheckedBatch, EpochRunner
from yolo_data.ipu.options import loader_keywords, options_from_config
from yolo_data.ipu.ring import ChildDataset, ChildMessage, Ring
from yolo_data.loader import Loader
from yolo_data.order.epoch_loader import EpochLoader
from yolo_data.order.share import Position
from yolo_data.order.state import Identity, identity_in
from yolo_data.reading import Data
from yolo_data.support.arguments import check_function
from yolo_data.support.wording import quoted


class WrappedLoader(EpochLoader[Any]):
    """What `wrap` returns. The position is kept here, wherever the batches are made."""

    def __init__(
        self,
        make_loader: Callable[..., Any],
        options: Any,
        micro_batch_size: int,
        asynchronous: bool,
        borrowed: Sequence[Any] = (),
    ) -> None:
        if not isinstance(borrowed, (list, tuple)):
            raise DataError(f"borrowed must be a list of keys, not {quoted(borrowed)}.")
        borrowed = tuple(borrowed)
        check_function(
            "make_loader",
            make_loader,
            "a function that makes a loader, such as a functools.partial",
        )
        self._options, self._micro_batch_size = options, micro_batch_size
        self._keywords = loader_keywords(options, micro_batch_size)
        self._boxes_cut = 0
        # It is made here even if a child will make another, so that bad input is reported now.
        self._source = make_loader(**self._keywords)
        self._runner = EpochRunner(self._source, self.batch_size, borrowed)
        self._share = self._source._share if isinstance(self._source, EpochLoader) else None
        state = self._runner.state
        self._source_identity = identity_in(state) or self._identity_of_foreign_loader()
        super().__init__(is_training=self._source_identity.get("mode") == "train")
        if state:
            self.load_state_dict(state)
        self._ring: Ring | None = None
        if asynchronous:
            self._runner.close()
            dataset = ChildDataset(make_loader, self._keywords, self._source_identity, borrowed)
            self._ring = Ring(options, dataset, len(self))
        self._call_on_close(self._ring.stop if self._ring else self._runner.close)

    @property
    def options(self) -> Any:
        """The `poptorch.Options` to give the model."""
        return self._options

    @property
    def batch_size(self) -> int:
        """The combined batch size: the samples that one call of the model consumes."""
        return self._keywords["batch_size"]

    @property
    def boxes_cut(self) -> int:
        """How many boxes, in the batches handed out, did not fit `dataset.max_bbox_per_scale`."""
        return self._boxes_cut

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same in every process."""
        return self._runner.steps

    def _batches(self, start: Position) -> Generator[Any, None, None]:
        if loader_keywords(self._options, self._micro_batch_size) != self._keywords:
            raise DataError(
                "The options' batch size or processes have changed since the loader was made. "
                "Set all options first."
            )
        with closing(self._deliveries(start)) as deliveries:
            for delivery in deliveries:
                self._boxes_cut += delivery.boxes_cut
                yield delivery.batch

    def _deliveries(self, start: Position) -> Generator[CheckedBatch | ChildMessage, None, None]:
        if self._ring is None:
            yield from self._runner.batches(self._source_identity, start)
            return
        self._ring.forget_a_dead_child()
        for step in range(start.step, len(self)):
            self._check_open()
            yield self._ring.take(start._replace(step=step))

    def _identity(self) -> Identity:
        return dict(self._source_identity)

    def _identity_of_foreign_loader(self) -> Identity:
        """Return the little that is known of a loader from another library."""
        return {
            "loader": type(self._source).__name__,
            "steps": len(self),
            "batch_size": self.batch_size,
            "world_size": self._keywords["world_size"],
        }


class IpuLoader(WrappedLoader):
    """A `Loader` of combined batches, run by PopTorch's asynchronous `DataLoader`.

    Args:
        data, cfg, mode, num_workers, seed, image_weights, verbose: As for `Loader`.
        augment: As for `Loader`. When asynchronous, it must pickle.
        options: They decide the batch size, the rank and the world size. The default is
            `options_from_config(cfg, mode)`.
        micro_batch_size: The default is `model.micro_batch_size`.
        asynchronous: Make batches in a child process. Otherwise threads of this process make them.
        borrowed: `["images"]` saves copying them out of the child's memory. They then last only
            until the next batch is taken.

    Raises:
        DataError: For bad input of any kind, and when PopTorch cannot be imported.
    """

    def __init__(
        self,
        data: Data,
        cfg: Config | None = None,
        *,
        mode: str = "train",
        options: Any = None,
        micro_batch_size: int | None = None,
        num_workers: int | None = None,
        seed: int = 0,
        image_weights: Sequence[float] | np.ndarray | torch.Tensor | None = None,
        augment: Hook | None = None,
        asynchronous: bool = True,
        borrowed: Sequence[str] = (),
        verbose: bool = True,
    ) -> None:
        settings = loader_settings(cfg)
        is_half = settings.model.image_dtype(for_accelerator=True) == "float16"
        make_loader = partial(
            Loader,
            data,
            settings,
            mode=mode,
            device="cpu",
            num_workers=num_workers,
            seed=seed,
            image_weights=image_weights,
            augment=augment,
            transform=_with_half_images if is_half else None,
            verbose=verbose,
        )
        if options is None:
            options = options_from_config(cfg, mode)
        if micro_batch_size is None:
            micro_batch_size = settings.model.micro_batch_size
        super().__init__(make_loader, options, micro_batch_size, asynchronous, borrowed)

    @property
    def index(self) -> Index:
        """The dataset that `Batch.indices` refers to, with its class `names`."""
        return self._source.index

    @property
    def cfg(self) -> Any:
        """A frozen copy of the settings that it reads, with all that the dataset decided."""
        return self._source.cfg


def wrap(
    make_loader: Callable[..., Any],
    options: Any,
    *,
    micro_batch_size: int = 1,
    asynchronous: bool = True,
    borrowed: Sequence[str | int] = (),
) -> WrappedLoader:
    """Feed an IPU from any loader whose tensors have fixed shapes.

    Args:
        make_loader: Takes the keywords `batch_size`, `rank` and `world_size`, and returns an
            iterable with a length. When asynchronous, it is called here and again in the child,
            so it must pickle.
        options: The `poptorch.Options` that decide those keywords.
        micro_batch_size: The samples that the model's own code sees at a time.
        asynchronous: Make batches in PopTorch's child process.
        borrowed: The parts of a batch that are too large to copy out of that process's memory: keys
            of a dict, names of fields, or positions in a list. They last only until the next batch
            is taken.
    """
    return WrappedLoader(make_loader, options, micro_batch_size, asynchronous, borrowed)


def _with_half_images(batch: Batch) -> Batch:
    return batch._replace(images=batch.images.half())
