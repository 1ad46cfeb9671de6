"""Joining datasets into one Index."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, Iterator, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.arrays import IMAGE_COLUMNS, Tiling
from yolo_data.index.geometry import Geometry
from yolo_data.index.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import Part
from yolo_data.index.ragged import joined_offsets
from yolo_data.index.selecting import with_joined_classes
from yolo_data.support.wording import listed, quoted

_CONCATENATED = {"path_bytes", "box_rows", *IMAGE_COLUMNS} - {"part_ids"}


def mix(indexes: Sequence[Index], weights: Sequence[float] | None = None) -> Index:
    """Join datasets, in the order given. Classes are joined by name, in order of first appearance.

    Without `weights`, each image leads one sample of an epoch. With them, they are each dataset's
    share of an epoch in train mode. They multiply `image_weights`, and survive `select` and
    `split`.
    """
    is_list = isinstance(indexes, (list, tuple))
    if not is_list or not indexes or not all(isinstance(index, Index) for index in indexes):
        raise DataError(f"mix takes a list of indexes from open_index(), not {quoted(indexes)}.")
    dataset_shares = _checked_weights(weights, indexes)
    _refuse_numbers_beside_names(indexes)
    return joined_by_name(indexes, dataset_shares)


def joined_by_name(indexes: Sequence[Index], dataset_shares: list[float] | None = None) -> Index:
    """Join datasets without the checks of `mix`. A class without a name goes by its number."""
    joined = _joined(with_joined_classes(indexes), dataset_shares)
    return replace(joined, notes=(*joined.notes, *_notes_on_similar_names(joined.names, indexes)))


def _joined(indexes: Sequence[Index], dataset_shares: list[float] | None) -> Index:
    """Concatenate indexes that already have the same classes."""
    parts, shares = _parts_and_shares(indexes, dataset_shares)
    first_parts = np.cumsum([0, *(len(index.parts) for index in indexes)])
    arrays = {name: np.concatenate([getattr(i, name) for i in indexes]) for name in _CONCATENATED}
    geometry = None
    if any(index.geometry for index in indexes):
        geometry = Geometry.joined([i.geometry or Geometry.empty(len(i.box_rows)) for i in indexes])
    return Index(
        **arrays,
        path_offsets=joined_offsets([index.path_offsets for index in indexes]),
        box_offsets=joined_offsets([index.box_offsets for index in indexes]),
        part_ids=np.concatenate([index.part_ids + n for index, n in zip(indexes, first_parts)]),
        parts=parts,
        names=indexes[0].names,
        notes=tuple(note for index in indexes for note in index.notes),
        polygon_count=sum(index.polygon_count for index in indexes),
        origin=f"a mix of {' + '.join(index.origin for index in indexes)}",
        label_paths=tuple(path for index in indexes for path in index.label_paths),
        has_names=any(index.has_names for index in indexes),
        copies=tuple(note for index in indexes for note in index.copies),
        shares=shares,
        geometry=geometry,
        tiling=_joined_tiling(indexes) if any(index.tiling for index in indexes) else None,
    )


def _checked_weights(weights: Any, indexes: Sequence[Index]) -> list[float] | None:
    """Return each dataset's share of an epoch, or None if every image counts alike."""
    if weights is None:  # The shares within an earlier mix still hold.
        has_shares = any(index.shares for index in indexes)
        return [float(len(index)) for index in indexes] if has_shares else None
    try:
        shares = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    is_valid = shares.shape == (len(indexes),) and np.isfinite(shares).all() and shares.min() >= 0
    if not is_valid or not shares.any():
        raise DataError(
            f"weights must be {len(indexes)} numbers, one for each index, that are at least 0 and "
            f"not all 0. They are {quoted(weights)}."
        )
    return list(shares / shares.max())


def _parts_and_shares(
    indexes: Sequence[Index], dataset_shares: list[float] | None
) -> tuple[tuple[Part, ...], tuple[float, ...] | None]:
    """Return the parts of a mix, and its `shares` of an epoch."""
    if dataset_shares is None:
        return tuple(part for index in indexes for part in index.parts), None
    parts: list[Part] = []
    shares: list[float] = []
    for index, dataset_share in zip(indexes, dataset_shares):
        index_shares = np.array(index.shares or [1.0])
        image_counts = np.bincount(index.share_ids(), minlength=len(index_shares))
        index_shares[image_counts == 0] = 0  # A subset may lack a dataset.
        parts += [replace(part, share_id=part.share_id + len(shares)) for part in index.parts]
        shares += (dataset_share * index_shares / (index_shares.sum() or 1)).tolist()
    return tuple(parts), tuple(shares)


def _joined_tiling(indexes: Sequence[Index]) -> Tiling:
    tilings = list(map(Tiling.of, indexes))
    firsts = np.cumsum([0, *(len(tiling.whole) for tiling in tilings)])
    return Tiling(
        _joined([index.whole for index in indexes], None),
        np.concatenate([tiling.parents + first for tiling, first in zip(tilings, firsts)]),
        np.concatenate([tiling.rectangles for tiling in tilings]),
        np.concatenate([tiling.box_shares for tiling in tilings]),
        np.concatenate([tiling.follows_outline for tiling in tilings]),
        all(tiling.is_tight for tiling in tilings),
        any(tiling.is_by_content for tiling in tilings),
    )


def _refuse_numbers_beside_names(indexes: Sequence[Index]) -> None:
    """One dataset's class "0" may well be another's "car", and nothing tells."""
    nameless = [index.origin for index in indexes if index.names and not index.has_names]
    if nameless and any(index.has_names for index in indexes):
        raise DataError(
            f"The classes of {listed(nameless)} have no names, so they cannot be matched with "
            "those of the other datasets. Name them first, as in select(classes={'0': 'car'}), or "
            "give dataset.classes a mapping such as {0: car, car: car}."
        )


def _notes_on_similar_names(names: Sequence[str], indexes: Sequence[Index]) -> Iterator[Note]:
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"[\s_-]+", "", name.casefold())].append(name)
    for group in spellings.values():
        # Names that one dataset has side by side are meant to differ.
        if len(group) > 1 and not any(set(group) <= set(index.names) for index in indexes):
            owner = next(index for index in indexes if group[-1] in index.names)
            yield Note(Kind.SIMILAR_NAMES, owner.parts[0].root, detail=listed(group))
