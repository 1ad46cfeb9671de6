"""A backend is where the loader's threads put tensors, and how those reach the caller.

`CudaBackend` is all the code that deals with CUDA streams. The rest runs on a `HostBackend` too.
"""

from __future__ import annotations

import functools
import threading
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Protocol

import numpy as np
import torch

if TYPE_CHECKING:
    from yolo_data.batch import Batch

PartWriter = Callable[[slice], ContextManager[np.ndarray]]
LAUNCH_LOCK = threading.Lock()  # Triton compiles at a first launch, and not thread-safely.


class Backend(Protocol):
    device: torch.device

    def bind_thread(self) -> None:
        """Make the calling thread work in this backend, for the rest of its life."""

    def activated(self) -> ContextManager[Any]:
        """Return a context in which a thread that is not the loader's works in this backend."""

    def allocate(self, byte_count: int) -> torch.Tensor:
        """Return flat uint8 memory, which the backend's threads may write to."""

    def writing(self, target: torch.Tensor) -> ContextManager[np.ndarray]:
        """Return a context that gives a host array, whose content ends up in `target`."""

    def part_writer(self, memory: torch.Tensor) -> PartWriter:
        """Return a function that does as `writing` does, for any slice of `memory`."""

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as a tensor. The caller gives up the array."""

    def record_event(self) -> Any:
        """Return a token for all the work that has been queued so far."""

    def wait(self) -> None:
        """Return once all the work that has been queued so far has ended."""

    def hand_over(self, batch: Batch, mark: Any) -> Batch:
        """Return a batch that was complete at `mark`, ready for use by the calling thread."""


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        return CudaBackend(device)
    return HostBackend() if device.type == "cpu" else MpsBackend(device)


class HostBackend:
    device = torch.device("cpu")

    def bind_thread(self) -> None:
        pass

    def activated(self) -> ContextManager[Any]:
        return nullcontext()

    def allocate(self, byte_count: int) -> torch.Tensor:
        return torch.from_numpy(np.empty(byte_count, np.uint8))  # Numpy asks for huge pages.

    def writing(self, target: torch.Tensor) -> ContextManager[np.ndarray]:
        return nullcontext(target.numpy())

    def part_writer(self, memory: torch.Tensor) -> PartWriter:
        array = memory.numpy()  # Torch would let go of the GIL for each slice. Numpy does not.
        return lambda part: nullcontext(array[part])

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def record_event(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def hand_over(self, batch: Batch, mark: None) -> Batch:
        return batch


class MpsBackend(HostBackend):
    """Copies each batch on the caller's own thread, since Apple's backend is not thread-safe."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def hand_over(self, batch: Batch, mark: None) -> Batch:
        return batch.to(self.device)


class CudaBackend:
    """Uploads and kernels share one side stream, so memory is reused in the order of queueing.

    Torch's pinned allocator reuses a staging buffer only after the copy from it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _side_stream(device)

    def bind_thread(self) -> None:
        # Not a context manager, whose way out would open a CUDA context on device 0.
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._stream)
        self.record_event()  # A real call gives the thread a context. Triton 3.0 makes none.

    @contextmanager
    def activated(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):  # noqa: SIM117
            with torch.inference_mode(False):  # Its tensors could not be written to outside it.
                yield

    def allocate(self, byte_count: int) -> torch.Tensor:
        with self.activated():
            return torch.empty(byte_count, dtype=torch.uint8, device=self.device)

    @contextmanager
    def writing(self, target: torch.Tensor) -> Iterator[np.ndarray]:
        staging = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        yield staging.numpy()
        target.copy_(staging, non_blocking=True)

    def part_writer(self, memory: torch.Tensor) -> PartWriter:
        return lambda part: self.writing(memory[part])

    def upload(self, array: np.ndarray) -> torch.Tensor:
        # Contiguous whatever the array's order, since kernels take no strides.
        tensor = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), device=self.device)
        with self.writing(tensor) as staging:
            staging[...] = array
        return tensor

    def record_event(self) -> torch.cuda.Event:
        event: torch.cuda.Event = self._stream.record_event()
        return event

    def wait(self) -> None:
        sleep_until_done(self._stream)

    def hand_over(self, batch: Batch, mark: torch.cuda.Event) -> Batch:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(mark)
        for tensor in batch:
            tensor.record_stream(stream)  # Or its memory is reused while the caller still reads.
        return batch


@functools.lru_cache(maxsize=None)
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@functools.lru_cache(maxsize=None)
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All loaders share one, since torch reuses freed memory only on the stream that had it."""
    return torch.cuda.Stream(device, priority=-1)  # Our kernels are short, so they go first.


def sleep_until_done(stream: torch.cuda.Stream) -> None:
    """Wait on the host, without the spinning of `Stream.synchronize`."""
    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def wait_for(device: torch.device) -> None:
    """Return once the caller's work on a device has ended, so that a timing is honest."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()
