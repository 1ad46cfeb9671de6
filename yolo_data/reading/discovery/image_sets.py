"""Pascal VOC's lists of image ids, in `ImageSets/Main` or in the dataset's own folder."""

from __future__ import annotations

import os
from typing import Iterator, Sequence

from yolo_data.index.parts import split_of
from yolo_data.reading.discovery.folders import images_under, names_in
from yolo_data.reading.discovery.image_lists import lines_of
from yolo_data.reading.discovery.pairing import stem_of
from yolo_data.reading.discovery.splits import whole_place
from yolo_data.support.remembering import remembered

SET_FOLDERS = ("/ImageSets/Main", "/ImageSets")


def is_image_set(path: str) -> bool:
    return os.path.dirname(path).endswith(SET_FOLDERS)


def folder_of_set(path: str) -> str:
    folder = os.path.dirname(path)
    return folder.rpartition("/ImageSets")[0] if is_image_set(path) else folder


def sets_by_split(folders: Sequence[str], split: str) -> dict[str, tuple[str, ...]]:
    """Find each split's lists. Several years under one folder, as in VOCdevkit, go together."""
    sets: dict[str, tuple[str, ...]] = {}
    class_sets: dict[str, tuple[str, ...]] = {}  # Such as `dog_train.txt`.
    for parent in (path for path in folders if path.endswith(SET_FOLDERS)):
        for name in sorted(name for name in names_in(parent) if name.endswith(".txt")):
            stem, path = name[:-4], os.path.join(parent, name)
            ending = stem.rpartition("_")[2]
            if split_of(stem) or stem in (split, "trainval"):
                sets[stem] = (*sets.get(stem, ()), path)
            elif split_of(ending) or ending == "trainval":
                class_sets[ending] = (*class_sets.get(ending, ()), path)
    sets = sets or class_sets
    if "trainval" in sets and not {"train", "val"} & set(map(split_of, sets)):
        sets["train"] = sets.pop("trainval")
    return sets


def images_in_sets(sets: Sequence[str]) -> Iterator[str]:
    """Yield the images that the lists name. Those of several classes may all name one image."""
    earlier: set[str] = set()
    for path in sets:
        images = list(_images_in_set(path))
        yield from (image for image in images if image not in earlier)
        earlier.update(images)


def _images_in_set(path: str) -> Iterator[str]:
    folder = whole_place(folder_of_set(path))
    by_id = _images_by_id(folder)
    for line in lines_of(path):
        written = line.replace("\\", "/")
        # A line may add a suffix, a folder, or 1, 0 or -1 as in a list for one class.
        first = written.rsplit(None, 1)[0]
        spellings = (f"{written}.", written, f"{first}.", os.path.basename(first))
        matches = filter(None, (by_id.get(stem_of(spelling)) for spelling in spellings))
        yield next(matches, os.path.join(folder, f"{written}.jpg"))


@remembered
def _images_by_id(folder: str) -> dict[str, str]:
    return {stem_of(image[len(folder) + 1 :]): image for image in images_under(folder)}
