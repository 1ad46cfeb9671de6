"""Describing thumbnails by their coarse shapes, in a way that mirroring changes only in sign.

A picture is the sum of four parts, each of them even or odd from left to right, and even or odd
from top to bottom. A mirror negates the parts that are odd along its axis. So each part gets its
own word of the hash, and one hash serves all four mirror images.

Hashes are made of whole numbers that a float holds exactly, so every machine gets the same bits.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from yolo_data.index.copies.thumbnails import SIDE

# The sign of each part (columns) as it is, mirrored left to right, top to bottom, and both.
MIRROR_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
WORD_BITS = 64
_WAVES = 10  # Cosines along each axis.
_PART_WAVES = _WAVES**2 // 4
_HASH_REACH, _SPECTRUM_REACH = 4.0, 7.0  # Finer waves count little, since a crop shifts them.
_CHUNK = 2048


class Hashes(NamedTuple):
    words: np.ndarray  # (N, 4) uint64, one for each part
    spectra: np.ndarray  # (N, 4, 25) int8, each part's waves. They tell more than the words do.


def hashes_of(thumbnails: np.ndarray) -> Hashes:
    words = np.empty((len(thumbnails), 4), np.uint64)
    spectra = np.empty((len(thumbnails), 4, _PART_WAVES), np.int8)
    cosines = np.rint(60 * np.cos(_angles()))
    hash_weights, spectrum_weights = _weights(_HASH_REACH), _weights(_SPECTRUM_REACH)
    noise = random_bytes("planes", 4 * _PART_WAVES * WORD_BITS * 4).astype(np.float64)
    planes = noise.reshape(4, _PART_WAVES, WORD_BITS, 4).sum(axis=3) - 510  # Roughly normal.
    for start in range(0, len(thumbnails), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        rows = thumbnails[chunk].reshape(-1, SIDE).astype(np.float32) @ cosines.T.astype(np.float32)
        waves = _by_part(cosines @ rows.reshape(-1, SIDE, _WAVES).astype(np.float64))
        is_above = (waves * hash_weights).transpose(1, 0, 2) @ planes > 0
        words[chunk] = np.packbits(is_above, axis=2).view("<u8")[..., 0].T
        weighted = waves * spectrum_weights
        largest = np.abs(weighted).max(axis=(1, 2), keepdims=True).clip(1)
        spectra[chunk] = np.rint(127 * weighted / largest)
    return Hashes(words, spectra)


def random_bytes(purpose: str, count: int) -> np.ndarray:
    """Return bytes that, unlike numpy's draws, no version of any library changes."""
    return np.frombuffer(hashlib.shake_128(purpose.encode()).digest(count), np.uint8)


def correlations(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how well n pairs of spectra agree, up to 1, and the mirror that does it best."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    products = np.einsum("npw,npw->np", first, second) @ MIRROR_SIGNS.T
    energies = [np.einsum("npw,npw->n", each, each).astype(np.float64) for each in (first, second)]
    lengths = np.sqrt(energies[0] * energies[1]).clip(1)
    return products.max(axis=1) / lengths, products.argmax(axis=1)


def aligned_correlations(first: np.ndarray, second: np.ndarray, mirrors: np.ndarray) -> np.ndarray:
    """Return how well spectra agree, leaving out what a small shift or stretch would explain."""
    mirrored = second * MIRROR_SIGNS[mirrors, :, None]
    flat = [each.reshape(-1, _WAVES**2).astype(np.float64) for each in (first, mirrored)]
    first, second = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(1) for each in flat)
    changes = ((first + second) / 2 @ _changes_by_warps()).reshape(-1, 4, _WAVES**2)
    difference = (first - second)[..., None]
    pulls = changes @ difference
    warps = np.linalg.solve(changes @ changes.swapaxes(1, 2) + 0.5 * np.eye(4), pulls)
    unexplained = (difference**2).sum(axis=(1, 2)) - (warps * pulls).sum(axis=(1, 2))
    return np.asarray(1 - unexplained / 2)


@lru_cache(1)
def _changes_by_warps() -> np.ndarray:
    """Return (100, 4 * 100): how a spectrum changes with a shift and a stretch along each axis."""
    slopes = -np.pi * np.arange(_WAVES)[:, None] * np.sin(_angles()) * 2 / SIDE
    from_centre = (np.arange(SIDE) + 0.5) / SIDE * 2 - 1
    along_axis = [(slopes * moves) @ np.cos(_angles()).T for moves in (1, from_centre)]
    same = np.eye(_WAVES)
    changes = [np.kron(each, same) for each in along_axis]
    changes += [np.kron(same, each) for each in along_axis]
    order = _by_part(np.arange(_WAVES**2).reshape(1, _WAVES, _WAVES)).ravel()
    weights = _weights(_SPECTRUM_REACH).ravel().clip(1)
    return np.hstack([each[np.ix_(order, order)] * weights / weights[:, None] for each in changes])


def _angles() -> np.ndarray:
    """Return (_WAVES, SIDE): the phase of each wave in each cell."""
    return np.asarray(np.pi * np.outer(np.arange(_WAVES), np.arange(SIDE) + 0.5) / SIDE)


def _weights(reach: float) -> np.ndarray:
    """Weigh each wave by its frequency, since in photographs its strength falls at that rate."""
    frequencies = np.hypot(*np.indices((_WAVES, _WAVES)))
    return _by_part(np.rint(16 * frequencies**1.25 / (1 + (frequencies / reach) ** 6))[None])


def _by_part(waves: np.ndarray) -> np.ndarray:
    """Turn (n, _WAVES, _WAVES) into (n, 4, _PART_WAVES)."""
    parts = [waves[:, odd_y::2, odd_x::2] for odd_y in (0, 1) for odd_x in (0, 1)]
    return np.stack(parts, axis=1).reshape(len(waves), 4, _PART_WAVES)
