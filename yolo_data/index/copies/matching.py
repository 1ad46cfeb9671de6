"""Finding the pairs of thumbnails that show one picture, by tests of rising cost.

Hashes propose pairs, and their spectra rule most out. The last test lays one thumbnail over the
other, and compares details. In it, arrays of (2, n, SIDE, SIDE) hold the first and the second
pictures of n pairs. The arithmetic is in float64, so machines can disagree only about a pair that
lies within about 1e-12 of a limit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index.copies.hashes import (
    MOST_PER_IMAGE,
    Hashes,
    aligned_correlations,
    candidate_pairs,
    correlations,
    hashes_of,
)
from yolo_data.index.copies.thumbnails import SIDE
from yolo_data.support.parallel import map_with_progress

_LEAST_ALIGNED_CORRELATION = 0.8
_PAIRS_PER_TASK = 512
_PAIRS_IN_CACHE = 32  # The pictures of more would not fit in a processor's cache.
_LEAST_COARSE_CORRELATION = 0.75
_LEAST_AGREEMENT, _MOST_DIFFERENCE, _LEAST_DETAIL = 0.9, 1.6, 0.55  # See _Likeness.
_MOST_MOVE = 0.15 * SIDE  # In pixels, for a shift and for a stretch.
_NO_MOVE = 0.12  # In pixels. Resizing alone moves a picture by less.
_FAINT = 0.1  # Of a picture's mean energy of detail. A spot with less hardly counts.

_PIXELS = np.arange(SIDE)
_FROM_CENTRE = _PIXELS - (SIDE - 1) / 2
_MOVES = np.stack(
    [np.ones(SIDE), _FROM_CENTRE / (SIDE / 2)]
)  # Of each pixel, by shift and stretch.
_SLOPE = np.asarray(np.gradient(np.eye(SIDE), axis=0))


def _blur_matrix(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((_PIXELS[:, None] - _PIXELS) / sigma) ** 2)
    weights[weights < 1e-4] = 0
    return weights / weights.sum(axis=1, keepdims=True)


_FINE, _MEDIUM, _COARSE, _WIDE = map(_blur_matrix, (0.7, 1.2, 2.0, 4.0))


class _Likeness(NamedTuple):
    """How alike the two pictures of each pair are. Each field has a value for each pair."""

    agreement: np.ndarray  # The mean correlation of the small spots that have detail, up to 1.
    difference: np.ndarray  # The largest at one spot, such as an object that only one shows.
    detail: np.ndarray  # The share of the picture that has detail.


def matching_pairs(thumbnails: np.ndarray, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) sorted positions, the lower one first.

    With `first_count`, each pair joins one of that many first thumbnails to one of the others.
    """
    hashes = hashes_of(thumbnails)
    not_flat = np.flatnonzero(hashes.spectra.any(axis=(1, 2)))
    if first_count is not None:
        return _pairs_among(not_flat, thumbnails, hashes, int(not_flat.searchsorted(first_count)))
    found = [_pairs_among(not_flat, thumbnails, hashes)]
    # In a large cluster of copies, all of an image's closest lie in that cluster. So the first
    # image of each is matched again, without the others, which joins the clusters of one picture.
    while len(firsts := _firsts_of_clusters(found[-1])) > 1:
        found.append(_pairs_among(firsts, thumbnails, hashes))
    return np.unique(np.concatenate(found), axis=0) if len(found) > 1 else found[0]


