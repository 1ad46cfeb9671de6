"""Finding image files with the same bytes, while reading as few as possible."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from typing import TYPE_CHECKING, Iterator, Sequence

import numpy as np

from yolo_data.support.progress import map_with_progress

if TYPE_CHECKING:
    from yolo_data.index.record import Index

KEY_BYTES = 4096  # The scan has read these anyway, for the header.
_CHUNK_BYTES = 2**20


def content_key(size: int, start: bytes) -> int:
    """Join a file's size and a checksum of its first KEY_BYTES."""
    return (size % 2**31) << 32 | zlib.crc32(start[:KEY_BYTES])


def first_copies(index: Index) -> np.ndarray:
    """Return, for each image, the position of the identical file whose path comes first."""
    ordered = np.sort(index.content_keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    suspects = np.flatnonzero(np.isin(index.content_keys, repeated)).tolist()
    paths = {position: index.path(position) for position in suspects}
    roots = [part.root for part in index.parts]
    suspects.sort(key=lambda i: _inner_path(paths[i], roots[index.part_ids[i]]))
    digests, firsts = _digests(list(paths.values())), np.arange(len(index))
    first_of: dict[bytes | str, int] = {}
    for position in suspects:
        firsts[position] = first_of.setdefault(digests[paths[position]], position)
    return firsts


def shared_images(train: Index, val: Index) -> list[tuple[str, str]]:
    """Pair each image of `val` with an image of `train` that has the same bytes, if any has."""
    trains, vals = (
        list(map(own.path, np.flatnonzero(np.isin(own.content_keys, other.content_keys)).tolist()))
        for own, other in ((train, val), (val, train))
    )
    same = set(trains).intersection(vals)
    digests = {} if same.issuperset(vals) else _digests(trains + vals)
    twins = {digests[path]: path for path in reversed(trains) if digests}
    pairs = ((path if path in same else twins.get(digests[path]), path) for path in vals)
    return [(twin, path) for twin, path in pairs if twin]


def copies_among(index: Index, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield an image of the index and its copy, for each copy among files that were not scanned."""
    keys = set(index.content_keys.tolist())
    sizes = {key >> 32 for key in keys}
    owners: dict[int, dict[bytes | str, str]] = {}  # By key, and then by digest.
    for path in paths:
        key = _key_of(path, sizes)
        if key is None or key not in keys:
            continue
        if key not in owners:
            alike = map(index.path, np.flatnonzero(index.content_keys == key).tolist())
            owners[key] = {_digest(own): own for own in alike}
        if own := owners[key].get(_digest(path)):
            yield own, path


def _key_of(path: str, sizes: set[int]) -> int | None:
    """Read a file only if it has one of some sizes."""
    with contextlib.suppress(OSError):
        if (size := os.stat(path).st_size) % 2**31 in sizes:
            number = os.open(path, os.O_RDONLY)  # A file object would take twice as long.
            try:
                return content_key(size, os.read(number, KEY_BYTES))
            finally:
                os.close(number)
    return None


def _inner_path(path: str, root: str) -> str:
    return path[len(root) :] if path.startswith(root + os.sep) else path


def _digests(paths: Sequence[str]) -> dict[str, bytes | str]:
    distinct = list(dict.fromkeys(paths))
    return dict(zip(distinct, map_with_progress(_digest, distinct, "Comparing")))


def _digest(path: str) -> bytes | str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError:
        return path  # It then matches only itself.
    return digest.digest()
