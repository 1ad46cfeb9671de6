"""Finding the pairs of thumbnails that show one picture, by tests of rising cost."""

from __future__ import annotations

import numpy as np

from yolo_data.index.copies.candidates import candidate_pairs
from yolo_data.index.copies.comparing import are_copies
from yolo_data.index.copies.hashes import Hashes, aligned_correlations, correlations, hashes_of
from yolo_data.support.parallel import map_with_progress

_LEAST_ALIGNED_CORRELATION = 0.8
_PAIRS_PER_TASK = 256


def matching_pairs(thumbnails: np.ndarray, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) sorted positions, the lower one first.

    With `first_count`, each pair joins one of that many first thumbnails to one of the others.
    """
    hashes = hashes_of(thumbnails)
    shown = np.flatnonzero(hashes.spectra.any(axis=(1, 2)))  # All but the flat ones.
    if first_count is not None:
        first_count = int(shown.searchsorted(first_count))
    pairs = shown[candidate_pairs(Hashes(hashes.words[shown], hashes.spectra[shown]), first_count)]

    def confirmed(start: int) -> np.ndarray:
        return _confirmed(pairs[start : start + _PAIRS_PER_TASK], thumbnails, hashes.spectra)

    starts = range(0, len(pairs), _PAIRS_PER_TASK)
    found = map_with_progress(confirmed, starts, "Comparing", unit=" groups")
    return np.concatenate([np.empty((0, 2), np.int64), *found])


def _confirmed(pairs: np.ndarray, thumbnails: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    first, second = spectra[pairs.T]
    mirrors = correlations(first, second)[1]
    is_likely = aligned_correlations(first, second, mirrors) >= _LEAST_ALIGNED_CORRELATION
    pairs, mirrors = pairs[is_likely], mirrors[is_likely]
    if not len(pairs):
        return pairs
    first, second = thumbnails[pairs.T]
    left_to_right, top_to_bottom = mirrors % 2 == 1, mirrors >= 2
    second[left_to_right] = second[left_to_right, :, ::-1]
    second[top_to_bottom] = second[top_to_bottom, ::-1]
    return np.asarray(pairs[are_copies(first, second)])
