"""Which images belong together, so that a split must keep them on one side."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Iterable, Mapping

import numpy as np

from yolo_data.config.dataset_keys import GROUP_KINDS
from yolo_data.errors import DataError
from yolo_data.index.choosing.source_names import NO_SOURCE, source_ids, without_containers
from yolo_data.support.wording import counted, quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def related_pairs(index: Index, groups: Any) -> np.ndarray:
    """Return (n, 2) positions in `index.whole` that `groups` links, identical files apart."""
    whole = index.whole
    if isinstance(groups, str) and groups in GROUP_KINDS:
        if groups == "files":
            return np.empty((0, 2), np.int64)
        if groups == "folders":
            folders = (without_containers(os.path.dirname(path)) for path in whole.paths())
            return pairs_sharing(_key_ids(folders))
        return np.concatenate([pairs_sharing(source_ids(whole)), whole.near_copies()])
    pairs = pairs_sharing(_key_ids(_given_keys(index, groups)))
    return index.tiling.parents[pairs] if index.tiling else pairs


def pairs_sharing(ids: np.ndarray) -> np.ndarray:
    """Pair each position with the first that has its id, unless that id is NO_SOURCE."""
    _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
    positions = np.flatnonzero((ids != NO_SOURCE) & (firsts[places] != np.arange(len(ids))))
    return np.stack([firsts[places[positions]], positions], axis=1)


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return for each of `count` items the lowest one that a chain of pairs leads to."""
    roots = np.arange(count)
    while True:
        pairs = roots[pairs]
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        if not len(pairs):
            return roots
        np.minimum.at(roots, pairs.max(axis=1), pairs.min(axis=1))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher


def _given_keys(index: Index, groups: Any) -> list[Any]:
    if callable(groups):
        return [groups(path) for path in index.paths()]
    if hasattr(groups, "tolist"):  # The elements of a tensor are never equal as keys.
        groups = groups.tolist()
    if isinstance(groups, (str, bytes, Mapping, set)) or not isinstance(groups, Iterable):
        raise DataError(
            "groups must be 'auto', 'files', 'folders', a list with a key for each image, or a "
            f"function that returns the key of a path. It is {quoted(groups)}."
        )
    keys = list(groups)
    if len(keys) != len(index):
        images = counted(len(index), "tile" if index.tiling else "image")
        raise DataError(f"groups has {counted(len(keys), 'key')}, but the index has {images}.")
    return keys


def _key_ids(keys: Iterable[Any]) -> np.ndarray:
    """Number the keys. None and NaN, which tables have for a missing value, join nothing."""
    id_of: dict[Any, int] = {}
    ids = []
    for key in keys:
        plain_key = key.tolist() if hasattr(key, "tolist") else key
        if isinstance(plain_key, list):  # A row of a table with several columns
            plain_key = tuple(plain_key)
        try:
            is_missing = plain_key is None or bool(plain_key != plain_key)
            ids.append(NO_SOURCE if is_missing else id_of.setdefault(plain_key, len(id_of)))
        except TypeError:
            raise DataError(
                f"A group's key must be text, a number, a tuple or None, not {quoted(key)}."
            ) from None
    return np.array(ids, np.int64)
