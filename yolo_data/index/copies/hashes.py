"""Hashing thumbnails by their coarse shapes, and proposing the pairs whose hashes are alike.

A picture is the sum of four components, each of them even or odd from left to right, and even or
odd from top to bottom. A mirror negates the components that are odd along its axis. So each
component gets one 64-bit word of the hash, and one hash serves all four mirror images.

Hashes are made of whole numbers that a float holds exactly, so every machine gets the same bits.

To find pairs in about linear time, the hashes are sorted many times, each time by other bits.
Similar hashes are neighbours in some of those orders, and only neighbours are compared. A pair is
coded as first * count + second.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache, partial
from typing import Iterator, NamedTuple

import numpy as np

from yolo_data.index.copies.thumbnails import SIDE
from yolo_data.support.parallel import map_with_progress

# The sign of each component (columns): unmirrored, left to right, top to bottom, and both.
MIRROR_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
WORD_BITS = 64
_WAVES = 10  # Cosines along each axis.
_COMPONENT_WAVES = _WAVES**2 // 4
_HASH_CUTOFF, _SPECTRUM_CUTOFF = 4.0, 7.0  # Finer waves count little, since a crop shifts them.
_CHUNK = 2048

MOST_PER_IMAGE = 16
_ORDERS, _NEIGHBOURS = 48, 4
_LEAST_CORRELATION = 0.55
_HASHES_IN_CACHE, _SPECTRA_IN_CACHE = 2**15, 2**11  # So many are worked on at once.
# Each byte with its bits four positions apart.
_SPREAD = np.array([int(f"{byte:b}", 16) for byte in range(256)], np.uint32)


class Hashes(NamedTuple):
    words: np.ndarray  # (N, 4) uint64, one for each component
    spectra: np.ndarray  # (N, 4, 25) int8, each component's waves, which say more than a word


def hashes_of(thumbnails: np.ndarray) -> Hashes:
    words = np.empty((len(thumbnails), 4), np.uint64)
    spectra = np.empty((len(thumbnails), 4, _COMPONENT_WAVES), np.int8)
    cosines = np.rint(60 * np.cos(_angles()))
    hash_weights, spectrum_weights = _weights(_HASH_CUTOFF), _weights(_SPECTRUM_CUTOFF)
    noise = random_bytes("planes", 4 * _COMPONENT_WAVES * WORD_BITS * 4).astype(np.float64)
    planes = noise.reshape(4, _COMPONENT_WAVES, WORD_BITS, 4).sum(axis=3) - 510  # Roughly normal.
    for start in range(0, len(thumbnails), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        rows = thumbnails[chunk].reshape(-1, SIDE).astype(np.float32) @ cosines.T.astype(np.float32)
        waves = _by_component(cosines @ rows.reshape(-1, SIDE, _WAVES).astype(np.float64))
        is_above = (waves * hash_weights).transpose(1, 0, 2) @ planes > 0
        words[chunk] = np.packbits(is_above, axis=2).view("<u8")[..., 0].T
        weighted = waves * spectrum_weights
        largest = np.abs(weighted).max(axis=(1, 2), keepdims=True).clip(1)
        spectra[chunk] = np.rint(127 * weighted / largest)
    return Hashes(words, spectra)


def random_bytes(purpose: str, count: int) -> np.ndarray:
    """Return bytes that, unlike numpy's random numbers, no version of any library changes."""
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
    gradients = changes @ difference
    warps = np.linalg.solve(changes @ changes.swapaxes(1, 2) + 0.5 * np.eye(4), gradients)
    unexplained = (difference**2).sum(axis=(1, 2)) - (warps * gradients).sum(axis=(1, 2))
    return 1 - unexplained / 2


