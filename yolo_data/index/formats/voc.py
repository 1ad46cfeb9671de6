"""Pascal VOC's format: an XML file for each image."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence

from yolo_data.errors import DataError
from yolo_data.index.boxes import ImageLabels, numbers
from yolo_data.index.headers import Header
from yolo_data.index.layout.folders import files_under, is_image_name, names_in
from yolo_data.index.layout.image_lists import distinct_images, images_at, lines_of
from yolo_data.index.layout.pairing import pair_labels, stem_of
from yolo_data.index.layout.splits import (
    choose_split,
    dataset_root,
    split_of,
    split_places,
    whole_place,
)
from yolo_data.index.notes import Kind
from yolo_data.index.reader import Listing, ScanInputs, described, unlabelled
from yolo_data.support.progress import map_with_progress
from yolo_data.support.textfiles import read_xml

_SETS = ("/ImageSets/Main", "/ImageSets")
_LABEL_FOLDERS = ("Annotations", "annotations", "labels")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    corners: tuple[str, ...]  # xmin, ymin, xmax, ymax, as written
    rotation: str  # CVAT keeps an angle beside the box.

    def __str__(self) -> str:
        return f"{self.name} at {' '.join(self.corners)}"


class _File(NamedTuple):
    size: tuple[str | None, ...]
    objects: list[_Object]


@dataclass(frozen=True)
class VocSource:
    places: tuple[str, ...]  # Folders of images, lists of ids in ImageSets/Main, or one XML file.
    root: str
    is_whole: bool

    @property
    def origin(self) -> str:
        return described(self.places, self.is_whole)

    def scan_inputs(self) -> ScanInputs:
        found = (image for place in self.places for image in self._images_at(place))
        images, repeats = distinct_images(found, ", ".join(self.places))
        pairing = pair_labels(images, ".xml", _LABEL_FOLDERS)
        notes = [*repeats, *pairing.notes]
        # One list of names serves all splits. A file with no image, such as a backup, has no say.
        everything = sorted(filter(is_image_name, files_under(self.root)))
        others = pair_labels(everything, ".xml", _LABEL_FOLDERS).label_files
        files = sorted(set(filter(None, (*others, *pairing.label_files))))

        def listing() -> Listing:
            parsed = dict(zip(files, map_with_progress(_read, files, "Reading", holds_gil=True)))
            names = sorted(
                {o.name for file in parsed.values() if file for o in file.objects} - {""}
            )
            class_ids = {name: number for number, name in enumerate(names)}

            def labels_of(number: int, header: Header) -> ImageLabels:
                path = pairing.label_files[number]
                return (
                    _labels(path, parsed[path], class_ids, header)
                    if path
                    else unlabelled(images[number])
                )

            return Listing(images, labels_of, tuple(names), pairing.folders, notes)

        return ScanInputs(files, (notes, "\n".join(images), pairing.label_files), listing)

    def _images_at(self, place: str) -> Iterator[str]:
        if place.lower().endswith(".txt"):
            folder = whole_place(_folder_of_set(place))
            by_id = {
                _id_of(image, folder): image
                for image in files_under(folder)
                if is_image_name(image)
            }
            for line in lines_of(place):
                written = line.replace("\\", "/")
                # A line may add a suffix, a folder, or 1, 0 or -1 as in a list for one class.
                first = written.rsplit(None, 1)[0]
                spellings = (f"{written}.", written, f"{first}.", os.path.basename(first))
                matches = filter(None, (by_id.get(stem_of(spelling)) for spelling in spellings))
                yield next(matches, os.path.join(folder, f"{written}.jpg"))
        elif _is_xml(place):
            images, _ = images_at([whole_place(self.root)], self.root)
            files = pair_labels(images, ".xml", _LABEL_FOLDERS).label_files
            yield from (image for image, file in zip(images, files) if file == place)
        else:
            yield from images_at([place], self.root)[0]


def is_image_set(path: str) -> bool:
    return os.path.dirname(path).endswith(_SETS)


def in_file(path: str) -> VocSource:
    return VocSource((path,), dataset_root(_folder_of_set(path)), is_whole=True)


def in_folder(folder: str, subfolders: Sequence[str], split: str, list_name: str) -> VocSource:
    """Find a split. Several years under one folder, as in VOCdevkit, are read together."""
    sets: dict[str, list[str]] = {}
    for parent in (path for path in subfolders if path.endswith(_SETS)):
        for name in sorted(names_in(parent)):
            stem, suffix = os.path.splitext(name)
            is_split = split_of(stem) or stem in (split, "trainval") or name == list_name
            if suffix == ".txt" and is_split:
                sets.setdefault(stem, []).append(os.path.join(parent, name))
    if "trainval" in sets and not {"train", "val"} & set(map(split_of, sets)):
        sets["train"] = sets.pop("trainval")
    places = sets or {name: [place] for name, place in split_places(folder).items()}
    if not places:
        return VocSource((whole_place(folder),), dataset_root(folder), is_whole=True)
    chosen = sets.get(os.path.splitext(list_name)[0]) or choose_split(split, places, folder)
    return VocSource(tuple(chosen), dataset_root(folder), is_whole=False)


def _folder_of_set(path: str) -> str:
    folder = os.path.dirname(path)
    return folder.rpartition("/ImageSets")[0] if is_image_set(path) else folder


def _is_xml(path: str) -> bool:
    return path.lower().endswith(".xml")


def _id_of(image: str, folder: str) -> str:
    return stem_of(image[len(folder) + 1 :])


def _read(path: str) -> _File | None:
    root = read_xml(path)
    if root.tag != "annotation":
        return None
    # Only the root's own objects, and only their own boxes: a `part` has a name and a box too.
    objects = [
        _Object(
            (element.findtext("name") or "").strip(),
            tuple((element.findtext(f"bndbox/{tag}") or "?").strip() for tag in _CORNERS),
            element.findtext("attributes/attribute[name='rotation']/value") or "0",
        )
        for element in root.findall("object")
    ]
    return _File((root.findtext("size/width"), root.findtext("size/height")), objects)


def _labels(
    path: str, file: _File | None, class_ids: dict[str, int], header: Header
) -> ImageLabels:
    if file is None:
        raise DataError(f"{path} is not a Pascal VOC file: its root is not <annotation>.")
    labels = ImageLabels(path)
    labels.check_size(file.size, header, "its image")
    for item in file.objects:
        corners = numbers([corner.replace(",", ".") for corner in item.corners])
        if not item.name:
            labels.note(Kind.BAD_CLASS, 0, f"no name{item}")
        elif corners is None:
            labels.note(Kind.NOT_NUMBERS, 0, item)
        else:
            x0, y0, x1, y1 = corners
            labels.add_pixels(class_ids[item.name], (x0, y0, x1 - x0, y1 - y0), header, item)
            if numbers([item.rotation]) != [0]:
                labels.note(Kind.ROTATED, 0, item)
    return labels
