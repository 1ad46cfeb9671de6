"""The near copies within one index, or between two.

Each image becomes a small grey thumbnail. Hashes of the thumbnails propose pairs, and a comparison
of the two thumbnails decides. The thumbnails of each split, and the pairs, are kept in the cache.
"""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Iterable, NamedTuple

import numpy as np

from yolo_data.index.arrays import IndexArrays, Tiling
from yolo_data.index.copies.matching import matching_pairs
from yolo_data.index.copies.thumbnails import SIDE, thumbnails_of
from yolo_data.index.parts import Part, cache_folder_of
from yolo_data.storage import array_files
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.storage.locks import host_lock
from yolo_data.support.fingerprint import digest, fingerprint_of

FORMAT_VERSION = 3  # Raise it when a thumbnail's pixels change, or the pairs that are found.
PATTERN, PARTIAL_PATTERN = "thumbnails/*.npy", "thumbnails/*.partial"
_LEAST_FOR_KEPT_PAIRS = 500  # Fewer thumbnails are matched in a moment.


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
            name = digest(part.root, part.origin)[:24]
            with host_lock(_folder_of(part), name):  # A host's ranks take turns, and one decodes.
                _fill(thumbnails, index, positions, part, _file_of(part, name))
    return thumbnails


def _cached_pairs(thumbnails: np.ndarray, first_count: int | None, part: Part) -> np.ndarray:
    """Return `matching_pairs`. Their file is named after the thumbnails, so it is never stale."""
    if len(thumbnails) < _LEAST_FOR_KEPT_PAIRS:
        return matching_pairs(thumbnails, first_count)
    name = digest(fingerprint_of(thumbnails), first_count)[:24]
    file = _file_of(part, name)
    with host_lock(_folder_of(part), name):
        with contextlib.suppress(Exception):  # Whatever is wrong with the file, it is made again.
            (pairs,) = array_files.load(file)[1]
            return pairs.copy()
        pairs = matching_pairs(thumbnails, first_count)
        with contextlib.suppress(OSError):
            array_files.save(file, {"origin": part.origin}, [pairs])
    return pairs


def _fill(
    thumbnails: np.ndarray, index: IndexArrays, positions: np.ndarray, part: Part, file: Path
) -> None:
    """Set the thumbnails at the positions of one part, and add the new ones to its cache file."""
    # Nothing tells when the image of a record that was never read has changed.
    has_version = index.versions[positions].any(axis=1) | bool(part.root)
    stored = _load(file)
    names, versions = _keys(index, positions)
    is_known = np.zeros(len(positions), bool)
    if len(stored.names):
        rows = stored.names.searchsorted(names).clip(max=len(stored.names) - 1)
        is_known = has_version & (stored.names[rows] == names) & (stored.versions[rows] == versions)
        thumbnails[positions[is_known]] = stored.thumbnails[rows[is_known]]
    lacking = np.flatnonzero(~is_known)
    thumbnails[positions[lacking]], was_read = thumbnails_of(index, positions[lacking])
    new = lacking[was_read & has_version[lacking]]
    if len(new):
        added = _Stored(names[new], versions[new], thumbnails[positions[new]])
        _save(file, part.origin, added, stored)


def _folder_of(part: Part) -> Path:
    request = part.request
    return cache_folder_of(request.split, request.dataset) if request else cache_folder()


def _file_of(part: Part, name: str) -> Path:
    return _folder_of(part) / "thumbnails" / f"{name}.v{FORMAT_VERSION}.npy"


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


def _load(file: Path) -> _Stored:
    with contextlib.suppress(Exception):  # Whatever is wrong with the file, it is made again.
        return _Stored(*array_files.load(file)[1])
    no_keys = np.empty(0, np.uint64)
    return _Stored(no_keys, no_keys, np.empty((0, SIDE, SIDE), np.uint8))


def _save(file: Path, origin: str, new: _Stored, earlier: _Stored) -> None:
    """Keep the earlier thumbnails of other images, since the index may be only a subset."""
    joined = _Stored(*map(np.concatenate, zip(new, earlier)))
    rows = np.unique(joined.names, return_index=True)[1]
    with contextlib.suppress(OSError):  # The label cache has warned of a folder that is read-only.
        array_files.save(file, {"origin": origin}, [array[rows] for array in joined])
