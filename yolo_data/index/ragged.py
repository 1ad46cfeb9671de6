"""Ragged arrays: rows of different lengths laid end to end, with the offset where each begins."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.layout.padding import positions_in_groups

_CHUNK = 256  # Rows. The indices of so many fit the processor's cache.


def take_ragged(
    values: np.ndarray, offsets: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the offsets of a ragged array that has only some rows."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    new_offsets = np.append(0, np.cumsum(lengths))
    shifts = starts - new_offsets[:-1]
    gathered = np.empty((new_offsets[-1], *values.shape[1:]), values.dtype)
    for first in range(0, len(rows), _CHUNK):
        last = min(first + _CHUNK, len(rows))
        start, stop = new_offsets[first], new_offsets[last]
        sources = shifts[first:last].repeat(lengths[first:last])
        sources += np.arange(start, stop)
        values.take(sources, axis=0, out=gathered[start:stop], mode="clip")  # "raise" would buffer.
    return gathered, new_offsets


def positions_in_ragged(offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the positions of the values of some rows, one row after another."""
    lengths = offsets[rows + 1] - offsets[rows]
    return offsets[rows].repeat(lengths) + positions_in_groups(lengths)


def joined_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    """Return the offsets of several ragged arrays whose values are concatenated."""
    return np.append(0, np.cumsum(np.concatenate(list(map(np.diff, offsets)))))


def chunks_of_rows(lengths: np.ndarray, value_count: int) -> list[np.ndarray]:
    """Divide the rows with these lengths into chunks that hold about `value_count` values."""
    breaks = np.flatnonzero(np.diff(np.cumsum(lengths) // value_count)) + 1
    return np.split(np.arange(len(lengths)), breaks)
