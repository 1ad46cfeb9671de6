"""Memory for tensors: errors that name a remedy, and buffers that are reused."""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from yolo_data.devices.simd.memory import aligned_parts
from yolo_data.errors import DataError


class OutOfMemoryError(DataError, MemoryError, torch.cuda.OutOfMemoryError):
    """Also numpy's and torch's error, for trainers that then retry with a smaller batch."""


@contextmanager
def allocating(purpose: str, byte_count: int, device: torch.device, remedy: str) -> Iterator[None]:
    """Turn a failed allocation into an error that names its purpose, its size and a remedy."""
    try:
        yield
    except OutOfMemoryError:  # An inner step has named a more exact cause.
        raise
    except (MemoryError, torch.cuda.OutOfMemoryError):
        # Accelerate and Lightning go by torch's words, and not by the error's type.
        opening = "CUDA out of memory. " if device.type == "cuda" else ""
        raise OutOfMemoryError(
            f"{opening}There is no room on {device} for {purpose}, which would take "
            f"{byte_count / 1e9:.3g} GB. {remedy}"
        ) from None


class SpareBuffers:
    """Reuses the buffers that the caller has let go of, since new pages cost a fault each."""

    def __init__(self, shape: Sequence[int], dtype: Any, most_kept: int) -> None:
        self._shape, self._dtype = shape, dtype
        self._returned: deque[_BufferReference] = deque(maxlen=most_kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._dtype, self._returned.maxlen)  # A copy has none.

    def tensor(self) -> torch.Tensor:
        """Return memory that nothing else refers to."""
        try:
            buffer = self._returned.pop().buffer
        except IndexError:
            buffer = aligned_empty(self._shape, self._dtype)
        return torch.from_numpy(np.asarray(_BufferInUse(buffer, self._returned)))

    def free_memory(self) -> None:
        """Drop what is kept, and what comes back from the tensors given so far."""
        old, self._returned = self._returned, deque(maxlen=self._returned.maxlen)
        deque.__init__(old, maxlen=0)  # Those in use still append to it, and it now keeps nothing.


class _BufferReference(weakref.ref):
    """A weak reference to a `_BufferInUse`, which carries the buffer past that one's death."""

    buffer: np.ndarray


class _BufferInUse:
    """Lives until the last tensor or array that shares a buffer dies, and then returns it."""

    def __init__(self, buffer: np.ndarray, returned: deque[_BufferReference]) -> None:
        self.__array_interface__ = buffer.__array_interface__
        # The callback is C code. In Python code, such as `__del__`, a Ctrl-C would be swallowed.
        self._reference = _BufferReference(self, returned.append)
        self._reference.buffer = buffer


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Return an array that starts on a cache line."""
    memory, (address,) = aligned_parts(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(tuple(shape), dtype, memory, address - memory.ctypes.data)
