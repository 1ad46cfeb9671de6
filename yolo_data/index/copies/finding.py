"""The near copies within one index, or between two."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from yolo_data.index.copies.cache import cached_thumbnails
from yolo_data.index.copies.matching import matching_pairs

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def near_copies(index: Index, other: Index | None) -> np.ndarray:
    if other is None:
        return matching_pairs(cached_thumbnails(index))
    thumbnails = np.concatenate([cached_thumbnails(index), cached_thumbnails(other)])
    return np.asarray(matching_pairs(thumbnails, len(index)) - [0, len(index)])
