"""Finding the boxes that touch, without comparing every pair."""

from __future__ import annotations

import numpy as np

from yolo_data.devices import jit


def touching_pairs(
    first: np.ndarray, first_keys: np.ndarray, second: np.ndarray, second_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the places in two arrays of x0, y0, x1, y1 of the boxes that touch and share a key."""
    ours = np.flatnonzero(np.isin(first_keys, second_keys))
    corners = np.concatenate([first[ours], second]).astype(np.float64)
    keys = np.concatenate([first_keys[ours], second_keys]).astype(np.int64)
    order = np.lexsort((corners[:, 0], keys))
    sweep = (corners[order], keys[order], order < len(ours))
    pairs = np.empty((2 * len(order), 2), np.int64)
    if (count := _sweep(*sweep, pairs)) > len(pairs):
        pairs = np.empty((count, 2), np.int64)
        _sweep(*sweep, pairs)
    places = order[pairs[:count]]
    return ours[places.min(1)], places.max(1) - len(ours)


@jit.compiled
def _sweep(corners: np.ndarray, keys: np.ndarray, is_first: np.ndarray, pairs: np.ndarray) -> int:
    """Go through the boxes from left to right. Count the pairs, and write those that have room."""
    count = 0
    for i in range(len(corners)):
        top, right, bottom = corners[i, 1], corners[i, 2], corners[i, 3]
        for j in range(i + 1, len(corners)):
            if keys[j] != keys[i] or corners[j, 0] > right:
                break
            if (is_first[i] != is_first[j]) & (corners[j, 1] <= bottom) & (corners[j, 3] >= top):
                if count < len(pairs):
                    pairs[count, 0], pairs[count, 1] = i, j
                count += 1
    return count
