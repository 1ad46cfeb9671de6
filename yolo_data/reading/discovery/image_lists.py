"""The images of a split: those under some folders, or named by some lists."""

from __future__ import annotations

import os
from collections import Counter
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.folders import IMAGE_SUFFIXES, images_under, is_image_name
from yolo_data.reading.discovery.splits import dataset_root, split_word_in
from yolo_data.reading.discovery.written_paths import located_images, normalised
from yolo_data.storage.files import (
    head_of,
    is_file,
    is_folder,
    is_litter,
    read_text,
)
from yolo_data.support import limits
from yolo_data.support.remembering import remembered
from yolo_data.support.wording import listed

_HEAD_BYTES = 8192


def images_at(places: Sequence[str], root: str) -> tuple[list[str], list[Note]]:
    """Return sorted absolute paths, each once, and a note for each that came again."""
    found = (image for place in places for image in _images_at(place, root))
    return distinct_images(found, listed(places))


def distinct_images(found: Iterable[str], where: str) -> tuple[list[str], list[Note]]:
    counts = Counter(found)
    if not counts:
        raise DataError(f"No images were found in {where}. Looked for {' '.join(IMAGE_SUFFIXES)}")
    images = sorted(counts)
    return images, [Note(Kind.REPEATED_IMAGE, image) for image in images if counts[image] > 1]


def lines_of(list_file: str) -> list[str]:
    return _entries(read_text(list_file, limits.LIST_BYTES))


def is_image_list(path: str) -> bool:
    return bool(_first_images(path))


def is_list_of_paths(path: str) -> bool:
    """Tell a list whose images have folders from one of ids, or of bare names."""
    return any("/" in normalised(entry) for entry in _first_images(path))


def first_listed_image(list_file: str, root: str) -> str | None:
    """Find one of the first images of a list, without reading all of it."""
    return next(filter(is_file, _located(_first_images(list_file), list_file, root)), None)


def _first_images(list_file: str) -> list[str]:
    entries = _entries(head_of(list_file, _HEAD_BYTES))
    return [entry for entry in entries if is_image_name(entry) and "\0" not in entry]


def _entries(text: str) -> list[str]:
    """Return a list's entries, without the quotes and padding that a spreadsheet adds."""
    lines = text.replace("\r", "\n").split("\n")
    entries = (line.lstrip("\ufeff").strip().rstrip(",;").strip('"') for line in lines)
    return [entry for entry in entries if entry and (entry[0] != "#" or is_image_name(entry))]


@remembered
def _images_at(place: str, root: str) -> list[str]:
    if is_folder(place):
        return list(images_under(place))
    if is_image_name(place):
        return [place]
    images = _located(lines_of(place), place, root)
    return [image for image in images if not is_litter(os.path.basename(image))]


def _located(entries: list[str], list_file: str, root: str) -> list[str]:
    beside, name = os.path.split(list_file)
    homes = list(dict.fromkeys([beside, root, dataset_root(beside)]))
    return located_images(entries, homes, root, split_word_in(name))
