"""Where the images of an Index come from. A part is one split of one dataset.

A mix has several parts, and any other index has one.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from yolo_data.config import DatasetSettings
from yolo_data.imaging.value_samples import ValueSample
from yolo_data.storage.cache_folder import cache_folder
from yolo_data.storage.containers import Container
from yolo_data.storage.locks import Hold

SPLITS = ("train", "val", "test")
NO_CLASS = -1  # For a class that was read, and that the index has dropped.
ANY_CLASS = -2  # For an ignored region that hides objects of every class.
LOOSE_FILE = -1  # Stands for the container of an image that is a file by itself.

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation)|(?P<test>test|testing))(?:\d{4})?"
)


def split_of(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name such as `Valid` or `train2017`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None


def cache_folder_of(split: str, settings: DatasetSettings) -> Path:
    return cache_folder(settings.split(split_of(split) == "train").cache_path)


class CocoIds(NamedTuple):
    """The ids by which a COCO annotation file knows a split's classes and images."""

    annotation_file: str  # It still holds the crowds, which are not training boxes.
    category_ids: Sequence[Any]  # For each class, or None if this split lacks the class.
    image_ids: Sequence[Any]  # For each image.


class ScoringMarks(NamedTuple):
    """Labels that only scoring uses: which objects are difficult, and which regions to ignore.

    A part numbers their images and classes as it was read, so selecting changes nothing here.
    """

    # (M, 7) float64: image, class, cx, cy, w, h, and 1 if the object is difficult. Objects that
    # cross may share a box, so all objects with such a box are here, in the order of the index.
    objects: np.ndarray
    regions: np.ndarray  # (R, 6) float64: image, class or ANY_CLASS, and cx, cy, w, h as fractions


NO_MARKS = ScoringMarks(np.empty((0, 7)), np.empty((0, 6)))


class PartRequest(NamedTuple):
    """The arguments with which a part was read, so that it can be read again for another task."""

    path: str  # The dataset's absolute path or URL. For an archive, the folder it was unpacked to.
    split: str
    dataset: DatasetSettings
    task: str  # Empty if only the boxes were read.
    is_called_val: bool = False  # Whether the name that the user gave, even an archive's, says val.


@dataclass(frozen=True, eq=False)
class Part:
    """One split of one dataset, as it was read."""

    root: str  # The dataset's folder. It is empty for records, which have none.
    origin: str  # What was read, for messages.
    names: tuple[str, ...]
    class_of: tuple[int, ...]  # The index's class for each of `names`, or NO_CLASS.
    role: str = ""  # The split that the images belong to, or empty once the user picks among them.
    coco_ids: CocoIds | None = None
    containers: tuple[Container, ...] = ()
    share_id: int = 0  # The entry of `Index.shares` that counts for this part.
    used_streams: tuple[tuple[int, int], ...] = ()  # The seed and stream of each random subset.
    regrouped_by: str = ""  # The `groups` of a split, if they gave other sides than "files" does.
    applied_keys: tuple[tuple[str, Any], ...] = ()  # Of the config, so that none applies twice.
    request: PartRequest | None = None  # Records have none.
    stated_channels: int = 0  # The `channels` of the manifest, if it has that key.
    value_samples: tuple[ValueSample, ...] = ()  # Of a few of the deep images.
    hold: Hold | None = None  # It keeps the files that were unpacked from an archive in place.
    marks: ScoringMarks = NO_MARKS  # Without a COCO file's regions, since scoring reads that file.

    def has_classes_of(self, names: tuple[str, ...]) -> bool:
        """Tell whether an index with these names still has the classes that were read."""
        return names == self.names and self.class_of == tuple(range(len(names)))

    def ids_by_class(self, category_ids: Sequence[Any], class_count: int) -> list[Any]:
        """Turn ids in the order of `names` into ids in the order of the index's classes.

        Classes that were merged take the id of the first of them.
        """
        first_ids: dict[int, Any] = {}
        for class_id, category_id in zip(self.class_of, category_ids):
            if category_id is not None:
                first_ids.setdefault(class_id, category_id)
        return [first_ids.get(class_id) for class_id in range(class_count)]
