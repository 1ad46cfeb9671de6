"""Ragged arrays: values laid end to end, with offsets that mark where each run begins."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from yolo_data.layout.padding import positions_in_groups

_CHUNK = 256


def taken_runs(
    values: np.ndarray, offsets: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gather each position's run of `values`, in chunks whose indices fit the processor's cache."""
    starts = offsets[positions]
    lengths = offsets[positions + 1] - starts
    new_offsets = np.append(0, np.cumsum(lengths))
    shifts = starts - new_offsets[:-1]
    gathered = np.empty((new_offsets[-1], *values.shape[1:]), values.dtype)
    for first in range(0, len(positions), _CHUNK):
        last = min(first + _CHUNK, len(positions))
        start, stop = new_offsets[first], new_offsets[last]
        sources = shifts[first:last].repeat(lengths[first:last])
        sources += np.arange(start, stop)
        values.take(sources, axis=0, out=gathered[start:stop], mode="clip")  # "raise" would buffer.
    return gathered, new_offsets


def places_in_runs(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return where the values of each position's run lie, one run after another."""
    lengths = offsets[positions + 1] - offsets[positions]
    return np.asarray(offsets[positions].repeat(lengths) + positions_in_groups(lengths))


def joined_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    return np.append(0, np.cumsum(np.concatenate(list(map(np.diff, offsets)))))
