"""Finding image files with the same bytes, while reading as few as possible."""

from __future__ import annotations

import contextlib
import hashlib
import os
from functools import partial
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

import numpy as np

from yolo_data.index.image_bytes import KEY_BYTES, ImageBytes, content_key
from yolo_data.storage import files
from yolo_data.support.parallel import map_with_progress

if TYPE_CHECKING:
    from yolo_data.index.index import Index


def first_copies(index: Index) -> np.ndarray:
    """Return, for each image, the position of the identical file whose path comes first."""
    ordered = np.sort(index.content_keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    suspects = np.flatnonzero(np.isin(index.content_keys, repeated)).tolist()
    paths = {position: index.path(position) for position in suspects}
    roots = [part.root for part in index.parts]
    suspects.sort(key=lambda i: _inner_path(paths[i], roots[index.part_ids[i]]))
    digests, firsts = _digests(index, sorted(suspects)), np.arange(len(index))
    first_of: dict[bytes | str, int] = {}
    for position in suspects:
        firsts[position] = first_of.setdefault(digests[paths[position]], position)
    return firsts


def shared_images(train: Index, val: Index) -> list[tuple[str, str]]:
    """Pair each image of `val` with an image of `train` that has the same bytes, if any has."""
    train_ids, val_ids = (
        np.flatnonzero(np.isin(own.content_keys, other.content_keys)).tolist()
        for own, other in ((train, val), (val, train))
    )
    trains, vals = list(map(train.path, train_ids)), list(map(val.path, val_ids))
    same = set(trains).intersection(vals)
    digests = (
        {} if same.issuperset(vals) else {**_digests(train, train_ids), **_digests(val, val_ids)}
    )
    twins = {digests[path]: path for path in reversed(trains) if digests}
    pairs = ((path if path in same else twins.get(digests[path]), path) for path in vals)
    return [(twin, path) for twin, path in pairs if twin]


def copies_among(index: Index, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield an image of the index and its copy, for each copy among files that were not scanned."""
    keys = set(index.content_keys.tolist())
    sizes = {key >> 32 for key in keys}
    owners: dict[int, dict[bytes | str, str]] = {}  # By key, and then by digest.
    found = map_with_progress(partial(_key_of, sizes=sizes), paths, "Comparing", holds_gil=True)
    for path, key in zip(paths, found):
        if key is None or key not in keys:
            continue
        if key not in owners:
            alike = _digests(index, np.flatnonzero(index.content_keys == key).tolist())
            owners[key] = {digest: own for own, digest in alike.items()}
        if own := owners[key].get(_digest(partial(files.read, path), path)):
            yield own, path


def _key_of(path: str, sizes: set[int]) -> int | None:
    """Read a file only if it has one of some sizes."""
    with contextlib.suppress(OSError):
        if (size := files.stamp_of(path)[0]) % 2**31 in sizes:
            return content_key(size, files.read(path, 0, KEY_BYTES))
    return None


def inner_paths(index: Index, positions: np.ndarray) -> list[str]:
    """Return some images' paths from their datasets' folders on."""
    paths, roots = index.paths(), [part.root for part in index.parts]
    part_ids = index.part_ids[positions].tolist()
    return [_inner_path(paths[i], roots[part]) for i, part in zip(positions.tolist(), part_ids)]


def _inner_path(path: str, root: str) -> str:
    return path[len(root) :] if path.startswith(root + os.sep) else path


def _digests(index: Index, image_ids: Sequence[int]) -> dict[str, bytes | str]:
    """Return the digests of some images, by their paths."""

    def digest_of(image_id: int) -> tuple[str, bytes | str]:
        path = index.path(image_id)
        return path, _digest(partial(images.read, image_id), path)

    images = ImageBytes(index)
    return dict(map_with_progress(digest_of, image_ids, "Comparing"))


def _digest(read: Callable[[], bytes], path: str) -> bytes | str:
    try:
        return hashlib.sha256(read()).digest()
    except OSError:
        return path  # It then matches only itself.
