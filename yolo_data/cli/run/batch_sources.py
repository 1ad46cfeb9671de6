"""The batches that `run` goes through: a dataset's split, or one image over and over."""

from __future__ import annotations

import argparse
import math
import time
from contextlib import closing
from functools import cached_property
from typing import Any, Generator, Iterator, NamedTuple, Sequence, Union

import torch
from PIL import Image
from tqdm import tqdm

from yolo_data import ipu
from yolo_data.batch import Batch
from yolo_data.cli import loaders
from yolo_data.cli.options import micro_batch_size
from yolo_data.config import Settings, loader_settings
from yolo_data.dataset import Dataset
from yolo_data.devices.backends import wait_for
from yolo_data.graphcore.class_names import class_names
from yolo_data.imaging.decoding import UndecodableError
from yolo_data.loader import Loader
from yolo_data.pixels.decoder import DecodedForm, HostDecoder
from yolo_data.reading import Data


class Target(NamedTuple):
    """Where the model runs."""

    device: torch.device  # Where batches arrive, which for an IPU is the CPU.
    name: str
    ipu_options: Any = None

    @property
    def is_ipu(self) -> bool:
        return self.ipu_options is not None


class SplitBatches:
    """The batches of a dataset's split, from a Loader or an IpuLoader."""

    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, target: Target, data: Data
    ) -> None:
        settings = loaders.without_default_cache(arguments, settings)
        mode, size = settings.model.mode, micro_batch_size(arguments, settings)
        self._loader: ipu.IpuLoader | Loader
        if target.is_ipu:
            self._loader = ipu.IpuLoader(
                data,
                settings,
                mode=mode,
                options=target.ipu_options,
                micro_batch_size=size,
                num_workers=arguments.num_workers,
                seed=arguments.seed,
                borrowed=["images"],
            )
        else:
            self._loader = loaders.loader_from(arguments, settings, data, target.device)
        self.data, self.has_names = data, self._loader.index.has_names
        self.settings = loader_settings(self._loader.cfg)  # With all that the dataset decided.
        self.names = class_names(self._loader.index, settings)
        self.image_count = loaders.images_in_epoch(self._loader, settings)

    def __len__(self) -> int:
        return len(self._loader)

    def batches(self) -> Generator[Batch, None, None]:
        yield from self._loader

    def original_image(self, image: int) -> Image.Image | None:
        try:
            return Image.fromarray(self._decoder.whole_rgb(image))
        except UndecodableError:  # The loader has warned of it.
            return None

    def close(self) -> None:
        self._loader.close()

    @cached_property
    def _decoder(self) -> HostDecoder:
        dataset = self.settings.dataset
        form = DecodedForm.for_show(self.settings.model.size, dataset.value_range)
        return HostDecoder(self._loader.index, form, dataset.storage_timeout)


class RepeatedBatches:
    """The batches of mode `test_inference`, which repeat one image and hold no labels."""

    has_names = False
    names: Sequence[str] = ()

    def __init__(self, arguments: argparse.Namespace, settings: Settings, target: Target) -> None:
        self._dataset, self._device = Dataset(None, settings, "test_inference"), target.device
        self._settings, self._size = settings, micro_batch_size(arguments, settings)
        if target.is_ipu:
            self._size = ipu.combined_batch_size(target.ipu_options, self._size)
        self.image_count = len(self) * self._size

    def __len__(self) -> int:
        return math.ceil(len(self._dataset) / self._size)

    def batches(self) -> Generator[Batch, None, None]:
        for start in range(0, self.image_count, self._size):
            positions = range(start, start + self._size)
            items = (self._dataset[n % len(self._dataset)] for n in positions)
            batch = Batch.of(*map(torch.stack, zip(*items)), mode="test", cfg=self._settings)
            yield batch._replace(labels=torch.zeros_like(batch.labels)).to(self._device)

    def original_image(self, image: int) -> Image.Image | None:
        return self._dataset.get_image(image)

    def close(self) -> None:
        pass


BatchSource = Union[SplitBatches, RepeatedBatches]


class TimedPass:
    """One pass over at most `limit` batches, which notes how long it waits for each."""

    first: Batch

    def __init__(self, source: BatchSource, device: torch.device, limit: int | None) -> None:
        self._source, self._device = source, device
        self._steps = len(source) if limit is None else min(limit, len(source))
        self.waits: list[float] = []
        self.seconds = 0.0  # With whatever the consumer did between batches.

    @property
    def image_count(self) -> int:
        return min(len(self.waits) * len(self.first.indices), self._source.image_count)

    def __iter__(self) -> Iterator[Batch]:
        start = time.perf_counter()
        steps = tqdm(range(self._steps), unit=" batches", leave=False, disable=None)
        with steps, closing(self._source.batches()) as batches:
            for step in steps:
                asked = time.perf_counter()
                batch = next(batches)
                wait_for(self._device)
                self.waits.append(time.perf_counter() - asked)
                if step == 0:  # An IPU's loader reuses the images' memory.
                    self.first = batch._replace(images=batch.images.clone())
                yield batch
                self.seconds = time.perf_counter() - start
