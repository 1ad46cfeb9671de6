"""Proposing pairs of like hashes, in a time that grows about as their number does.

The hashes are sorted many times, each time by other bits. Like hashes are neighbours in some of
those orders, and only neighbours are compared.
"""

from __future__ import annotations

from typing import Iterator

import numpy as np

from yolo_data.index.copies.hashes import WORD_BITS, Hashes, correlations, random_bytes

_ORDERS, _NEIGHBOURS = 48, 4
_KEY_BITS_PER_WORD = 8
_MOST_DIFFERENT_BITS = 72  # Of 256
_LEAST_CORRELATION = 0.55
MOST_PER_IMAGE = 16
_CHUNK = 2**14
_LOW_HALF = np.uint64(2**32 - 1)


def candidate_pairs(hashes: Hashes, first_count: int | None = None) -> np.ndarray:
    """Return (n, 2) positions, the lower one first. A pair is among the closest of either image.

    With `first_count`, each pair joins one of that many first hashes to one of the others.
    """
    count = len(hashes.words)
    codes, scores = np.empty(0, np.int64), np.empty(0)  # A pair's code is first * count + second.
    for number in range(_ORDERS):
        keys = _sort_keys(hashes.words, number)
        found = [np.empty(0, np.int64)]
        for first, second in _neighbours(keys, first_count):
            is_close = _are_close(hashes.words.take(first, 0), hashes.words.take(second, 0))
            first, second = first[is_close], second[is_close]
            found.append(np.minimum(first, second) * count + np.maximum(first, second))
        new_codes = np.concatenate(found)
        new_scores = _scores(hashes.spectra, new_codes)
        is_like = new_scores >= _LEAST_CORRELATION
        codes = np.concatenate([codes, new_codes[is_like]])
        scores = np.concatenate([scores, new_scores[is_like]])
        if len(codes) > 3 * MOST_PER_IMAGE * count or number == _ORDERS - 1:
            codes, scores = _closest(codes, scores, count)
    return np.column_stack(np.divmod(codes, max(count, 1)))


def _sort_keys(words: np.ndarray, number: int) -> np.ndarray:
    """Return 32 of each hash's bits, which are the same for its mirror images."""
    starts = random_bytes(f"order {number}", 4) % (WORD_BITS - _KEY_BITS_PER_WORD)
    even, odd_x, odd_y, odd_both = (
        (words[:, part] >> np.uint64(start)).astype(np.uint8) for part, start in enumerate(starts)
    )
    # Mirror each hash so that two of its bits are zero.
    flip_x, flip_y = (odd_x & 1) * np.uint8(255), (odd_y & 1) * np.uint8(255)
    parts = even, odd_x ^ flip_x, odd_y ^ flip_y, odd_both ^ flip_x ^ flip_y
    # Take the words' bits in turn, so that the leading ones tell of all four parts.
    spread = sum((np.arange(256, dtype=np.uint32) >> bit & 1) << 4 * bit for bit in range(8))
    keys = np.zeros(len(words), np.uint32)
    for place, part in enumerate(parts):
        keys |= (spread << 3 - place).take(part)
    return keys


def _neighbours(
    keys: np.ndarray, first_count: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # Each key carries its position, so that a tie falls the same way in any sorting routine.
    tagged = np.sort(
        keys.astype(np.uint64) << np.uint64(32) | np.arange(len(keys), dtype=np.uint64)
    )
    order = (tagged & _LOW_HALF).astype(np.int64)
    if first_count is None:
        for start in range(0, len(order), _CHUNK):
            for distance in range(1, _NEIGHBOURS + 1):
                second = order[start + distance : start + distance + _CHUNK]
                yield order[start : start + len(second)], second
        return
    for is_asking in (order < first_count, order >= first_count):
        asking, answering = order[is_asking], order[~is_asking]
        places = np.flatnonzero(is_asking) - np.arange(len(asking))  # Among those that answer.
        for start in range(0, len(asking) if len(answering) else 0, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            for distance in range(-_NEIGHBOURS // 2, _NEIGHBOURS // 2):
                yield asking[chunk], answering.take(places[chunk] + distance, mode="clip")


def _are_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether few bits of two (n, 4) hashes differ, with the mirror that suits them best."""
    even, odd_x, odd_y, odd_both = (WORD_BITS // 2 - _bit_counts(first ^ second).astype(np.int8)).T
    odd = np.maximum(odd_x + np.abs(odd_y + odd_both), np.abs(odd_y - odd_both) - odd_x)
    return np.asarray(2 * WORD_BITS - even.astype(np.int16) - odd <= _MOST_DIFFERENT_BITS)


def _bit_counts(words: np.ndarray) -> np.ndarray:
    if hasattr(np, "bitwise_count"):  # From numpy 2.0
        return np.asarray(np.bitwise_count(words))
    ones, twos, fours, eights = (np.uint64((2**64 - 1) // n) for n in (3, 5, 17, 255))
    words = words - (words >> np.uint64(1) & ones)
    words = (words & twos) + (words >> np.uint64(2) & twos)
    return np.asarray((words + (words >> np.uint64(4)) & fours) * eights >> np.uint64(56))


def _scores(spectra: np.ndarray, codes: np.ndarray) -> np.ndarray:
    scores = np.empty(len(codes))
    for start in range(0, len(codes), 2048):
        first, second = np.divmod(codes[start : start + 2048], len(spectra))
        scores[start : start + 2048] = correlations(
            spectra.take(first, 0), spectra.take(second, 0)
        )[0]
    return scores


def _closest(codes: np.ndarray, scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Keep each pair once, and only if it is among the best of one of its images."""
    codes, places = np.unique(codes, return_index=True)
    scores = scores[places]
    first, second = np.divmod(codes, max(count, 1))
    # Among equals, near positions win, so that a long run of equal frames stays joined.
    best_first = np.lexsort((second - first, -scores))
    images = np.column_stack([first, second])[best_first].ravel()
    by_image = np.argsort(images, kind="stable")
    sorted_images = images[by_image]
    ranks = np.arange(len(images)) - sorted_images.searchsorted(sorted_images)
    kept = np.unique(best_first[by_image[ranks < MOST_PER_IMAGE] // 2])
    return codes[kept], scores[kept]
