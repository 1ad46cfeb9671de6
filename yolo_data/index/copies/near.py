"""The near copies within one index, or between two.

Each image becomes a small grey thumbnail, and `matching` finds the pairs among those. The
thumbnails of each split, and the pairs, are kept in the cache.
"""

from __future__ import annotations

import contextlib
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple

import numpy as np

from yolo_data.errors import DataError
from yolo_data.imaging.decoding import UndecodableError, decode_image, tiff_in
from yolo_data.imaging.jpegs import is_jpeg, reduction_for
from yolo_data.imaging.orientation import turned_upright, turned_wh
from yolo_data.imaging.pillow_formats import MissingPluginError
from yolo_data.imaging.value_samples import is_missing, sample_of
from yolo_data.index.arrays import IndexArrays, Tiling
from yolo_data.index.copies.matching import SIDE, matching_pairs
from yolo_data.index.image_bytes import ImageBytes, Request
from yolo_data.index.parts import Part, cache_folder_of
from yolo_data.storage import array_files
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.storage.locks import host_lock
from yolo_data.support.fingerprint import digest, fingerprint_of
from yolo_data.support.parallel import map_with_progress

FORMAT_VERSION = 3  # Raise it when a thumbnail's pixels change, or the pairs that are found.
PATTERN, PARTIAL_PATTERN = "thumbnails/*.npy", "thumbnails/*.partial"
_LEAST_FOR_KEPT_PAIRS = 500  # Fewer thumbnails are matched in a moment.

_LEAST_DECODED_SIDE = 56  # A JPEG is reduced as far as leaves this many pixels.
_SAMPLED_SIDE = 256  # Of a side that is several times as long, only some pixels are read.
_LUMA = np.array([77, 150, 29])  # A JPEG's own weights for red, green and blue, in 256ths.
_LARGE_BYTES, _LARGE_PIXELS = 2**26, 2**24  # Beyond these, only a few threads work at once.
_BAR_NOISE = 4  # Levels of 255.
_LEAST_CONTRAST = 4  # Levels of 255. A picture with less is flat.
_LEAST_BEND = 8  # Levels of a thumbnail. With less it shows only a gradient, which is flat too.


class _Stored(NamedTuple):
    """The content of one cache file."""

    names: np.ndarray  # (n,) uint64, sorted: a digest of each image's path and window
    versions: np.ndarray  # (n,) uint64: a digest of all that changes when the image does
    thumbnails: np.ndarray  # (n, SIDE, SIDE) uint8


def find_near_copies(index: IndexArrays, other: IndexArrays | None) -> np.ndarray:
    """Return the (n, 2) pairs that `Index.near_copies` describes."""
    if other is None:
        return _cached_pairs(_cached_thumbnails(index), None, index.parts[0])
    thumbnails = np.concatenate([_cached_thumbnails(index), _cached_thumbnails(other)])
    return _cached_pairs(thumbnails, len(index), index.parts[0]) - [0, len(index)]


def _cached_thumbnails(index: IndexArrays) -> np.ndarray:
    """Return (N, SIDE, SIDE) thumbnails, and decode only the images that are new or changed."""
    thumbnails = np.empty((len(index), SIDE, SIDE), np.uint8)
    for part_id, part in enumerate(index.parts):
        positions = np.flatnonzero(index.part_ids == part_id)
        if len(positions):
            with _locked_file(part, part.root, part.origin) as file:
                _fill_from_cache(thumbnails, index, positions, part, file)
    return thumbnails


def _cached_pairs(thumbnails: np.ndarray, first_count: int | None, part: Part) -> np.ndarray:
    """Return `matching_pairs`. Their file is named after the thumbnails, so it is never stale."""
    if len(thumbnails) < _LEAST_FOR_KEPT_PAIRS:
        return matching_pairs(thumbnails, first_count)
    with _locked_file(part, fingerprint_of(thumbnails), first_count) as file:
        with contextlib.suppress(Exception):  # Whatever is wrong with the file, it is made again.
            (pairs,) = array_files.load(file)[1]
            return pairs.copy()
        pairs = matching_pairs(thumbnails, first_count)
        with contextlib.suppress(OSError):
            array_files.save(file, {"origin": part.origin}, [pairs])
    return pairs


