"""Reusing the batches that the caller has let go of, since new pages cost a fault each."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, Sequence

import numpy as np
import torch

from yolo_data.devices.aligned import aligned_empty


class SpareBuffers:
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
