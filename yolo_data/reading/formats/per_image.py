"""Finding and reading a split whose images each have a file of named shapes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Callable, Iterable, NamedTuple, Sequence

from yolo_data.reading.discovery.folders import is_image_name, walk
from yolo_data.reading.discovery.image_lists import distinct_images, images_at, is_list_of_paths
from yolo_data.reading.discovery.image_sets import images_in_sets, is_image_set, sets_by_split
from yolo_data.reading.discovery.loose_splits import places_by_split
from yolo_data.reading.discovery.pairing import LabelFiles, pair_labels
from yolo_data.reading.discovery.splits import choose_split, dataset_root, whole_place
from yolo_data.reading.formats import dota, labelme, voc
from yolo_data.reading.formats.shape_files import images_with_a_file_each
from yolo_data.reading.formats.signatures import DOTA, LABELME, VOC, Format, format_of_most
from yolo_data.reading.labels.shapes import ImageShapes
from yolo_data.reading.source import Listing, ScanInputs, described
from yolo_data.storage.files import Storage, ambient
from yolo_data.support.parallel import map_with_progress
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed


class _Reader(NamedTuple):
    kept: LabelFiles
    read: Callable[
        [Storage, str, str], ImageShapes | None
    ]  # It gives None for a file of another format.
    mismatch: str  # What such a file is told.


def _kept(found: Format, suffix: str, *folder_names: str) -> LabelFiles:
    return LabelFiles(suffix, folder_names, lambda files: format_of_most(files) == found)


READERS = {
    VOC.key: _Reader(
        _kept(VOC, ".xml", "Annotations", "annotations", "labels"),
        voc.read_shapes,
        "is not a Pascal VOC file: its root is not <annotation>",
    ),
    LABELME.key: _Reader(
        _kept(LABELME, ".json"),
        labelme.read_shapes,
        "is not a LabelMe file: it has no list of 'shapes'",
    ),
    DOTA.key: _Reader(_kept(DOTA, ".txt", "labelTxt"), dota.read_shapes, ""),
}


@dataclass(frozen=True)
class PerImageSource:
    format: str
    places: tuple[str, ...]  # Folders of images, lists of images or of ids, or one label file.
    root: str
    is_whole: bool

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        reader = READERS[self.format]
        images, repeats = distinct_images(self._images(), listed(self.places))
        pairing = pair_labels(images, reader.kept, self.root)
        notes = [*repeats, *pairing.notes]
        own = list(filter(None, pairing.label_files))
        # One list of names serves all splits. A file with no image, such as a backup, has no say.
        files = tuple(sorted({*filter(None, _all_pairs(self.format, self.root).values()), *own}))

        def listing(task: str) -> Listing:
            parsed = _parsed(self.format, files, task)
            loose = images_with_a_file_each(
                ambient(), images, pairing.label_files, parsed, reader.mismatch, task
            )
            return Listing(loose, own, pairing.folders, notes=notes)

        return ScanInputs(files, (notes, "\n".join(images), pairing.label_files), listing)

    def _images(self) -> Iterable[str]:
        first = self.places[0]
        if is_image_set(first) or (first.endswith(".txt") and not is_list_of_paths(first)):
            return images_in_sets(self.places)
        if self.format != DOTA.key and first.lower().endswith(READERS[self.format].kept.suffix):
            pairs = _all_pairs(self.format, self.root)
            return (image for image, file in pairs.items() if file == first)
        return images_at(self.places, self.root)[0]


def in_folder(key: str, folder: str, subfolders: Sequence[str], split: str) -> PerImageSource:
    places = sets_by_split(subfolders, split) or places_by_split(folder, split)
    chosen = choose_split(split, places, folder) if places else (whole_place(folder),)
    return PerImageSource(key, chosen, dataset_root(folder), is_whole=not places)


@remembered
def _all_pairs(key: str, root: str) -> dict[str, str | None]:
    """Return the label file of every image of a dataset."""
    files = (os.path.join(folder, name) for folder, names in walk(root, []) for name in names)
    images = sorted(filter(is_image_name, files))
    return dict(zip(images, pair_labels(images, READERS[key].kept, root).label_files))


@remembered
def _parsed(key: str, files: tuple[str, ...], task: str) -> dict[str, ImageShapes | None]:
    def read(file: str) -> ImageShapes | None:
        return READERS[key].read(ambient(), file, task)

    return dict(zip(files, map_with_progress(read, files, "Reading", holds_gil=True)))
