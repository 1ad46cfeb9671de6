"""Keeping, renaming and merging classes."""

from __future__ import annotations

import difflib
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from yolo_data.errors import DataError
from yolo_data.index.parts import NO_CLASS
from yolo_data.support.wording import listed, quoted

if TYPE_CHECKING:
    from yolo_data.index.record import Index


def with_classes(index: Index, classes: Any) -> Index:
    new_name_of = _checked(classes, index.names)
    names = tuple(dict.fromkeys(new_name_of.values()))
    class_of = {name: number for number, name in enumerate(names)}
    new_classes = [class_of[new_name_of[n]] if n in new_name_of else NO_CLASS for n in index.names]
    # A name such as "7" no longer tells its place, so no other list of names may stand in for it.
    has_names = index.has_names or names != index.names
    return replace(renumbered(index, new_classes, names), has_names=has_names)


def with_joined_classes(indexes: Sequence[Index]) -> list[Index]:
    """Give some indexes the same classes: all of their names, in order of first appearance."""
    names = tuple(dict.fromkeys(name for index in indexes for name in index.names))
    class_of = {name: number for number, name in enumerate(names)}
    return [renumbered(index, [class_of[name] for name in index.names], names) for index in indexes]


def renumbered(index: Index, new_classes: Sequence[int], names: tuple[str, ...]) -> Index:
    """Turn each class `c` into `new_classes[c]`, and drop the boxes of NO_CLASS."""
    parts = tuple(part.renumbered(new_classes) for part in index.parts)
    tiling = index.tiling and replace(
        index.tiling, whole=renumbered(index.whole, new_classes, names)
    )
    if list(new_classes) == list(range(len(new_classes))):
        return replace(index, names=names, parts=parts, tiling=tiling)
    classes = np.array(new_classes, np.float32)[index.box_rows[:, 0].astype(np.int32)]
    kept = np.flatnonzero(classes != NO_CLASS)
    rows = index.box_rows.take(kept, axis=0)
    rows[:, 0] = classes[kept]
    offsets = np.searchsorted(kept, index.box_offsets)
    geometry = index.geometry and index.geometry.taken(kept)
    tiling = tiling and tiling.with_boxes(kept)
    labels: Any = {"box_rows": rows, "box_offsets": offsets, "geometry": geometry}
    return replace(index, names=names, parts=parts, tiling=tiling, **labels)


def _checked(classes: Any, names: Sequence[str]) -> dict[str, str]:
    """Return the new name of each class that is kept."""
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, (str, set, frozenset))
    olds = list(classes) if is_ordered else []
    news = list(classes.values()) if isinstance(classes, Mapping) else olds
    if not olds or not all(isinstance(name, str) and name for name in olds + news):
        raise DataError(
            "classes must be a list of class names, or a mapping from old names to new ones, "
            f"not {quoted(classes)}. The names are {listed(names, 10)}."
        )
    known = set(names)
    for name, count in Counter(olds).items():
        if name not in known:
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = (
                f"Did you mean {quoted(nearest[0])}?" if nearest else f"It has {listed(names, 10)}."
            )
            raise DataError(f"The dataset has no class {quoted(name)}. {hint}")
        if count > 1:
            raise DataError(f"classes names {quoted(name)} twice.")
    return dict(zip(map(str, olds), map(str, news)))
