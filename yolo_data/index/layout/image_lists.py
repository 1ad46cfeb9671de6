"""The images of a split: those under some folders, or named by some lists."""

from __future__ import annotations

import os
from collections import Counter
from typing import Iterable, Sequence

from yolo_data.errors import DataError
from yolo_data.index.layout.folders import IMAGE_SUFFIXES, files_under, is_image_name, is_litter
from yolo_data.index.layout.written_paths import located_images
from yolo_data.index.notes import Kind, Note
from yolo_data.support import limits
from yolo_data.support.textfiles import read_text


def images_at(places: Sequence[str], root: str) -> tuple[list[str], list[Note]]:
    """Return sorted absolute paths, each once, and a note for each that came again."""
    found = (image for place in places for image in _images_at(place, root))
    return distinct_images(found, ", ".join(places))


def distinct_images(found: Iterable[str], where: str) -> tuple[list[str], list[Note]]:
    counts = Counter(found)
    if not counts:
        raise DataError(f"No images were found in {where}. Looked for {' '.join(IMAGE_SUFFIXES)}")
    images = sorted(counts)
    return images, [Note(Kind.REPEATED_IMAGE, image) for image in images if counts[image] > 1]


def lines_of(list_file: str) -> list[str]:
    """Return a list's entries, without the quotes and padding that a spreadsheet adds."""
    lines = read_text(list_file, limits.LIST_BYTES).split("\n")
    entries = (line.lstrip("\ufeff").strip().rstrip(",;").strip('"') for line in lines)
    return [entry for entry in entries if entry and (entry[0] != "#" or is_image_name(entry))]


def _images_at(place: str, root: str) -> Iterable[str]:
    if os.path.isdir(place):
        return filter(is_image_name, files_under(place))
    images = located_images(lines_of(place), [os.path.dirname(place), root])
    return (image for image in images if not is_litter(os.path.basename(image)))