def _fill_from_cache(
    thumbnails: np.ndarray, index: IndexArrays, positions: np.ndarray, part: Part, file: Path
) -> None:
    """Set the thumbnails at the positions of one part. Those that `file` lacks are added."""
    # Nothing tells when the image of a record that was never read has changed.
    has_version = index.versions[positions].any(axis=1) | bool(part.root)
    no_keys = np.empty(0, np.uint64)
    stored = _Stored(no_keys, no_keys, thumbnails[:0])
    with contextlib.suppress(Exception):  # Whatever is wrong with the file, it is made again.
        stored = _Stored(*array_files.load(file)[1])
    names, versions = _keys(index, positions)
    is_known = np.zeros(len(positions), bool)
    if len(stored.names):
        rows = stored.names.searchsorted(names).clip(max=len(stored.names) - 1)
        is_known = has_version & (stored.names[rows] == names) & (stored.versions[rows] == versions)
        thumbnails[positions[is_known]] = stored.thumbnails[rows[is_known]]
    lacking = np.flatnonzero(~is_known)
    thumbnails[positions[lacking]], was_read = _make_thumbnails(index, positions[lacking])
    new = lacking[was_read & has_version[lacking]]
    if len(new):
        added = _Stored(names[new], versions[new], thumbnails[positions[new]])
        # The earlier thumbnails of other images stay, since the index may be only a subset.
        joined = _Stored(*map(np.concatenate, zip(added, stored)))
        rows = np.unique(joined.names, return_index=True)[1]
        with contextlib.suppress(OSError):  # The label cache has warned of a read-only folder.
            array_files.save(file, {"origin": part.origin}, [array[rows] for array in joined])


@contextlib.contextmanager
def _locked_file(part: Part, *facts: object) -> Iterator[Path]:
    """Give the cache file that is named after some facts. A host's ranks take turns with it."""
    request, name = part.request, digest(*facts)[:24]
    folder = cache_folder_of(request.split, request.dataset) if request else cache_folder()
    with host_lock(folder, name):
        yield folder / "thumbnails" / f"{name}.v{FORMAT_VERSION}.npy"