@lru_cache(1)
def _changes_by_warps() -> np.ndarray:
    """Return (100, 4 * 100): how a spectrum changes with a shift and a stretch along each axis."""
    slopes = -np.pi * np.arange(_WAVES)[:, None] * np.sin(_angles()) * 2 / SIDE
    from_centre = (np.arange(SIDE) + 0.5) / SIDE * 2 - 1
    along_axis = [(slopes * moves) @ np.cos(_angles()).T for moves in (1, from_centre)]
    same = np.eye(_WAVES)
    changes = [np.kron(each, same) for each in along_axis]
    changes += [np.kron(same, each) for each in along_axis]
    order = _by_component(np.arange(_WAVES**2).reshape(1, _WAVES, _WAVES)).ravel()
    weights = _weights(_SPECTRUM_CUTOFF).ravel().clip(1)
    return np.hstack([each[np.ix_(order, order)] * weights / weights[:, None] for each in changes])


def _angles() -> np.ndarray:
    """Return (_WAVES, SIDE): the phase of each wave in each pixel."""
    return np.pi * np.outer(np.arange(_WAVES), np.arange(SIDE) + 0.5) / SIDE


def _weights(cutoff: float) -> np.ndarray:
    """Weigh each wave by its frequency, since in photographs its strength falls at that rate."""
    frequencies = np.hypot(*np.indices((_WAVES, _WAVES)))
    return _by_component(np.rint(16 * frequencies**1.25 / (1 + (frequencies / cutoff) ** 6))[None])


def _by_component(waves: np.ndarray) -> np.ndarray:
    """Turn (n, _WAVES, _WAVES) into (n, 4, _COMPONENT_WAVES)."""
    components = [waves[:, odd_y::2, odd_x::2] for odd_y in (0, 1) for odd_x in (0, 1)]
    return np.stack(components, axis=1).reshape(len(waves), 4, _COMPONENT_WAVES)


def candidate_pairs(hashes: Hashes, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) positions, the lower one first. A pair is among the closest of either image.

    With `first_count`, each pair joins one of that many first hashes to one of the others.
    """
    count = len(hashes.words)
    if count < 2 or first_count in (0, count):
        return np.empty((0, 2), np.int64)
    search = partial(_similar_neighbours, hashes, first_count)
    found = []
    for pairs in map_with_progress(
        search, range(_ORDERS), "Matching", unit=" orders", are_large=True
    ):
        found.append(pairs)
        if sum(len(codes) for codes, _ in found) > 3 * MOST_PER_IMAGE * count:
            found = [_closest(found, count)]
    return np.column_stack(np.divmod(_closest(found, count)[0], count))


def _similar_neighbours(
    hashes: Hashes, first_count: int | None, number: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and the correlations of the pairs that one order finds."""
    words, count = hashes.words, len(hashes.words)
    order, most_bits = _order(words, number), _most_different_bits(count)
    words, close = words.take(order, axis=0), []
    for first, second in _neighbours(order, first_count):
        is_close = (
            _different_bits(words.take(first, axis=0), words.take(second, axis=0)) <= most_bits
        )
        first, second = order[first[is_close]], order[second[is_close]]
        close.append(np.minimum(first, second) * count + np.maximum(first, second))
    codes = np.concatenate(close)
    scores = np.empty(len(codes))
    for start in range(0, len(codes), _SPECTRA_IN_CACHE):
        chunk = slice(start, start + _SPECTRA_IN_CACHE)
        first_spectra, second_spectra = hashes.spectra.take(np.divmod(codes[chunk], count), axis=0)
        scores[chunk], _ = correlations(first_spectra, second_spectra)
    is_similar = scores >= _LEAST_CORRELATION
    return codes[is_similar], scores[is_similar]


