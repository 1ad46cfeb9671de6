"""The near copies within one index, or between two."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from yolo_data.index.copies.cache import cached_pairs, cached_thumbnails

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def near_copies(index: Index, other: Index | None) -> np.ndarray:
    if other is None:
        return cached_pairs(cached_thumbnails(index), None, index.parts[0])
    thumbnails = np.concatenate([cached_thumbnails(index), cached_thumbnails(other)])
    return np.asarray(cached_pairs(thumbnails, len(index), index.parts[0]) - [0, len(index)])
