"""Deciding whether two thumbnails show one picture: lay one over the other, and compare details."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from yolo_data.index.copies.thumbnails import SIDE

_CELLS = np.arange(SIDE)
_FROM_CENTRE = (_CELLS - (SIDE - 1) / 2) / (SIDE / 2)  # From -1 to 1.
_MOST_SHIFT = 0.2 * SIDE  # Of an edge of the picture, in cells.
_NOISE = 0.02  # Of a picture's mean energy of detail. A place with less is flat.


def _smoothing(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((_CELLS[:, None] - _CELLS) / sigma) ** 2)
    weights[weights < 1e-4] = 0
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


_FINE, _MEDIUM, _COARSE, _WIDE = map(_smoothing, (0.7, 1.2, 2.0, 4.0))
_SLOPE = np.gradient(np.eye(SIDE), axis=0)


class Likeness(NamedTuple):
    """Each field has a value for each pair."""

    agreement: np.ndarray  # The mean correlation of small places that have detail, up to 1.
    worst_place: np.ndarray  # The largest difference at one place, beside the usual detail.
    detail_share: np.ndarray  # How much of the picture has detail.


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare (n, SIDE, SIDE) thumbnails, of which neither is a mirror image of the other."""
    likeness = likeness_of(first, second)
    is_alike = (likeness.agreement > 0.88) & (likeness.worst_place < 1.0)
    is_equal = (first == second).all(axis=(1, 2))
    return np.asarray(is_equal | (is_alike & (likeness.detail_share > 0.3)))


def likeness_of(first: np.ndarray, second: np.ndarray) -> Likeness:
    pictures = np.stack([first, second]).astype(np.float64)
    warps = np.zeros((len(first), 2, 2))  # For y and x: a shift and a stretch, in cells.
    for sharpness, background, steps in ((_MEDIUM, _WIDE, 2), (_FINE, _COARSE, 2)):
        details = _smoothed(pictures, sharpness) - _smoothed(pictures, background)
        for _ in range(steps):
            warps += _better_warp(*_overlaid(details, warps)[0])
            warps = warps.clip(-_MOST_SHIFT / 2, _MOST_SHIFT / 2)
    overlaid, is_shared = _overlaid(pictures, warps, False)
    details = (_smoothed(overlaid, _FINE) - _smoothed(overlaid, _COARSE)) * is_shared
    return _likeness(*_normalised(details), is_shared)


def _smoothed(pictures: np.ndarray, smoothing: np.ndarray) -> np.ndarray:
    return np.asarray(smoothing @ pictures @ smoothing.T)


def _normalised(pictures: np.ndarray) -> np.ndarray:
    energies = np.einsum("...yx,...yx->...", pictures, pictures) / SIDE**2
    return np.asarray(pictures / np.sqrt(energies + 1e-9)[..., None, None])


def _overlaid(
    pictures: np.ndarray, warps: np.ndarray, masked: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Move each of (2, n, SIDE, SIDE) pictures half of the way. Also return where both show."""
    moves = (warps[..., :1] + warps[..., 1:] * _FROM_CENTRE) / 2  # (n, 2, SIDE)
    is_inside = np.abs(_CELLS - (SIDE - 1) / 2) + np.abs(moves) <= SIDE / 2 - 1
    is_shared = is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
    places = np.stack([_CELLS - moves, _CELLS + moves])
    places = places.clip(
        np.where(is_inside, places, np.inf).min(-1, keepdims=True),
        np.where(is_inside, places, -np.inf).max(-1, keepdims=True),
    )
    before = places.astype(np.int64)
    sampling = np.zeros((*places.shape, SIDE))
    starts = np.arange(places.size) * SIDE + before.ravel()
    sampling.ravel()[starts] = 1 - (places - before).ravel()
    sampling.ravel()[starts + 1] = (places - before).ravel()
    overlaid = sampling[:, :, 0] @ pictures @ sampling[:, :, 1].swapaxes(-1, -2)
    return (_normalised(overlaid) if masked else overlaid), is_shared


def _better_warp(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Take one step of Lucas and Kanade's method, along each axis by itself."""
    mean, difference = (first + second) / 2, first - second
    slopes_y, slopes_x = _SLOPE @ mean, mean @ _SLOPE.T
    strengths = np.stack(
        [
            np.einsum("nyx,nyx->ny", slopes_y, slopes_y),
            np.einsum("nyx,nyx->nx", slopes_x, slopes_x),
        ],
        axis=1,
    )
    pulls = np.stack(
        [
            np.einsum("nyx,nyx->ny", slopes_y, difference),
            np.einsum("nyx,nyx->nx", slopes_x, difference),
        ],
        axis=1,
    )
    terms = np.stack([np.ones(SIDE), _FROM_CENTRE])
    normal = (strengths[..., None, :] * terms) @ terms.T + 0.1 * np.eye(2)
    return np.asarray(np.linalg.solve(normal, (pulls @ terms.T)[..., None])[..., 0])


def _likeness(first: np.ndarray, second: np.ndarray, is_shared: np.ndarray) -> Likeness:
    energy_1, energy_2, product = (
        _smoothed(each, _COARSE) for each in (first**2, second**2, first * second)
    )
    energy = (energy_1 + energy_2) / 2
    weights = is_shared * energy / (energy + 5 * _NOISE)
    correlations = (product + _NOISE / 4) / np.sqrt(
        (energy_1 + _NOISE / 4) * (energy_2 + _NOISE / 4)
    )
    total = weights.sum(axis=(1, 2)) + 1e-9
    differences = _smoothed((first - second) ** 2, _FINE) / (energy + 0.5)
    return Likeness(
        (weights * correlations).sum(axis=(1, 2)) / total,
        differences.max(axis=(1, 2)),
        total / is_shared.sum(axis=(1, 2)),
    )
