"""Images that two splits have in common though their bytes differ."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from operator import itemgetter
from typing import Iterator, Mapping

from yolo_data.index import Index, relatives_by_name, shared_images
from yolo_data.index.parts import SPLITS
from yolo_data.support.wording import counted

NEAR_COPIES, RELATIVES = LEAK_KINDS = ("near_copies", "relatives")  # As a JSON report names them.
_RELATIONS = {NEAR_COPIES: "a near copy", RELATIVES: "a relative by name"}
_REMEDIES = {
    NEAR_COPIES: "Each pair shows one picture. Remove one of the two",
    RELATIVES: "Their names show that they come from one photograph or video. Keep all of its "
    "images in one split",
}
_FINDERS = {NEAR_COPIES: Index.near_copies, RELATIVES: relatives_by_name}


@dataclass(frozen=True)
class Leak:
    """All the pairs of one kind between two splits."""

    kind: str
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
    kinds = LEAK_KINDS if compares_pixels else [RELATIVES]
    for first_split, second_split in combinations(sorted(indexes, key=SPLITS.index), 2):
        first, second = indexes[first_split].whole, indexes[second_split].whole
        listed = {path for _, path in shared_images(first, second)}
        for kind in kinds:
            if listed.issuperset(second.paths()):
                break
            positions = sorted(_FINDERS[kind](first, second).tolist(), key=itemgetter(1, 0))
            found = [(first.path(one), second.path(other)) for one, other in positions]
            pairs = [pair for pair in found if pair[1] not in listed]
            listed.update(path for _, path in pairs)
            if pairs:
                yield Leak(kind, first_split, second_split, pairs)
