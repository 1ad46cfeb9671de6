"""Turning a server's reply into a Batch that the caller owns, on the caller's device."""

from __future__ import annotations

import itertools
import math
from collections import deque
from typing import Any, Iterator

import numpy as np
import torch

from yolo_data.batch import Batch, TrainBatch
from yolo_data.engine.stages import Delivery
from yolo_data.errors import DataError
from yolo_data.lanes import CudaLane, HostLane, Lane
from yolo_data.render.cpu import _Loan
from yolo_data.service.columns import Columns
from yolo_data.service.protocol import Description, Remarks, UnavailableError, decoded
from yolo_data.wording import counted, printable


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
        self.lane: Lane = HostLane() if device.type == "cpu" else CudaLane(device)
        self.files = RemoteFiles(description.image_count)
        self._columns, self._shape = Columns(description), description.image_shape
        dtypes = {"uint8": torch.uint8, "float16": torch.float16, "float32": torch.float32}
        self._dtype = dtypes[description.dtypes[device.type]]
        self._batch_class = TrainBatch if description.run["mode"] == "train" else Batch
        pixel_bytes = np.dtype(description.dtypes[device.type]).itemsize
        self.batch_bytes = self._columns.batch_bytes + (pixel_bytes - 1) * math.prod(self._shape)

    def receive(
        self, chunks: Iterator[Any], position: tuple[int, int], spares: deque[np.ndarray]
    ) -> Delivery:
        """Read the batch at an epoch and step. The calling thread must have adopted the lane."""
        first = next(chunks, None)
        if first is None or first.app_metadata is None:
            raise UnavailableError("it ended a reply early")
        remarks = decoded(Remarks, first.app_metadata.to_pybytes(), "server")
        if (remarks.epoch, remarks.step) != position:
            raise UnavailableError("it sent another batch than the one asked for")
        levels = self._new_levels(spares)
        others = [self._columns.empty(name) for name in Batch._fields[1:]]
        with self.lane.writing(levels) as pixels:
            messages = (chunk.data for chunk in itertools.chain([first], chunks))
            self._columns.fill([pixels, *others], messages)
        batch = self._batch_class(self._images(levels), *map(self.lane.upload, others))
        self.files.paths.update((image, printable(path)) for image, path, _ in remarks.failures)
        failures = {image: printable(reason) for image, _, reason in remarks.failures}
        return Delivery(batch, remarks.boxes_cut, failures, self.lane.mark())

    def _new_levels(self, spares: deque[np.ndarray]) -> torch.Tensor:
        """Reuse a batch that the caller has let go of, since clearing new pages costs a copy."""
        if self.lane.device.type == "cuda":
            return self.lane.allocate(math.prod(self._shape)).view(self._shape)
        try:
            buffer = spares.pop()
        except IndexError:
            buffer = self._columns.empty("images")
        return torch.from_numpy(np.asarray(_Loan(buffer, spares)))

    def _images(self, levels: torch.Tensor) -> torch.Tensor:
        if self._dtype == torch.uint8:
            return levels
        if levels.is_cuda:
            return levels.float().div_(255).to(self._dtype)
        # As the CPU renderer does it. Torch would also wake its own pool of threads.
        return torch.from_numpy(np.divide(levels.numpy(), np.float32(255), dtype=np.float32))


def receiving_device(device: str | torch.device) -> torch.device:
    """Unlike a Loader's, it only takes copies, so any GPU will do and Triton is not needed."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise DataError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if parsed.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        raise DataError(
            f"Cannot use the device '{device}', since torch finds {counted(count, 'GPU')}. "
            "Use 'cpu' or 'auto'."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if parsed.index is None else parsed.index
    )
