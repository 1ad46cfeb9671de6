"""The images of a split whose labels are named shapes, in a file for each image or for many.

Classes are numbered from the files of all splits, so that the splits agree.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index.geometry import Skeleton
from yolo_data.reading.builder import Schema
from yolo_data.reading.labels.image_labels import ImageLabels, unlabelled
from yolo_data.reading.labels.shapes import (
    ImageShapes,
    count_class_ids,
    labels_from,
    number_classes,
    skeleton_of,
    used_names,
)
from yolo_data.reading.scan import LooseImages
from yolo_data.storage.files import Storage


class ImageEntry(NamedTuple):
    """One image of a file that describes many."""

    written_path: str
    subset: str  # The tool's name for its split, if any.
    labelled: ImageShapes


class ShapeFile(NamedTuple):
    """A file that describes many images."""

    entries: Sequence[ImageEntry]
    names: Sequence[str] = ()  # The classes that it declares, in their order.

    @property
    def has_class_ids(self) -> bool:
        return all(entry.labelled.has_class_ids for entry in self.entries)


class LocatedEntry(NamedTuple):
    image: str  # The path at which the entry's image was found.
    file: str  # The one that holds the entry.
    entry: ImageEntry


def images_with_a_file_each(
    storage: Storage,
    images: list[str],
    label_files: Sequence[str | None],
    parsed: Mapping[str, ImageShapes | None],
    mismatch: str,
    task: str,
) -> LooseImages:
    """`label_files` has each image's file, if any, and `parsed` has the files of all splits.

    A file that was parsed as None has another format. `mismatch` says so in the error.
    """
    all_shapes = list(filter(None, parsed.values()))
    names, class_ids = number_classes(sorted(used_names(all_shapes)))
    keypoint_names = skeleton_of(all_shapes).names if task else ()
    # LabelMe's points come in the order in which they were clicked.
    skeleton = Skeleton.of_lists([sorted(keypoint_names, key=_with_padded_numbers)])

    def labels_of(number: int, header: Header) -> ImageLabels:
        path = label_files[number]
        if path is None:
            return unlabelled(images[number])
        image_shapes = parsed[path]
        if image_shapes is None:
            raise DataError(f"{path} {mismatch}.")
        return labels_from(path, image_shapes, class_ids, header, task)

    return LooseImages(storage, images, labels_of, Schema(names, skeleton=skeleton))


def images_in_shared_files(
    storage: Storage,
    images: list[str],
    located: Iterable[LocatedEntry],
    all_files: Sequence[ShapeFile],
    stated_names: Callable[[], tuple[str, ...] | None],
    stated_skeleton: Callable[[], Skeleton | None],
    task: str,
) -> LooseImages:
    """`located` has the entries of `images`, and `all_files` has the files of all splits.

    The two functions say what a manifest or a list of names states. They are called only if the
    files themselves do not name their classes, or their keypoints.
    """
    entries_of = _entries_by_image(located)
    all_shapes = [entry.labelled for file in all_files for entry in file.entries]
    used = used_names(all_shapes)
    if all(file.has_class_ids for file in all_files):
        names = stated_names()
        count = len(names) if names else count_class_ids(used)
        class_ids = {str(class_id): class_id for class_id in range(count)}
    else:
        declared = [name for file in all_files for name in file.names if name]
        names, class_ids = number_classes([*declared, *sorted(used)])
    skeleton = None
    if task:
        named = skeleton_of(all_shapes)
        skeleton = named if named.names else stated_skeleton()

    def labels_of(number: int, header: Header) -> ImageLabels:
        entries = entries_of[images[number]]
        _, file, first = entries[0]
        shapes = [shape for each in entries for shape in each.entry.labelled.shapes]
        joined = first.labelled._replace(shapes=shapes)
        return labels_from(file, joined, class_ids, header, task, first.written_path)

    return LooseImages(storage, images, labels_of, Schema(names, len(class_ids), skeleton))


def _entries_by_image(located: Iterable[LocatedEntry]) -> dict[str, list[LocatedEntry]]:
    entries_of = defaultdict(list)
    for each in located:
        entries_of[each.image].append(each)
        first_file = entries_of[each.image][0].file
        if each.file != first_file:
            raise DataError(f"{first_file} and {each.file} both describe {each.image}. Name one.")
    return entries_of


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
