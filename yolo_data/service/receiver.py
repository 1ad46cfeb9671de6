"""Turning a server's reply into a Batch that the caller owns, on the caller's device."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

import numpy as np
import torch

from yolo_data.batch.conversion import write_floats
from yolo_data.devices.backends import backend_for
from yolo_data.devices.memory import SpareBuffers
from yolo_data.engine.builder import Delivery
from yolo_data.order.share import Position
from yolo_data.service.columns import Columns
from yolo_data.service.protocol import BatchMetadata, Description, UnavailableError, decoded
from yolo_data.support.wording import printable

_MALLOC_HINT_BYTES = 30_000_000  # glibc takes the hint from blocks of up to 32 MiB.


class RemoteFiles:
    """As much of a server's index as messages need: the files that failed."""

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}

    def path(self, i: int) -> str:
        return self.paths[i]


class Receiver:
    def __init__(self, description: Description, device: torch.device) -> None:
        self.backend = backend_for(device)
        self.files = RemoteFiles()
        self.spec = description.spec_on(device)
        self._columns, self._sent = Columns(self.spec), self.spec.unfinished.images
        # glibc returns freed memory to the system until it has seen a larger block freed. Each of
        # gRPC's messages would then land on new pages, which costs more than all our copying.
        np.empty(_MALLOC_HINT_BYTES, np.uint8)

    def new_spares(self, most_kept: int) -> SpareBuffers:
        return SpareBuffers(self._sent.shape, self._sent.numpy_dtype, most_kept)

    def receive(self, chunks: Iterator[Any], position: Position, spares: SpareBuffers) -> Delivery:
        """Read the batch at a position. The calling thread must have adopted the backend."""
        first = next(chunks, None)
        if first is None or first.app_metadata is None:
            raise UnavailableError("it ended a reply early")
        metadata = decoded(BatchMetadata, first.app_metadata.to_pybytes(), "server")
        if metadata.position != position._replace(earlier=()):
            raise UnavailableError("it sent another batch than the one asked for")
        levels = self._new_levels(spares)
        arrays = {
            name: np.empty(field.shape, field.numpy_dtype)
            for name, field in self._columns.fields.items()
            if name != "images"
        }
        with self.backend.writing(levels) as pixels:
            messages = (chunk.data for chunk in itertools.chain([first], chunks))
            self._columns.fill({"images": pixels, **arrays}, messages)
        leaders = set(arrays["indices"].tolist())
        tensors = {name: self.backend.upload(array) for name, array in arrays.items()}
        batch = self.spec.batch(images=self._images(levels), **tensors)
        self.files.paths.update((image, printable(path)) for image, path, _ in metadata.failures)
        failures = {image: printable(reason) for image, _, reason in metadata.failures}
        return Delivery(
            batch, metadata.boxes_cut, failures, self.backend.record_event(), leaders - {*failures}
        )

    def _new_levels(self, spares: SpareBuffers) -> torch.Tensor:
        if self.backend.device.type == "cuda":
            sent = self._sent
            memory = self.backend.allocate(sent.shape[0] * sent.sample_bytes)
            return memory.view(sent.dtype).view(sent.shape)
        return spares.tensor()

    def _images(self, levels: torch.Tensor) -> torch.Tensor:
        if self.spec.image_dtype == torch.uint8:
            return levels
        images = torch.empty_like(levels, dtype=self.spec.image_dtype)
        write_floats(levels, images, self.spec.form)
        return images
