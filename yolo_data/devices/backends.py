"""A backend is a device with its stream: where the loader's threads put tensors.

Only `CudaBackend` deals with the loader's CUDA stream, so all other code also runs on the CPU.
"""

from __future__ import annotations

import functools
import threading
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator, Tuple, TypeVar

import numpy as np
import torch

Tensors = TypeVar("Tensors", bound=Tuple[torch.Tensor, ...])  # A batch.
PartWriter = Callable[[slice], ContextManager[np.ndarray]]
LAUNCH_LOCK = threading.Lock()  # Triton compiles at a first launch, and not thread-safely.


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        return CudaBackend(device)
    return HostBackend() if device.type == "cpu" else MpsBackend(device)


class Backend:
    """What every backend does. The methods here are those of memory on the host."""

    device = torch.device("cpu")

    def bind_thread(self) -> None:
        """Make the calling thread use this device and stream, for as long as it lives."""

    def activated(self) -> ContextManager[Any]:
        """Return a context in which a thread that is not bound uses this device and stream."""
        return nullcontext()

    def allocate(self, byte_count: int) -> torch.Tensor:
        """Return flat uint8 memory, which the bound threads may write to."""
        return torch.from_numpy(np.empty(byte_count, np.uint8))  # Numpy asks for huge pages.

    def writing(self, target: torch.Tensor) -> ContextManager[np.ndarray]:
        """Return a context that gives a host array, whose content ends up in `target`."""
        return nullcontext(target.numpy())

    def part_writer(self, memory: torch.Tensor) -> PartWriter:
        """Return a function that takes a slice of `memory`, and gives its `writing` context."""
        array = memory.numpy()  # Torch would let go of the GIL for each slice. Numpy does not.
        return lambda part: nullcontext(array[part])

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as a tensor. The caller gives up the array."""
        return torch.from_numpy(array)

    def record_event(self) -> Any:
        """Return an event that ends with all the work that has been queued so far."""

    def wait(self) -> None:
        """Return once all the work that has been queued so far has ended."""

    def hand_over(self, batch: Tensors, event: Any) -> Tensors:
        """Return a batch that is complete at `event`, ready for use by the calling thread."""
        return batch


class HostBackend(Backend):
    """The CPU, where nothing is queued and nothing is copied."""


class MpsBackend(HostBackend):
    """Copies each batch on the caller's thread, since torch's MPS is not thread-safe."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def hand_over(self, batch: Any, event: None) -> Any:
        return batch.to(self.device)


class CudaBackend(Backend):
    """Uploads and kernels share one side stream, so memory is reused in the order of queueing.

    Torch's pinned allocator reuses a staging buffer only after the copy from it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _side_stream(device)

    def bind_thread(self) -> None:
        # Not a context manager, whose exit would open a CUDA context on device 0.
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

    def hand_over(self, batch: Tensors, event: torch.cuda.Event) -> Tensors:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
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