def _firsts_of_clusters(pairs: np.ndarray) -> np.ndarray:
    """Return the images that are paired with many later ones, and with no earlier one."""
    clustered = np.flatnonzero(np.bincount(pairs[:, 0]) >= MOST_PER_IMAGE // 2)
    return np.setdiff1d(clustered, pairs[:, 1])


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
    """Keep the proposed pairs whose spectra agree, and then whose thumbnails do."""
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
        is_copy[chunk] = _are_copies(pictures[:, chunk])
    return pairs[is_copy]


def _are_copies(pictures: np.ndarray) -> np.ndarray:
    """Return (n,) booleans. The second picture of a pair must already be mirrored as the first."""
    is_copy = (pictures[0] == pictures[1]).all(axis=(1, 2))
    undecided = np.flatnonzero(~is_copy)
    pictures = pictures[:, undecided].astype(np.float64)

    coarse = _details(pictures, _MEDIUM, _WIDE)
    warps, correlations = _aligned(coarse, np.zeros((len(undecided), 2, 2)))
    is_likely = correlations >= _LEAST_COARSE_CORRELATION
    pictures, warps = pictures[:, is_likely], warps[is_likely]

    warps, _ = _aligned(_details(pictures, _FINE, _COARSE), warps)
    likeness = _likeness(*_overlaid(pictures, warps))
    # Where all else agrees closely, as under a fixed camera, even a small difference is an object.
    most_difference = np.minimum(0.4 + 35 * (1 - likeness.agreement), _MOST_DIFFERENCE)
    # Any two plain shapes can be moved onto each other, so simple pictures must match unmoved.
    is_unmoved = np.abs(warps).max(axis=(1, 2)) <= _NO_MOVE
    is_copy[undecided[is_likely]] = (
        (likeness.agreement >= _LEAST_AGREEMENT)
        & (likeness.difference <= most_difference)
        & (is_unmoved | (likeness.detail >= _LEAST_DETAIL))
    )
    return is_copy


def _blurred(pictures: np.ndarray, blur: np.ndarray) -> np.ndarray:
    return blur @ pictures @ blur.T


def _details(pictures: np.ndarray, slight_blur: np.ndarray, strong_blur: np.ndarray) -> np.ndarray:
    return _blurred(pictures, slight_blur) - _blurred(pictures, strong_blur)


def _normalised(pictures: np.ndarray) -> np.ndarray:
    energies = np.einsum("...yx,...yx->...", pictures, pictures) / SIDE**2
    return pictures * (energies[..., None, None] + 1e-9) ** -0.5


def _aligned(pictures: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Improve warps by Lucas and Kanade's method. Also return the last correlations that it saw.

    Warps are (n, 2, 2): for y and for x, a shift and a stretch, in pixels.
    """
    for _ in range(2):
        overlaid, is_shared = _overlaid(pictures, warps)
        first, second = _normalised(overlaid)
        mean, difference = (first + second) / 2, first - second
        slopes = np.stack([_SLOPE @ mean, mean @ _SLOPE.T]) * is_shared
        # Each axis is solved by itself, from sums along the other.
        curvatures = _sums_by_row_and_column(slopes, slopes)
        gradients = _sums_by_row_and_column(slopes, np.broadcast_to(difference, slopes.shape))
        equations = (curvatures[..., None, :] * _MOVES) @ _MOVES.T + 0.1 * np.eye(2)
        steps = np.linalg.solve(equations, (gradients @ _MOVES.T)[..., None])[..., 0]
        warps = (warps + steps).clip(-_MOST_MOVE, _MOST_MOVE)
    return warps, np.einsum("nyx,nyx->n", first, second) / SIDE**2


def _sums_by_row_and_column(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return (n, 2, SIDE) sums of products: of the first by row, and of the second by column."""
    by_row = np.einsum("nyx,nyx->ny", left[0], right[0])
    return np.stack([by_row, np.einsum("nyx,nyx->nx", left[1], right[1])], axis=1)


def _overlaid(pictures: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move each picture halfway to the other. Also return a mask of what both show."""
    moves = warps @ _MOVES / 2  # (n, 2, SIDE)
    is_inside = np.abs(_FROM_CENTRE) + np.abs(moves) <= SIDE / 2 - 1
    positions = np.stack([_PIXELS - moves, _PIXELS + moves])
    # Repeat the edge of the shared part, so that what only one picture shows leaves no trace.
    lowest = np.where(is_inside, positions, SIDE).min(axis=-1, keepdims=True)
    highest = np.where(is_inside, positions, 0).max(axis=-1, keepdims=True)
    positions = positions.clip(lowest, highest)
    pixels, fractions = np.divmod(positions.ravel(), 1)
    sampling, rows = np.zeros((positions.size, SIDE)), np.arange(positions.size)
    sampling[rows, pixels.astype(np.int64)] = 1 - fractions
    sampling[rows, pixels.astype(np.int64) + 1] = fractions
    sampling = sampling.reshape(*positions.shape, SIDE)
    overlaid = sampling[:, :, 0] @ pictures @ sampling[:, :, 1].swapaxes(-1, -2)
    return overlaid, is_inside[:, 0, :, None] & is_inside[:, 1, None, :]


def _likeness(pictures: np.ndarray, is_shared: np.ndarray) -> _Likeness:
    details = _normalised(_details(pictures, _FINE, _COARSE) * is_shared)
    first, second = details
    energies, noise = _blurred(details**2, _COARSE), _FAINT / 20
    correlations = (_blurred(first * second, _COARSE) + noise) / np.sqrt((energies + noise).prod(0))
    energy = energies.mean(axis=0)
    weights = is_shared * energy / (energy + _FAINT)
    total = weights.sum(axis=(1, 2)) + 1e-9
    differences = _blurred((first - second) ** 2, _FINE) / (energy + 5 * _FAINT)
    return _Likeness(
        (weights * correlations).sum(axis=(1, 2)) / total,
        differences.max(axis=(1, 2)),
        total / is_shared.sum(axis=(1, 2)),
    )
