"""What labels say only for scoring: which objects are difficult, and which regions to ignore."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

ANY_CLASS = -2  # Of a region that hides objects of every class.


class Marks(NamedTuple):
    """Images and classes are numbered as their part was read, so choosing changes nothing here."""

    # (M, 7) float64: image, class, cx, cy, w, h, and 1 if it is difficult. Objects that cross may
    # share a box, so it also has the others with such a box, in the order of the index.
    objects: np.ndarray
    regions: np.ndarray  # (R, 6) float64: image, class or ANY_CLASS, and cx, cy, w, h as fractions


NO_MARKS = Marks(np.empty((0, 7)), np.empty((0, 6)))
