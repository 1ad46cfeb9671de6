"""Images that two splits have in common though their bytes differ."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from itertools import combinations
from typing import Iterator, Mapping

import numpy as np

from yolo_data.index import Index, relatives_by_name, shared_images
from yolo_data.index.parts import SPLITS
from yolo_data.support.wording import counted


class LeakKind(Enum):
    """A value is the kind's name in a JSON report."""

    NEAR_COPIES = "near_copies"
    RELATIVES = "relatives"


_FINDERS = {LeakKind.NEAR_COPIES: Index.near_copies, LeakKind.RELATIVES: relatives_by_name}
_RELATIONS = {
    LeakKind.NEAR_COPIES: "a near copy",
    LeakKind.RELATIVES: "a relative by name",
}
_REMEDIES = {
    LeakKind.NEAR_COPIES: "Each pair shows one picture. Remove one of the two",
    LeakKind.RELATIVES: (
        "Their names show that they come from one photograph or video. Keep all of its images in "
        "one split"
    ),
}


@dataclass(frozen=True)
class Leak:
    """All the pairs of one kind between two splits."""

    kind: LeakKind
    first_split: str
    second_split: str  # The one whose scores are inflated.
    pairs: list[tuple[str, str]]  # A path in the first split and one in the second.

    @property
    def title(self) -> str:
        images = counted(len({second for _, second in self.pairs}), "image")
        relation = _RELATIONS[self.kind]
        return f"{self.second_split} has {images} with {relation} in {self.first_split}"

    @property
    def remedy(self) -> str:
        return f"{_REMEDIES[self.kind]}, or let dataset.val_fraction make the split."


def leaks_between(indexes: Mapping[str, Index], compares_pixels: bool) -> Iterator[Leak]:
    """Compare each two splits. An image is listed under the closest relation that it has."""
    kinds = list(LeakKind) if compares_pixels else [LeakKind.RELATIVES]
    for first_split, second_split in combinations(sorted(indexes, key=SPLITS.index), 2):
        first, second = indexes[first_split].whole, indexes[second_split].whole
        listed = {path for _, path in shared_images(first, second)}
        for kind in kinds:
            if listed.issuperset(second.paths()):
                break
            found = _paths(first, second, _FINDERS[kind](first, second))
            pairs = [pair for pair in found if pair[1] not in listed]
            listed.update(path for _, path in pairs)
            if pairs:
                yield Leak(kind, first_split, second_split, pairs)


def _paths(first: Index, second: Index, positions: np.ndarray) -> list[tuple[str, str]]:
    """Turn (n, 2) positions in two indexes into pairs of paths, in the order of the second."""
    in_order = sorted(positions.tolist(), key=lambda pair: (pair[1], pair[0]))
    return [(first.path(in_first), second.path(in_second)) for in_first, in_second in in_order]
