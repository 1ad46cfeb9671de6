"""Fixed shapes from ragged rows: real rows first, then zeros, and whatever is cut is counted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np

_LARGE_SAMPLE = 2**14  # From this many values, it pays to fill only what no sample covers.


@dataclass(frozen=True, eq=False)
class Padded:
    rows: np.ndarray  # (samples, limit, ...), in the dtype of the input
    lengths: np.ndarray  # (samples,) int64, real rows in each sample
    cut: np.ndarray  # (samples,) int64, rows that did not fit
    kept: np.ndarray | None = None  # If any were cut, the sorted positions of the rows that stay


class Scattered(NamedTuple):
    """The real rows of a padded array that is too large to copy, since nearly all of it is 0."""

    rows: np.ndarray
    positions: np.ndarray  # Of each row, as `sample * limit + row`.
    shape: tuple[int, int]  # The number of samples, and the limit.


def pad_rows(
    rows: np.ndarray,
    counts: np.ndarray,
    limit: int,
    priority: np.ndarray | None = None,
) -> Padded:
    """Spread (N, ...) `rows` over samples that have `counts` consecutive rows each.

    A sample with more than `limit` rows keeps those of the highest (N,) `priority`, and the
    earlier of equals. The rows that stay keep their order.
    """
    lengths = np.minimum(counts, limit)
    cut, kept = counts - lengths, None
    if cut.any():
        kept = np.flatnonzero(positions_in_groups(counts) < limit)
        if priority is not None:
            by_priority = np.lexsort((-priority, np.repeat(np.arange(len(counts)), counts)))
            kept = np.sort(by_priority[kept])
        rows = rows[kept]
    padded = _filled((len(counts), limit, *rows.shape[1:]), 0, rows.dtype)
    positions = np.repeat(np.arange(len(counts)) * limit, lengths) + positions_in_groups(lengths)
    padded.reshape(len(counts) * limit, *rows.shape[1:])[positions] = rows
    return Padded(padded, lengths, cut, kept)


def pad_boxes(rows: np.ndarray, counts: np.ndarray, limit: int) -> Padded:
    """Pad (N, 5) rows of class, cx, cy, w, h. A sample with too many keeps its largest."""
    return pad_rows(rows, counts, limit, priority=rows[:, 3] * rows[:, 4])


def pad_arrays(
    arrays: Sequence[np.ndarray], shape: Sequence[int], fill: Any = 0, dtype: Any = None
) -> np.ndarray:
    """Pad separate arrays, which may be ragged along several axes, and copy each only once.

    `shape` is the result's, and may hold more samples. A larger sample loses its end.
    """
    if dtype is None:
        dtype = arrays[0].dtype
    slot_shape = tuple(shape[1:])
    if math.prod(slot_shape) < _LARGE_SAMPLE:
        padded = _filled(shape, fill, dtype)
    else:
        padded = np.empty(shape, dtype)
        padded[len(arrays) :] = fill
        for slot, array in zip(padded, arrays):
            if array.shape[1:] != slot_shape[1:]:
                slot[...] = fill
            elif len(array) < len(slot):
                slot[len(array) :] = fill
    copy_into(padded, arrays)
    return padded


def copy_into(padded: Any, samples: Sequence[Any]) -> None:
    """Put each sample at the start of its slot. Both are numpy arrays, or both are tensors."""
    slot_shape = padded.shape[1:]
    for number, sample in enumerate(samples):
        size = sample.shape
        if size == slot_shape:
            padded[number] = sample
        elif size[1:] == slot_shape[1:] and size[0] < slot_shape[0]:  # Usual, and quick to index.
            padded[number, : size[0]] = sample
        else:
            shared = tuple(map(slice, map(min, size, slot_shape)))
            padded[(number, *shared)] = sample[shared]


def length_mask(lengths: np.ndarray, limit: int) -> np.ndarray:
    """Return (samples, limit) bool, which is true on real rows."""
    return np.arange(limit) < lengths[:, None]


def _filled(shape: Sequence[int], fill: Any, dtype: Any) -> np.ndarray:
    # Fresh pages are zeros already, so zeros cost no pass over a large array.
    return np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)


def positions_in_groups(counts: np.ndarray) -> np.ndarray:
    """Number the members of consecutive groups from 0: [2, 0, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
