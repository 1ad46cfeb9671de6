"""The names that splits go by."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.imaging.value_samples import ValueSample
from yolo_data.storage.archives import Hold
from yolo_data.storage.containers import Container

if TYPE_CHECKING:
    from yolo_data.index.index import Index

SPLITS = ("train", "val", "test")
_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation)|(?P<test>test|testing))(?:\d{4})?"
)


def split_of(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name such as `Valid` or `train2017`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None


ANY_CLASS = -2  # Of a region that hides objects of every class.


class Marks(NamedTuple):
    """Images and classes are numbered as their part was read, so choosing changes nothing here."""

    # (M, 7) float64: image, class, cx, cy, w, h, and 1 if it is difficult. Objects that cross may
    # share a box, so it also has the others with such a box, in the order of the index.
    objects: np.ndarray
    regions: np.ndarray  # (R, 6) float64: image, class or ANY_CLASS, and cx, cy, w, h as fractions


NO_MARKS = Marks(np.empty((0, 7)), np.empty((0, 6)))


# The arrays of an Index that have one row for each image.
IMAGE_COLUMNS = (
    *("image_wh", "orientations", "bands", "content_keys", "spans", "versions"),
    *("part_ids", "part_rows"),
)
NO_CLASS = -1
OWN_FILE = -1  # In place of a container, for an image that is a file by itself.


class CocoIds(NamedTuple):
    """What evaluation needs to speak of a split as its annotation file does."""

    annotation_file: str  # It still holds the crowds, which are not training boxes.
    category_ids: Sequence[Any]  # For each class, or None if this split lacks it.
    image_ids: Sequence[Any]  # For each image.


class PartRequest(NamedTuple):
    """How a part was asked for, so that its shapes can be read later."""

    place: str
    split: str
    dataset: DatasetSettings
    task: str  # Empty if only its boxes were read.
    read: Callable[[PartRequest], Index]  # What answers such a request.
    is_called_val: bool = False  # By the name that the user gave, which may be an archive's.


@dataclass(frozen=True, eq=False)
class Part:
    """One split of one dataset, as it was read."""

    root: str  # Empty for records, which have no folder.
    origin: str
    role: str  # The split that its images belong to, or empty once the user has picked among them.
    names: tuple[str, ...]
    coco_ids: CocoIds | None
    class_of: tuple[int, ...]  # The index's class for each of `names`, or NO_CLASS.
    containers: tuple[Container, ...] = ()
    group: int = 0  # Its place in `Index.shares`.
    past_draws: tuple[tuple[int, int], ...] = ()  # The seed and stream of each that has thinned it.
    regrouped_by: str = ""  # The `groups` of a split, if it gave other sides than "files" does.
    applied_keys: tuple[tuple[str, Any], ...] = ()  # Of the config, so that none applies twice.
    request: PartRequest | None = None  # Records have none.
    stated_channels: int = 0  # The `channels` of its manifest, if it has them.
    value_samples: tuple[ValueSample, ...] = ()  # Of a few of its deep images.
    hold: Hold | None = None  # It keeps the files in place, if they were unpacked from an archive.
    marks: Marks = NO_MARKS  # A COCO file's regions are not here, since it is read for scores.

    @classmethod
    def as_read(
        cls,
        root: str,
        origin: str,
        names: tuple[str, ...],
        coco_ids: CocoIds | None,
        containers: Sequence[Container] = (),
    ) -> Part:
        return cls(root, origin, "", names, coco_ids, tuple(range(len(names))), tuple(containers))

    def has_classes_of(self, names: tuple[str, ...]) -> bool:
        """Tell whether an index with these names still has the classes that were read."""
        return names == self.names and self.class_of == tuple(range(len(names)))

    def renumbered(self, new_classes: Sequence[int]) -> Part:
        """Follow the index, whose class `c` becomes `new_classes[c]`."""
        class_of = (NO_CLASS if old == NO_CLASS else new_classes[old] for old in self.class_of)
        return replace(self, class_of=tuple(class_of))

    def ids_by_class(self, category_ids: Sequence[Any], class_count: int) -> list[Any]:
        """Reorder ids that follow `names`. Classes that were merged take their first one's id."""
        pairs = [pair for pair in zip(self.class_of, category_ids) if pair[1] is not None]
        first_ids = dict(reversed(pairs))
        return [first_ids.get(class_id) for class_id in range(class_count)]