def _keys(index: IndexArrays, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `names` and the `versions` under which some images are stored."""
    tiling = Tiling.of(index)
    whole, parents = tiling.whole, tiling.parents[positions]
    windows = np.where(tiling.is_cut[positions, None], tiling.rectangles[positions], 0)
    facts = [whole.versions, whole.content_keys, whole.spans[:, 1:], whole.image_wh]
    paths = index.paths()
    names = (ascii(paths[i]).encode() + window.tobytes() for i, window in zip(positions, windows))
    versions = (row.tobytes() for row in np.column_stack([fact[parents] for fact in facts]))
    return _digests(names), _digests(versions)


def _digests(items: Iterable[bytes]) -> np.ndarray:
    joined = b"".join(hashlib.blake2b(item, digest_size=8).digest() for item in items)
    return np.frombuffer(joined, "<u8")


# Making thumbnails, in whole numbers that every machine agrees on


def _make_thumbnails(index: IndexArrays, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, SIDE, SIDE) uint8 thumbnails, and a mask of those whose file could be read.

    Each is stretched to the levels 0 to 255. That of a flat or damaged image is all zeros.
    """
    tiling = Tiling.of(index)
    parents = tiling.parents[positions]
    by_parent = np.argsort(parents, kind="stable")
    sorted_parents = parents[by_parent]
    thumbnails = np.zeros((len(positions), SIDE, SIDE), np.uint8)
    was_read = np.zeros(len(positions), bool)
    images = ImageBytes(tiling.whole)

    def fill(request: Request) -> None:
        for image_id, content in zip(request.image_ids, images.fetch(request.image_ids)):
            if isinstance(content, OSError):
                continue
            first, last = sorted_parents.searchsorted([image_id, image_id + 1])
            rows = by_parent[first:last]
            rectangles = tiling.rectangles[positions[rows]]
            thumbnails[rows] = _from_file(content, tiling.whole, image_id, rectangles)
            was_read[rows] = True

    requests = images.requests(np.unique(parents))
    most_bytes = max((request.byte_count for request in requests), default=0)
    most_pixels = tiling.whole.image_wh[parents].prod(axis=1).max(initial=0)
    are_large = bool(most_bytes > _LARGE_BYTES or most_pixels > _LARGE_PIXELS)
    list(map_with_progress(fill, requests, "Making thumbnails", unit=" reads", are_large=are_large))
    return thumbnails, was_read


def thumbnail_of(pixels: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """Shrink (H, W, bands) pixels of any depth, with red first."""
    step_y, step_x = (max(side // _SAMPLED_SIDE, 1) for side in pixels.shape[:2])
    grey = _grey_levels(pixels[step_y // 2 :: step_y, step_x // 2 :: step_x], no_data)
    grey = grey[_between_bars(grey), _between_bars(grey.T)]
    height, width = grey.shape
    # These are whole numbers below 2**53, so the order of the additions cannot matter.
    sums = (_overlaps(height) @ grey.astype(np.float64) @ _overlaps(width).T).astype(np.int64)
    sums -= sums.min()
    contrast = sums.max()
    if contrast < _LEAST_CONTRAST * height * width:
        return np.zeros((SIDE, SIDE), np.uint8)
    levels = (sums * 255 + contrast // 2) // contrast
    if max(np.abs(np.diff(levels, 2, axis)).max() for axis in (0, 1)) < _LEAST_BEND:
        return np.zeros((SIDE, SIDE), np.uint8)
    return np.asarray(levels, np.uint8)


def _between_bars(grey: np.ndarray) -> slice:
    """Return the rows within a letterbox's bars, whose edges would make all pictures look alike."""
    top, bottom = _bar_height(grey), _bar_height(grey[::-1])
    if len(grey) - top - bottom < SIDE // 2:
        return slice(None)
    return slice(top, len(grey) - bottom)


def _bar_height(grey: np.ndarray) -> int:
    """Return the height of a bar at the top. Unlike a white sky, a bar ends in a straight line."""
    level = int(grey[0, 0])
    if int(grey[0].max()) - int(grey[0].min()) > _BAR_NOISE:
        return 0
    differs = np.abs(grey.astype(np.int16) - level) > _BAR_NOISE
    # The row in which the picture starts may be partly bar, so it goes with the bar.
    height = int((differs.mean(axis=1) > 0.1).argmax()) + 1
    if 1 < height < len(grey) and differs[height].mean() > 0.6:
        return height
    return 0


def _from_file(
    content: bytes, index: IndexArrays, image_id: int, rectangles: np.ndarray
) -> np.ndarray:
    """Return a thumbnail for each of some rectangles of the upright image."""
    orientation, image_wh = index.orientations.item(image_id), index.image_wh[image_id].tolist()
    file_wh = turned_wh(image_wh, orientation)
    shortest_side = (rectangles[:, 2:] - rectangles[:, :2]).min()
    reduction = reduction_for(content, shortest_side / _LEAST_DECODED_SIDE)
    try:  # A JPEG holds its grey picture as it is. Any other file gives its values.
        pixels = decode_image(content, 1 if is_jpeg(content) else None, file_wh, reduction)
    except UndecodableError as error:
        if isinstance(error.__cause__, MissingPluginError):
            # To pass over the image would give this machine other splits.
            raise DataError(f"Cannot compare {index.path(image_id)}: {error}") from None
        return np.zeros((len(rectangles), SIDE, SIDE), np.uint8)
    upright, tiff = turned_upright(pixels, orientation), tiff_in(content)
    no_data = tiff.no_data if tiff else None
    corners = (-(-rectangles // reduction)).tolist()
    return np.array([thumbnail_of(upright[y0:y1, x0:x1], no_data) for x0, y0, x1, y1 in corners])


def _grey_levels(pixels: np.ndarray, no_data: float | None) -> np.ndarray:
    """Return (H, W) whole numbers from 0 to 255."""
    band_count = pixels.shape[2]
    levels = pixels if pixels.dtype == np.uint8 else _stretched(pixels, no_data)
    if band_count <= 2:  # A second or a fourth band is often alpha.
        return levels[..., 0]
    if band_count <= 4:
        return (levels[..., :3] @ _LUMA + 128) // 256
    return levels.sum(axis=2, dtype=np.int64) // band_count


def _stretched(pixels: np.ndarray, no_data: float | None) -> np.ndarray:
    """Turn a deep image into 8 bits by its own range, so that no setting changes a thumbnail."""
    sample = sample_of(pixels, no_data)
    if sample is None or sample.low == sample.high:
        return np.zeros(pixels.shape, np.uint8)
    values = np.where(is_missing(pixels, no_data), sample.low, pixels).astype(np.float64)
    fractions = (values.clip(sample.low, sample.high) - sample.low) / (sample.high - sample.low)
    return np.asarray(np.rint(255 * fractions), np.uint8)


@lru_cache(256)
def _overlaps(length: int) -> np.ndarray:
    """Return (SIDE, length): how much of each pixel lies in each thumbnail pixel, times SIDE."""
    thumbnail_starts, pixel_starts = np.arange(SIDE)[:, None] * length, np.arange(length) * SIDE
    ends = np.minimum(thumbnail_starts + length, pixel_starts + SIDE)
    return np.asarray((ends - np.maximum(thumbnail_starts, pixel_starts)).clip(0), np.float64)
