"""Finding image files with the same bytes, while reading as few as possible."""

from __future__ import annotations

import contextlib
import hashlib
import os
from functools import partial
from typing import Callable, Iterator, Sequence

import numpy as np

from yolo_data.index.arrays import IndexArrays
from yolo_data.index.image_bytes import KEY_BYTES, ImageBytes, content_key
from yolo_data.storage.files import Storage
from yolo_data.support.parallel import map_with_progress


def first_copies(index: IndexArrays) -> np.ndarray:
    """Return, for each image, the position of the identical file whose path comes first."""
    ordered = np.sort(index.content_keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    suspects = np.flatnonzero(np.isin(index.content_keys, repeated))
    digests, firsts = _digests(index, suspects.tolist()), np.arange(len(index))
    first_of: dict[bytes | str, int] = {}
    for position in sorted_by_relative_path(index, suspects).tolist():
        firsts[position] = first_of.setdefault(digests[index.path(position)], position)
    return firsts


def shared_images(train: IndexArrays, val: IndexArrays) -> list[tuple[str, str]]:
    """Return a path in `train` and one in `val`, for each val image whose bytes train also has."""
    train_ids = np.flatnonzero(np.isin(train.content_keys, val.content_keys)).tolist()
    val_ids = np.flatnonzero(np.isin(val.content_keys, train.content_keys)).tolist()
    train_paths, val_paths = list(map(train.path, train_ids)), list(map(val.path, val_ids))
    in_both = set(train_paths).intersection(val_paths)
    if in_both.issuperset(val_paths):  # No file needs to be read.
        return [(path, path) for path in val_paths]
    digests = {**_digests(train, train_ids), **_digests(val, val_ids)}
    first_in_train = {digests[path]: path for path in reversed(train_paths)}
    pairs = []
    for path in val_paths:
        if path in in_both:
            pairs.append((path, path))
        elif digests[path] in first_in_train:
            pairs.append((first_in_train[digests[path]], path))
    return pairs


def copies_among(
    index: IndexArrays, paths: Sequence[str], storage: Storage
) -> Iterator[tuple[str, str]]:
    """Yield an image of the index and its copy, for each copy among files that were not scanned."""
    keys = set(index.content_keys.tolist())
    sizes = {key >> 32 for key in keys}
    originals: dict[int, dict[bytes | str, str]] = {}  # Paths in the index, by key and digest.

    def key_of(path: str) -> int | None:
        with contextlib.suppress(OSError):
            if (size := storage.stamp_of(path)[0]) % 2**31 in sizes:  # Other files are not read.
                return content_key(size, storage.read(path, 0, KEY_BYTES))
        return None

    for path, key in zip(paths, map_with_progress(key_of, paths, "Comparing", holds_gil=True)):
        if key is None or key not in keys:
            continue
        if key not in originals:
            alike = _digests(index, np.flatnonzero(index.content_keys == key).tolist(), storage)
            originals[key] = {digest: original for original, digest in alike.items()}
        if original := originals[key].get(_digest(partial(storage.read, path), path)):
            yield original, path


def sorted_by_relative_path(index: IndexArrays, positions: np.ndarray) -> np.ndarray:
    """Sort some images by their paths from their datasets' folders on."""
    content, offsets, paths = index.path_bytes.data, index.path_offsets, []
    columns = offsets[positions], offsets[positions + 1], index.part_ids[positions]
    for start, stop, part_id in zip(*(column.tolist() for column in columns)):
        path, root = os.fsdecode(bytes(content[start:stop])), index.parts[part_id].root
        paths.append(path[len(root) :] if path.startswith(root + os.sep) else path)
    return positions[sorted(range(len(paths)), key=paths.__getitem__)]


def _digests(
    index: IndexArrays, image_ids: Sequence[int], storage: Storage | None = None
) -> dict[str, bytes | str]:
    """Return the digests of some images, by their paths."""

    def digest_of(image_id: int) -> tuple[str, bytes | str]:
        path = index.path(image_id)
        return path, _digest(partial(images.read, image_id), path)

    images = ImageBytes(index, storage)
    return dict(map_with_progress(digest_of, image_ids, "Comparing"))


def _digest(read: Callable[[], bytes], path: str) -> bytes | str:
    try:
        return hashlib.sha256(read()).digest()
    except OSError:
        return path  # A file that cannot be read matches only itself.
