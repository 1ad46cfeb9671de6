"""Reusing the batches that the caller has let go of, since new pages cost a fault each."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, Sequence

import numpy as np
import torch


class SpareBuffers:
    def __init__(self, shape: Sequence[int], dtype: Any, most_kept: int) -> None:
        self._shape, self._dtype = shape, dtype
        self._buffers: deque[np.ndarray] = deque(maxlen=most_kept)

    def tensor(self) -> torch.Tensor:
        """Return memory that nothing else refers to."""
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = np.empty(self._shape, self._dtype)
        return torch.from_numpy(np.asarray(_BufferInUse(buffer, self._buffers)))

    def free_memory(self) -> None:
        """Drop what is kept, and what comes back from the tensors given so far."""
        self._buffers = deque(maxlen=self._buffers.maxlen)  # Those in use know only the old one.


class _BufferInUse:
    """Lives until the last tensor or array that shares a buffer dies, and then returns it."""

    def __init__(self, buffer: np.ndarray, spares: deque[np.ndarray]) -> None:
        self.__array_interface__ = buffer.__array_interface__
        self._buffer, self._spares = buffer, weakref.ref(spares)

    def __del__(self) -> None:
        spares = self._spares()
        if spares is not None:
            spares.append(self._buffer)
