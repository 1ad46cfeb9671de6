"""Turning a server's reply into a Batch that the caller owns, on the caller's device."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator

import numpy as np
import torch

from yolo_data.batch import Batch, TrainBatch
from yolo_data.devices.lanes import lane_for
from yolo_data.devices.spare_buffers import SpareBuffers
from yolo_data.engine.stages import Delivery
from yolo_data.render.renderer import to_fractions
from yolo_data.service.columns import Columns
from yolo_data.service.protocol import BatchMetadata, Description, UnavailableError, decoded
from yolo_data.support.wording import printable

_MALLOC_HINT_BYTES = 30_000_000  # glibc takes the hint from blocks of up to 32 MiB.


class RemoteFiles:
    """As much of a server's index as messages need: its length, and the files that failed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.paths: dict[int, str] = {}

    def __len__(self) -> int:
        return self._count

    def path(self, i: int) -> str:
        return self.paths[i]


class Receiver:
    def __init__(self, description: Description, device: torch.device) -> None:
        self.lane = lane_for(device)
        self.files = RemoteFiles(description.image_count)
        self._columns, self._shape = Columns(description), description.image_shape
        dtype = description.dtypes["cpu" if device.type == "cpu" else "cuda"]
        self._dtype = {"uint8": torch.uint8, "float16": torch.half, "float32": torch.float}[dtype]
        self._batch_class = TrainBatch if description.run["mode"] == "train" else Batch
        pixel_bytes = np.dtype(dtype).itemsize
        self.batch_bytes = self._columns.batch_bytes + (pixel_bytes - 1) * math.prod(self._shape)
        # glibc returns freed memory to the system until it has seen a larger block freed. Each of
        # gRPC's messages would then land on new pages, which costs more than all our copying.
        np.empty(_MALLOC_HINT_BYTES, np.uint8)

    def new_spares(self, most_kept: int) -> SpareBuffers:
        return SpareBuffers(self._shape, np.uint8, most_kept)

    def receive(
        self, chunks: Iterator[Any], position: tuple[int, int], spares: SpareBuffers
    ) -> Delivery:
        """Read the batch at an epoch and step. The calling thread must have adopted the lane."""
        first = next(chunks, None)
        if first is None or first.app_metadata is None:
            raise UnavailableError("it ended a reply early")
        metadata = decoded(BatchMetadata, first.app_metadata.to_pybytes(), "server")
        if (metadata.epoch, metadata.step) != position:
            raise UnavailableError("it sent another batch than the one asked for")
        levels = self._new_levels(spares)
        others = [self._columns.empty(name) for name in Batch._fields[1:]]
        with self.lane.writing(levels) as pixels:
            messages = (chunk.data for chunk in itertools.chain([first], chunks))
            self._columns.fill([pixels, *others], messages)
        batch = self._batch_class(self._images(levels), *map(self.lane.upload, others))
        self.files.paths.update((image, printable(path)) for image, path, _ in metadata.failures)
        failures = {image: printable(reason) for image, _, reason in metadata.failures}
        return Delivery(batch, metadata.boxes_cut, failures, self.lane.mark())

    def _new_levels(self, spares: SpareBuffers) -> torch.Tensor:
        if self.lane.device.type == "cuda":
            return self.lane.allocate(math.prod(self._shape)).view(self._shape)
        return spares.tensor()

    def _images(self, levels: torch.Tensor) -> torch.Tensor:
        if self._dtype == torch.uint8:
            return levels
        images = torch.empty_like(levels, dtype=self._dtype)
        to_fractions(levels, images)
        return images
