"""Rounding the numbers of labels for a text file."""

from __future__ import annotations

from collections import Counter

import numpy as np

_NUDGE = 1e-11  # Too little to show in a float32.


def rounded(values: np.ndarray, decimals: int) -> list[float]:
    numbers = values.astype(np.float64).round(decimals).ravel().tolist()
    return [int(number) if number.is_integer() else number for number in numbers]


def distinct_boxes(rows: np.ndarray, decimals: int) -> list[tuple[int, list[float]]]:
    """Return the class and the four numbers of each of one image's rows.

    Two objects may have one box. The second is nudged, or a reader would drop it as a repeat.
    """
    boxes = []
    seen: Counter[tuple[float, ...]] = Counter()
    for row in map(tuple, rows.astype(np.float64).round(decimals).tolist()):
        class_id, x, y, w, h = row
        boxes.append((int(class_id), [x, y, w - seen[row] * _NUDGE, h]))
        seen[row] += 1
    return boxes
