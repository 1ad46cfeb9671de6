"""Finding the pairs of thumbnails that show one picture, by tests of rising cost.

Hashes of their coarse shapes propose pairs, and their spectra rule most out. The last test lays one
thumbnail over the other, and compares details. In it, arrays of (2, n, SIDE, SIDE) hold the first
and the second pictures of n pairs. The arithmetic is in float64, so machines can disagree only
about a pair that lies within about 1e-12 of a limit.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache, partial
from typing import Iterator, NamedTuple

import numpy as np

from yolo_data.support.parallel import map_with_progress

SIDE = 32  # Of a thumbnail, in pixels.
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
# How far each pixel moves by a shift, and by a stretch.
_MOVES = np.stack([np.ones(SIDE), _FROM_CENTRE / (SIDE / 2)])
_SLOPE = np.asarray(np.gradient(np.eye(SIDE), axis=0))

# The sign of each component (columns): unmirrored, left to right, top to bottom, and both.
MIRROR_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
_WORD_BITS = 64
_WAVES = 10  # Cosines along each axis.
_COMPONENT_WAVES = _WAVES**2 // 4
_HASH_CUTOFF, _SPECTRUM_CUTOFF = 4.0, 7.0  # Finer waves count little, since a crop shifts them.
_CHUNK = 2048

_MOST_PER_IMAGE = 16
_ORDERS, _NEIGHBOURS = 48, 4
_LEAST_CORRELATION = 0.55
_HASHES_IN_CACHE, _SPECTRA_IN_CACHE = 2**15, 2**11  # So many are worked on at once.
# Each byte with its bits four positions apart.
_SPREAD = np.array([int(f"{byte:b}", 16) for byte in range(256)], np.uint32)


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
    clustered = np.flatnonzero(np.bincount(pairs[:, 0]) >= _MOST_PER_IMAGE // 2)
    return np.setdiff1d(clustered, pairs[:, 1])


def _pairs_among(
    positions: np.ndarray, thumbnails: np.ndarray, hashes: Hashes, first_count: int | None = None
) -> np.ndarray:
    chosen = Hashes(hashes.words[positions], hashes.spectra[positions])
    pairs = positions[_candidate_pairs(chosen, first_count)]

    def confirmed(start: int) -> np.ndarray:
        return _confirmed(pairs[start : start + _PAIRS_PER_TASK], thumbnails, hashes.spectra)

    starts = range(0, len(pairs), _PAIRS_PER_TASK)
    found = map_with_progress(confirmed, starts, "Comparing", unit=" groups", are_large=True)
    return np.concatenate([np.empty((0, 2), np.int64), *found])


def _confirmed(pairs: np.ndarray, thumbnails: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Keep the proposed pairs whose spectra agree, and then whose thumbnails do."""
    first, second = spectra[pairs.T]
    mirrors = _best_correlations(first, second)[1]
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


# Hashing. A picture is the sum of four components, each of them even or odd from left to right,
# and even or odd from top to bottom. A mirror negates the components that are odd along its axis.
# So each component gets one 64-bit word of the hash, and one hash serves all four mirror images.
# Hashes are made of whole numbers that a float holds exactly, so every machine gets the same bits.


class Hashes(NamedTuple):
    words: np.ndarray  # (N, 4) uint64, one for each component
    spectra: np.ndarray  # (N, 4, 25) int8, each component's waves, which say more than a word


def hashes_of(thumbnails: np.ndarray) -> Hashes:
    words = np.empty((len(thumbnails), 4), np.uint64)
    spectra = np.empty((len(thumbnails), 4, _COMPONENT_WAVES), np.int8)
    cosines = np.rint(60 * np.cos(_angles()))
    hash_weights, spectrum_weights = _weights(_HASH_CUTOFF), _weights(_SPECTRUM_CUTOFF)
    noise = random_bytes("planes", 4 * _COMPONENT_WAVES * _WORD_BITS * 4).astype(np.float64)
    planes = noise.reshape(4, _COMPONENT_WAVES, _WORD_BITS, 4).sum(axis=3) - 510  # Roughly normal.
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


def _best_correlations(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


# Proposing pairs in about linear time. The hashes are sorted many times, each time by other bits.
# Similar hashes are neighbours in some of those orders, and only neighbours are compared. A pair is
# coded as first * count + second.


def _candidate_pairs(hashes: Hashes, first_count: int | None) -> np.ndarray:
    """Return (n, 2) positions, the lower one first. A pair is among the closest of either image.

    With `first_count`, each pair joins one of that many first hashes to one of the others.
    """
    count = len(hashes.words)
    if count < 2 or first_count in (0, count):
        return np.empty((0, 2), np.int64)
    search, found = partial(_similar_neighbours, hashes, first_count), []
    orders = map_with_progress(search, range(_ORDERS), "Matching", unit=" orders", are_large=True)
    for pairs in orders:
        found.append(pairs)
        if sum(len(codes) for codes, _ in found) > 3 * _MOST_PER_IMAGE * count:
            found = [_closest(found, count)]
    return np.column_stack(np.divmod(_closest(found, count)[0], count))


def _similar_neighbours(
    hashes: Hashes, first_count: int | None, number: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes and the correlations of the pairs that one order finds."""
    words, count = hashes.words, len(hashes.words)
    order = _order(words, number)
    # In how many of 256 bits a proposed pair may differ. Among more hashes, neighbours are closer
    # by chance, and distant ones seldom meet.
    doublings = (count // 2**15).bit_length()
    most_bits = max(72 - 5 * doublings, 40)
    words, close = words.take(order, axis=0), []
    for first, second in _neighbours(order, first_count):
        different = _different_bits(words.take(first, axis=0), words.take(second, axis=0))
        is_close = different <= most_bits
        first, second = order[first[is_close]], order[second[is_close]]
        close.append(np.minimum(first, second) * count + np.maximum(first, second))
    codes = np.concatenate(close)
    scores = np.empty(len(codes))
    for start in range(0, len(codes), _SPECTRA_IN_CACHE):
        chunk = slice(start, start + _SPECTRA_IN_CACHE)
        first_spectra, second_spectra = hashes.spectra.take(np.divmod(codes[chunk], count), axis=0)
        scores[chunk], _ = _best_correlations(first_spectra, second_spectra)
    is_similar = scores >= _LEAST_CORRELATION
    return codes[is_similar], scores[is_similar]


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
    starts = random_bytes(f"order {number}", 4) % (_WORD_BITS - 7)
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
    agreements = _WORD_BITS // 2 - _bit_counts(first ^ second).T.astype(np.int16, order="C")
    even, odd_x, odd_y, odd_both = agreements
    odd = np.maximum(odd_x + np.abs(odd_y + odd_both), np.abs(odd_y - odd_both) - odd_x)
    return 2 * _WORD_BITS - even - odd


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
    kept = np.unique(best_first[by_image[ranks < _MOST_PER_IMAGE] // 2])
    return codes[kept], scores[kept]
