"""Proposing pairs of like hashes, in a time that grows about as their number does.

The hashes are sorted many times, each time by other bits. Like hashes are neighbours in some of
those orders, and only neighbours are compared. A pair is coded as first * count + second.
"""

from __future__ import annotations

from functools import partial
from typing import Iterator

import numpy as np

from yolo_data.index.copies.hashes import WORD_BITS, Hashes, correlations, random_bytes
from yolo_data.support.parallel import map_with_progress

MOST_PER_IMAGE = 16
_ORDERS, _NEIGHBOURS = 48, 4
_LEAST_CORRELATION = 0.55
_HASHES_IN_CACHE, _SPECTRA_IN_CACHE = 2**15, 2**11  # So many are worked on at once.
# Each byte with its bits four places apart.
_SPREAD = np.array([int(f"{byte:b}", 16) for byte in range(256)], np.uint32)


def candidate_pairs(hashes: Hashes, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) positions, the lower one first. A pair is among the closest of either image.

    With `first_count`, each pair joins one of that many first hashes to one of the others.
    """
    count = len(hashes.words)
    if count < 2 or first_count in (0, count):
        return np.empty((0, 2), np.int64)
    search = partial(_like_neighbours, hashes, first_count)
    found = []
    for pairs in map_with_progress(
        search, range(_ORDERS), "Matching", unit=" orders", are_large=True
    ):
        found.append(pairs)
        if sum(len(codes) for codes, _ in found) > 3 * MOST_PER_IMAGE * count:
            found = [_closest(found, count)]
    return np.column_stack(np.divmod(_closest(found, count)[0], count))


def _like_neighbours(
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
        scores[chunk] = correlations(*hashes.spectra.take(np.divmod(codes[chunk], count), axis=0))[
            0
        ]
    is_like = scores >= _LEAST_CORRELATION
    return codes[is_like], scores[is_like]


def _most_different_bits(count: int) -> int:
    """Of 256. Among more hashes, neighbours are closer by chance, and distant ones seldom meet."""
    doublings = (count // 2**15).bit_length()
    return max(72 - 5 * doublings, 40)


def _order(words: np.ndarray, number: int) -> np.ndarray:
    """Sort by 32 bits of each hash, and break ties the same way on every machine."""
    # Each order shuffles equal hashes anew, so that all of them meet. The first leaves them be.
    shuffle = pow(0x9E3779B1, number, 2**32)
    tags = np.arange(len(words), dtype=np.uint32) * np.uint32(shuffle)
    tagged = np.sort(_sort_keys(words, number).astype(np.uint64) << np.uint64(32) | tags)
    return np.asarray(tagged.astype(np.uint32) * np.uint32(pow(shuffle, -1, 2**32)), np.int64)


def _sort_keys(words: np.ndarray, number: int) -> np.ndarray:
    """Return 8 bits of each word, in a form that is the same for a hash's mirror images."""
    starts = random_bytes(f"order {number}", 4) % (WORD_BITS - 7)
    even, odd_x, odd_y, odd_both = (
        (words[:, part] >> np.uint64(start)).astype(np.uint8) for part, start in enumerate(starts)
    )
    # Mirror each hash so that two of its bits are zero.
    flip_x, flip_y = (odd_x & 1) * np.uint8(255), (odd_y & 1) * np.uint8(255)
    # Take the words' bits in turn, so that the leading ones tell of all four parts.
    keys = np.zeros(len(words), np.uint32)
    for part in (even, odd_x ^ flip_x, odd_y ^ flip_y, odd_both ^ flip_x ^ flip_y):
        keys = keys << 1 | _SPREAD.take(part)
    return keys


def _neighbours(
    order: np.ndarray, first_count: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield places in `order`, as two arrays whose elements pair up."""
    if first_count is None:
        for distance in range(1, _NEIGHBOURS + 1):
            for places in _chunks(np.arange(len(order) - distance)):
                yield places, places + distance
        return
    # Each side looks for its neighbours among the other, however many of its own lie between.
    for is_asking in (order < first_count, order >= first_count):
        asking, answering = np.flatnonzero(is_asking), np.flatnonzero(~is_asking)
        for chunk in _chunks(np.arange(len(asking))):
            answers_before = asking[chunk] - chunk
            for distance in range(-_NEIGHBOURS // 2, _NEIGHBOURS // 2):
                yield asking[chunk], answering.take(answers_before + distance, mode="clip")


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, len(values) // _HASHES_IN_CACHE + 1)


def _different_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count the bits in which (n, 4) hashes differ, with the mirror that suits them best."""
    agreements = WORD_BITS // 2 - _bit_counts(first ^ second).T.astype(np.int16, order="C")
    even, odd_x, odd_y, odd_both = agreements
    odd = np.maximum(odd_x + np.abs(odd_y + odd_both), np.abs(odd_y - odd_both) - odd_x)
    return np.asarray(2 * WORD_BITS - even - odd)


def _bit_counts(words: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):  # From numpy 2.0
        return np.asarray(np.bitwise_count(words))
    ones, twos, fours, eights = (np.uint64((2**64 - 1) // n) for n in (3, 5, 17, 255))
    words = words - (words >> np.uint64(1) & ones)
    words = (words & twos) + (words >> np.uint64(2) & twos)
    return np.asarray((words + (words >> np.uint64(4)) & fours) * eights >> np.uint64(56))


def _closest(
    found: list[tuple[np.ndarray, np.ndarray]], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep each pair once, and only if it is among the best of one of its images."""
    codes, scores = map(np.concatenate, zip(*found))
    codes, places = np.unique(codes, return_index=True)
    scores = scores[places]
    first, second = np.divmod(codes, count)
    # Among equals, near positions win, so that a long run of equal frames stays joined.
    best_first = np.lexsort((second - first, -scores))
    images = np.column_stack([first, second])[best_first].ravel()
    by_image = np.argsort(images, kind="stable")
    sorted_images = images[by_image]
    ranks = np.arange(len(images)) - sorted_images.searchsorted(sorted_images)
    kept = np.unique(best_first[by_image[ranks < MOST_PER_IMAGE] // 2])
    return codes[kept], scores[kept]
