"""A lane is where the loader's threads put tensors, and how those reach the caller.

`CudaLane` is all the code that needs a real GPU. The rest runs on a `HostLane` too.
"""

from __future__ import annotations

import functools
import threading
from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Protocol

import numpy as np
import torch

LAUNCH_LOCK = threading.Lock()  # Triton compiles at a first launch, and not thread-safely.


class Lane(Protocol):
    device: torch.device

    def adopt_thread(self) -> None:
        """Make the calling thread work in this lane, for the rest of its life."""

    def allocate(self, byte_count: int) -> torch.Tensor:
        """Return flat uint8 memory, which the lane's threads may write to."""

    def writing(self, target: torch.Tensor) -> Any:
        """Return a context that gives a host array, whose content ends up in `target`."""

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as a tensor. The caller gives up the array."""

    def mark(self) -> Any:
        """Return a token for all the work that has been queued so far."""

    def wait(self) -> None:
        """Return once all the work that has been queued so far has ended."""

    def hand_over(self, tensors: Iterable[torch.Tensor], mark: Any) -> None:
        """Make tensors that were complete at `mark` safe to use from the calling thread."""


class HostLane:
    device = torch.device("cpu")

    def adopt_thread(self) -> None:
        pass

    def allocate(self, byte_count: int) -> torch.Tensor:
        return torch.from_numpy(np.empty(byte_count, np.uint8))  # Numpy asks for huge pages.

    @contextmanager
    def writing(self, target: torch.Tensor) -> Iterator[np.ndarray]:
        yield target.numpy()

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def mark(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def hand_over(self, tensors: Iterable[torch.Tensor], mark: None) -> None:
        pass


class CudaLane:
    """Uploads and kernels share one side stream, so memory is reused in the order of queueing.

    Torch's pinned allocator reuses a staging buffer only after the copy from it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _side_stream(device)

    def adopt_thread(self) -> None:
        # Not a context manager, whose way out would open a CUDA context on device 0.
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._stream)

    def allocate(self, byte_count: int) -> torch.Tensor:
        # A tensor made in inference mode could not be written to outside it.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream), torch.inference_mode(
            False
        ):
            return torch.empty(byte_count, dtype=torch.uint8, device=self.device)

    @contextmanager
    def writing(self, target: torch.Tensor) -> Iterator[np.ndarray]:
        staging = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        yield staging.numpy()
        target.copy_(staging, non_blocking=True)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.empty_like(torch.from_numpy(array), device=self.device)
        with self.writing(tensor) as staging:
            staging[...] = array
        return tensor

    def mark(self) -> torch.cuda.Event:
        event: torch.cuda.Event = self._stream.record_event()
        return event

    def wait(self) -> None:
        sleep_until_done(self._stream)

    def hand_over(self, tensors: Iterable[torch.Tensor], mark: torch.cuda.Event) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(mark)
        for tensor in tensors:
            tensor.record_stream(stream)  # Or its memory is reused while the caller still reads.


@functools.lru_cache(maxsize=None)
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All loaders share one, since torch reuses freed memory only on the stream that had it."""
    return torch.cuda.Stream(device, priority=-1)  # Our kernels are short, so they go first.


def sleep_until_done(stream: torch.cuda.Stream) -> None:
    """Wait on the host, without the spinning of `Stream.synchronize`."""
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
