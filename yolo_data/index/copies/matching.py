"""Finding the pairs of thumbnails that show one picture, by tests of rising cost."""

from __future__ import annotations

import numpy as np

from yolo_data.index.copies.candidates import MOST_PER_IMAGE, candidate_pairs
from yolo_data.index.copies.comparing import are_copies
from yolo_data.index.copies.hashes import Hashes, aligned_correlations, correlations, hashes_of
from yolo_data.support.parallel import map_with_progress

_LEAST_ALIGNED_CORRELATION = 0.8
_PAIRS_PER_TASK = 512
_PAIRS_IN_CACHE = 32  # The pictures of more would not fit in a processor's cache.


def matching_pairs(thumbnails: np.ndarray, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) sorted positions, the lower one first.

    With `first_count`, each pair joins one of that many first thumbnails to one of the others.
    """
    hashes = hashes_of(thumbnails)
    not_flat = np.flatnonzero(hashes.spectra.any(axis=(1, 2)))
    if first_count is not None:
        return _pairs_among(not_flat, thumbnails, hashes, int(not_flat.searchsorted(first_count)))
    found = [_pairs_among(not_flat, thumbnails, hashes)]
    # In a crowd of copies, all of an image's closest lie in that crowd. So the first image of each
    # crowd is matched again, without the others, which joins the crowds of one picture.
    while len(firsts := _firsts_of_crowds(found[-1])) > 1:
        found.append(_pairs_among(firsts, thumbnails, hashes))
    return np.asarray(np.unique(np.concatenate(found), axis=0)) if len(found) > 1 else found[0]


def _firsts_of_crowds(pairs: np.ndarray) -> np.ndarray:
    crowded = np.flatnonzero(np.bincount(pairs[:, 0]) >= MOST_PER_IMAGE // 2)
    return np.setdiff1d(crowded, pairs[:, 1])


def _pairs_among(
    positions: np.ndarray, thumbnails: np.ndarray, hashes: Hashes, first_count: int | None = None
) -> np.ndarray:
    chosen = Hashes(hashes.words[positions], hashes.spectra[positions])
    pairs = positions[candidate_pairs(chosen, first_count)]

    def confirmed(start: int) -> np.ndarray:
        return _confirmed(pairs[start : start + _PAIRS_PER_TASK], thumbnails, hashes.spectra)

    starts = range(0, len(pairs), _PAIRS_PER_TASK)
    found = map_with_progress(confirmed, starts, "Comparing", unit=" groups", are_large=True)
    return np.concatenate([np.empty((0, 2), np.int64), *found])


def _confirmed(pairs: np.ndarray, thumbnails: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    first, second = spectra[pairs.T]
    mirrors = correlations(first, second)[1]
    is_likely = aligned_correlations(first, second, mirrors) >= _LEAST_ALIGNED_CORRELATION
    pairs, mirrors = pairs[is_likely], mirrors[is_likely]
    pictures = thumbnails[pairs.T]
    left_to_right, top_to_bottom = mirrors % 2 == 1, mirrors >= 2
    pictures[1, left_to_right] = pictures[1, left_to_right, :, ::-1]
    pictures[1, top_to_bottom] = pictures[1, top_to_bottom, ::-1]
    is_copy = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _PAIRS_IN_CACHE):
        chunk = slice(start, start + _PAIRS_IN_CACHE)
        is_copy[chunk] = are_copies(pictures[:, chunk])
    return np.asarray(pairs[is_copy])
