"""Fixed shapes from ragged rows: real rows first, then zeros, and whatever is cut is counted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Padded:
    rows: np.ndarray  # (samples, limit, ...), in the dtype of the input
    lengths: np.ndarray  # (samples,) int64, real rows in each sample
    cut: np.ndarray  # (samples,) int64, rows that did not fit


def pad_rows(rows: np.ndarray, counts: np.ndarray, limit: int, priority: np.ndarray) -> Padded:
    """Spread (N, ...) `rows` over samples that own `counts` consecutive rows each.

    A sample with more than `limit` rows keeps those of the highest (N,) `priority`, and the
    earlier of equals. The rows that stay keep their order.
    """
    lengths = np.minimum(counts, limit)
    cut = counts - lengths
    if cut.any():
        by_priority = np.lexsort((-priority, np.repeat(np.arange(len(counts)), counts)))
        rows = rows[np.sort(by_priority[_places_in_runs(counts) < limit])]
    padded = np.zeros((len(counts), limit, *rows.shape[1:]), rows.dtype)
    places = np.repeat(np.arange(len(counts)) * limit, lengths) + _places_in_runs(lengths)
    padded.reshape(-1, *rows.shape[1:])[places] = rows
    return Padded(padded, lengths, cut)


def _places_in_runs(counts: np.ndarray) -> np.ndarray:
    """Number the members of consecutive runs from 0: [2, 0, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