def _most_different_bits(count: int) -> int:
    """Return in how many of 256 bits a proposed pair may differ, among `count` hashes.

    Among more hashes, neighbours are closer by chance, and distant ones seldom meet.
    """
    doublings = (count // 2**15).bit_length()
    return max(72 - 5 * doublings, 40)


def _order(words: np.ndarray, number: int) -> np.ndarray:
    """Return sort order `number`, by 32 bits of each hash. Ties break alike on every machine."""
    # Each order shuffles equal hashes anew, so that all of them meet. The first leaves them be.
    shuffle = pow(0x9E3779B1, number, 2**32)
    tags = np.arange(len(words), dtype=np.uint32) * np.uint32(shuffle)
    # A tag is a position times an odd number, so multiplying by the inverse gives it back.
    tagged = np.sort(_sort_keys(words, number).astype(np.uint64) << np.uint64(32) | tags)
    return np.asarray(tagged.astype(np.uint32) * np.uint32(pow(shuffle, -1, 2**32)), np.int64)


def _sort_keys(words: np.ndarray, number: int) -> np.ndarray:
    """Return 8 bits of each word, in a form that is the same for a hash's mirror images."""
    starts = random_bytes(f"order {number}", 4) % (WORD_BITS - 7)
    even, odd_x, odd_y, odd_both = (
        (words[:, component] >> np.uint64(start)).astype(np.uint8)
        for component, start in enumerate(starts)
    )
    # Mirror each hash so that two of its bits are zero.
    flip_x, flip_y = (odd_x & 1) * np.uint8(255), (odd_y & 1) * np.uint8(255)
    # Take the words' bits in turn, so that the leading ones tell of all four components.
    keys = np.zeros(len(words), np.uint32)
    for component in (even, odd_x ^ flip_x, odd_y ^ flip_y, odd_both ^ flip_x ^ flip_y):
        keys = keys << 1 | _SPREAD.take(component)
    return keys


def _neighbours(
    order: np.ndarray, first_count: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield positions in `order`, as two arrays whose elements pair up."""
    if first_count is None:
        for distance in range(1, _NEIGHBOURS + 1):
            for positions in _chunks(np.arange(len(order) - distance)):
                yield positions, positions + distance
        return
    # Each side looks for neighbours on the other side, however many of its side lie between.
    for is_query in (order < first_count, order >= first_count):
        queries, others = np.flatnonzero(is_query), np.flatnonzero(~is_query)
        for chunk in _chunks(np.arange(len(queries))):
            others_before = queries[chunk] - chunk
            for distance in range(-_NEIGHBOURS // 2, _NEIGHBOURS // 2):
                yield queries[chunk], others.take(others_before + distance, mode="clip")


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, len(values) // _HASHES_IN_CACHE + 1)


def _different_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count the bits in which (n, 4) hashes differ, with the mirror that suits them best."""
    agreements = WORD_BITS // 2 - _bit_counts(first ^ second).T.astype(np.int16, order="C")
    even, odd_x, odd_y, odd_both = agreements
    odd = np.maximum(odd_x + np.abs(odd_y + odd_both), np.abs(odd_y - odd_both) - odd_x)
    return 2 * WORD_BITS - even - odd


def _bit_counts(words: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):  # From numpy 2.0
        return np.bitwise_count(words)
    ones, twos, fours, eights = (np.uint64((2**64 - 1) // n) for n in (3, 5, 17, 255))
    words = words - (words >> np.uint64(1) & ones)
    words = (words & twos) + (words >> np.uint64(2) & twos)
    return (words + (words >> np.uint64(4)) & fours) * eights >> np.uint64(56)


def _closest(
    found: list[tuple[np.ndarray, np.ndarray]], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep each pair once, and only if it is among the best of one of its images."""
    codes, scores = map(np.concatenate, zip(*found))
    codes, firsts = np.unique(codes, return_index=True)
    scores = scores[firsts]
    first, second = np.divmod(codes, count)
    # Among equals, near positions win, so that a long series of equal frames stays joined.
    best_first = np.lexsort((second - first, -scores))
    images = np.column_stack([first, second])[best_first].ravel()
    by_image = np.argsort(images, kind="stable")
    sorted_images = images[by_image]
    ranks = np.arange(len(images)) - sorted_images.searchsorted(sorted_images)
    kept = np.unique(best_first[by_image[ranks < MOST_PER_IMAGE] // 2])
    return codes[kept], scores[kept]
