"""Memory that begins on a line of the processor's caches, so that no vector straddles two."""

from __future__ import annotations

import itertools
import math
from typing import Any, Sequence

import numpy as np

LINE_BYTES = 64


def aligned_parts(*byte_counts: int) -> tuple[np.ndarray, list[int]]:
    """Return new memory, and the addresses of parts of it. They are valid while it lives."""
    lengths = [-(-count // LINE_BYTES) * LINE_BYTES for count in byte_counts]
    memory = np.empty(sum(lengths) + LINE_BYTES, np.uint8)
    first = -(-memory.ctypes.data // LINE_BYTES) * LINE_BYTES
    return memory, list(itertools.accumulate([first, *lengths[:-1]]))


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    memory, (address,) = aligned_parts(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(tuple(shape), dtype, memory, address - memory.ctypes.data)
