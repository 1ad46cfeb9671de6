"""Joining datasets into one Index."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, Iterator, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.arrays import Tiling
from yolo_data.index.geometry import Geometry
from yolo_data.index.index import Index
from yolo_data.index.notes import Kind, Note
from yolo_data.index.parts import IMAGE_COLUMNS, Part
from yolo_data.index.ragged import joined_offsets
from yolo_data.index.selecting import with_joined_classes
from yolo_data.support.wording import listed, quoted

_JOINED = {"path_bytes", "box_rows", *IMAGE_COLUMNS} - {"part_ids"}


def mix(indexes: Sequence[Index], weights: Sequence[float] | None = None) -> Index:
    """Join datasets, in the order given. Classes are joined by name, in order of first appearance.

    Without `weights`, each image leads one sample of an epoch. With them, they are each dataset's
    share of an epoch in train mode. They multiply `image_weights`, and survive `select` and
    `split`.
    """
    is_list = isinstance(indexes, (list, tuple))
    if not is_list or not indexes or not all(isinstance(index, Index) for index in indexes):
        raise DataError(f"mix takes a list of indexes from open_index(), not {quoted(indexes)}.")
    totals = _checked(weights, indexes)
    _refuse_numbers_beside_names(indexes)
    return joined_by_name(indexes, totals)


def joined_by_name(indexes: Sequence[Index], totals: list[float] | None = None) -> Index:
    """Do as `mix`, but take the number of a class that has no name for its name."""
    joined = _joined(with_joined_classes(indexes), totals)
    return replace(joined, notes=(*joined.notes, *_similar_names(joined.names, indexes)))


def _joined(alike: Sequence[Index], totals: list[float] | None) -> Index:
    parts, shares = _with_shares(alike, totals)
    first_parts = np.cumsum([0, *(len(index.parts) for index in alike)])
    origin = f"a mix of {' + '.join(index.origin for index in alike)}"
    return Index(
        **{name: np.concatenate([getattr(index, name) for index in alike]) for name in _JOINED},
        path_offsets=joined_offsets([index.path_offsets for index in alike]),
        box_offsets=joined_offsets([index.box_offsets for index in alike]),
        part_ids=np.concatenate([index.part_ids + n for index, n in zip(alike, first_parts)]),
        parts=parts,
        names=alike[0].names,
        notes=tuple(note for index in alike for note in index.notes),
        polygon_count=sum(index.polygon_count for index in alike),
        origin=origin,
        label_places=tuple(place for index in alike for place in index.label_places),
        has_names=any(index.has_names for index in alike),
        copies=tuple(note for index in alike for note in index.copies),
        shares=shares,
        geometry=_joined_geometry(alike),
        tiling=_joined_tiling(alike) if any(index.tiling for index in alike) else None,
    )


def _checked(weights: Any, indexes: Sequence[Index]) -> list[float] | None:
    """Return each dataset's share of an epoch, or None if every image counts alike."""
    if weights is None:  # The shares within an earlier mix still hold.
        has_shares = any(index.shares for index in indexes)
        return [float(len(index)) for index in indexes] if has_shares else None
    try:
        totals = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        totals = np.empty(0)
    is_valid = totals.shape == (len(indexes),) and np.isfinite(totals).all() and totals.min() >= 0
    if not is_valid or not totals.any():
        raise DataError(
            f"weights must be {len(indexes)} numbers, one for each index, that are at least 0 and "
            f"not all 0. They are {quoted(weights)}."
        )
    return list(totals / totals.max())


def _with_shares(
    indexes: Sequence[Index], totals: list[float] | None
) -> tuple[tuple[Part, ...], tuple[float, ...] | None]:
    if totals is None:
        return tuple(part for index in indexes for part in index.parts), None
    parts: list[Part] = []
    shares: list[float] = []
    for index, total in zip(indexes, totals):
        index_shares = np.array(index.shares or [1.0])
        group_sizes = np.bincount(index.groups(), minlength=len(index_shares))
        index_shares[group_sizes == 0] = 0  # A subset may lack a group.
        parts += [replace(part, group=part.group + len(shares)) for part in index.parts]
        shares += (total * index_shares / (index_shares.sum() or 1)).tolist()
    return tuple(parts), tuple(shares)


def _joined_geometry(indexes: Sequence[Index]) -> Geometry | None:
    if not any(index.geometry for index in indexes):
        return None
    return Geometry.joined([i.geometry or Geometry.empty(len(i.box_rows)) for i in indexes])


def _joined_tiling(indexes: Sequence[Index]) -> Tiling:
    tilings = list(map(Tiling.of, indexes))
    firsts = np.cumsum([0, *(len(tiling.whole) for tiling in tilings)])
    return Tiling(
        _joined([tiling.whole for tiling in tilings], None),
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


def _similar_names(names: Sequence[str], indexes: Sequence[Index]) -> Iterator[Note]:
    spellings = defaultdict(list)
    for name in names:
        spellings[re.sub(r"[\s_-]+", "", name.casefold())].append(name)
    for group in (group for group in spellings.values() if len(group) > 1):
        if not any(set(group) <= set(index.names) for index in indexes):
            owner = next(index for index in indexes if group[-1] in index.names)
            yield Note(Kind.SIMILAR_NAMES, owner.parts[0].root, detail=listed(group))
